"""The steps of Keras on its JAX backend, where the trainer threads all variables through a call."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import keras

from nanhunt.catch.adapter import StepCall
from nanhunt.catch.options import WatchOptions
from nanhunt.jax.capture.analysis.interface import Declarations
from nanhunt.jax.core import trees
from nanhunt.jax.watch.adapter import JaxAdapter
from nanhunt.keras import internals
from nanhunt.private import Unsupported
from nanhunt.trace.names import UniqueNames


class _Variables:
    """The trainer's state, which is a tuple of lists, by the paths of its variables."""

    def __init__(self, model: Any, mode: str) -> None:
        groups = [
            ("parameter", model.trainable_variables),
            ("buffer", model.non_trainable_variables),
        ]
        if mode == "train":
            groups.append(("optimizer", model.optimizer.variables))
        if mode != "predict":
            groups.append(("metric", model.metrics_variables))
        self._groups = [own for _, own in groups]
        unique = UniqueNames()
        self._names = [[unique.take(variable.path) for variable in own] for _, own in groups]
        pairs = zip(groups, self._names, strict=True)
        self.roles: dict[trees.Path, str] = {
            (name,): role for (role, _), names in pairs for name in names
        }

    def by_name(self, state: Sequence[Sequence[Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Splits the state into the trainable weights and everything else."""
        pairs = zip(self._names, state, strict=True)
        weights, *others = (dict(zip(names, own, strict=True)) for names, own in pairs)
        return weights, {name: array for group in others for name, array in group.items()}

    def in_order(self, weights: dict[str, Any], others: dict[str, Any]) -> tuple[list[Any], ...]:
        both = weights | others
        return tuple([both[name] for name in names] for names in self._names)

    def assign(self, state: Sequence[Sequence[Any]]) -> None:
        for variables, values in zip(self._groups, state, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)


class _KerasAdapter(JaxAdapter):
    reported_loss = "result.loss"

    def __init__(self, model: Any, mode: str, options: WatchOptions) -> None:
        super().__init__(options)
        self._model, self._mode = model, mode

    def declare_inputs(self, call: StepCall) -> Declarations:
        weights, others, data = call.args
        parts = keras.utils.unpack_x_y_sample_weight(data)
        named = zip(("x", "y", "sample_weight"), parts, strict=True)
        return Declarations(
            before=_entries(weights | others),
            is_call=True,
            roles=_Variables(self._model, self._mode).roles,
            batch=[(entry, 0) for name, part in named for entry in trees.entries((name,), part)],
        )

    def declare_outputs(self, declared: Declarations, call: StepCall, result: Any) -> None:
        if result is not None:
            weights, others, outputs = result
            declared.after = _entries(weights | others) + trees.entries(("result",), outputs)

    def skipped_result(self, call: StepCall, result: Any) -> Any:
        if result is None:
            # `fit` is about to end, and would leave the model with arrays that were donated.
            self._model.jax_state_sync()
            variables = _Variables(self._model, self._mode)
            variables.assign(variables.in_order(*call.args[:2]))
        return super().skipped_result(call, result)


def _entries(variables: dict[str, Any]) -> list[trees.NamedArray]:
    return [trees.NamedArray((name,), array) for name, array in variables.items()]


def make_adapter(model: Any, mode: str, options: WatchOptions) -> JaxAdapter:
    if model.steps_per_execution > 1 and not internals.names.has(internals.BATCH_LISTS):
        raise Unsupported(internals.names.missing[internals.BATCH_LISTS])
    return _KerasAdapter(model, mode, options)


def _batches(iterator: Iterator[Any], most: int) -> list[Any]:
    if most == 1:
        return [next(iterator)]
    if internals.BatchList is None:
        return [next(iterator), *islice(iterator, most - 1)]
    given = next(iterator)
    if isinstance(given, internals.BatchList):
        return list(given)
    count = len(jax.tree.leaves(given)[0])
    return [jax.tree.map(lambda stack, at=at: stack[at], given) for at in range(count)]


def wrap_step_function(
    model: Any, mode: str, function: Callable[..., Any], run: Callable[[StepCall], Any]
) -> Callable[..., Any]:
    """A replacement for `model.<mode>_function` that makes each batch one step."""
    most = model.steps_per_execution
    # The model may be built only after its function is.
    variables = cache(partial(_Variables, model, mode))

    def step(weights: dict[str, Any], others: dict[str, Any], data: Any) -> Any:
        batch = data if most == 1 or internals.BatchList is None else internals.BatchList([data])
        outputs, state = function(variables().in_order(weights, others), iter([batch]))
        return *variables().by_name(state), outputs

    def execute(state: Any, iterator: Iterator[Any]) -> Any:
        weights, others = variables().by_name(state)
        results = []
        for batch in _batches(iterator, most):
            weights, others, outputs = run(StepCall(step, (weights, others, batch)))
            results.append(outputs)
        if mode == "predict" and len(results) > 1:
            results.append(jax.tree.map(lambda *parts: jnp.concatenate(parts), *results))
        return results[-1], variables().in_order(weights, others)

    return execute
