"""One run of a session, with what is needed to check, undo and interpret it.

The only change to a run is that its random draws and dataset elements are fetched too. Fetching the
loss or a gradient would change what Grappler fuses, and so the training's last bits.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nanhunt.messages import warn_unchecked
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import op_hooks
from nanhunt.tensorflow.capture.interpreter import Interpreter
from nanhunt.tensorflow.capture.thread_state import unlogged
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.errors import is_about_values
from nanhunt.tensorflow.core.events import ArgumentsEvent
from nanhunt.tensorflow.core.graph_annotations import Differentiation, NodeOutput, output_of
from nanhunt.tensorflow.core.op_context import OpContext
from nanhunt.tensorflow.core.op_kinds import STATEFUL_DRAWS
from nanhunt.tensorflow.core.traits import Subgraph
from nanhunt.tensorflow.internals import Operation, Tensor
from nanhunt.tensorflow.sessions.dataflow import Dataflow, Schedule
from nanhunt.tensorflow.sessions.plan import RunPlan
from nanhunt.tensorflow.sessions.recovery import recover_inputs
from nanhunt.tensorflow.sessions.variables import VariableCopies

# Runs the session, with these further fetches.
Native = Callable[[list[Tensor]], list[Any]]


class PreparedRun:
    """What all runs of a session with the same feeds and fetches share."""

    def __init__(self, plan: RunPlan, copies: VariableCopies) -> None:
        self.plan, self.copies = plan, copies
        shown = set(map(output_of, (*plan.feeds, *plan.fetches)))
        taken = (tensor for op in plan.external_ops.values() for tensor in op.outputs)
        self.extra = [tensor for tensor in taken if output_of(tensor) not in shown]

    @functools.cached_property
    def handles(self) -> list[Tensor]:
        plan, copies = self.plan, self.copies
        copies.add(plan.variables, plan.names)
        sources = {source.node for each in plan.differentiations for source in each.sources}
        trained = (copies.handles[op] for op in plan.variables if op.name in sources)
        tensors.trained.update(filter(None, map(tensors.variable_key, trained)))
        return [copies.handles[op] for op in plan.variables]

    @functools.cached_property
    def full_schedule(self) -> Schedule:
        return Schedule(self.plan, self.plan.instructions, differentiates=True)

    @functools.cached_property
    def check_schedule(self) -> Schedule:
        return Schedule(self.plan, self.plan.upstream(self.plan.unfetched))


class SessionRun(Subgraph):
    """Only the first call runs the session. Later ones repeat its results and writes."""

    def __init__(
        self, prepared: PreparedRun, fed: list[Any], native: Native, is_observed: bool
    ) -> None:
        self.traits, self._plan, self._prepared = prepared.plan.traits, prepared.plan, prepared
        self._native: Native | None = native
        self._is_observed = is_observed
        self._inputs = (
            [*map(_copy_of, fed, prepared.plan.feeds), *prepared.handles] if is_observed else []
        )
        self._arrays: list[Any] = []
        self._error: Exception | None = None
        self._outputs: list[Tensor] = []
        self._kept: Mapping[NodeOutput, Tensor] = {}
        self._written: list[tuple[Tensor, Tensor]] = []

    def run(self) -> list[Any]:
        """Returns the arrays that the program fetched."""
        if self._is_observed:
            self.call_flat(*self._inputs)
        else:
            # Use a public op, so that the hooks see the writes as changes between steps.
            self._run(lambda x, value: tf.raw_ops.AssignVariableOp(resource=x, value=value))
        return self._arrays

    def losses(self) -> dict[Any, Tensor | None]:
        plan = self._plan
        found = {target: None for each in plan.differentiations for target in each.targets}
        found = found or dict(zip(map(output_of, plan.fetches), self._outputs, strict=False))
        shapes = filter(None, map(internals.shape_of, self._inputs[: len(plan.feeds)]))
        return {(node, shape[0]): value for shape in shapes for node, value in found.items()}

    def structure(self) -> tuple[list[Operation], list[NodeOutput], Sequence[Differentiation]]:
        plan = self._plan
        arguments = [
            *map(output_of, plan.feeds),
            *(NodeOutput(op.name, 0) for op in plan.variables),
        ]
        ops = list(map(plan.graph.get_operation_by_name, plan.instructions))
        return ops, arguments, plan.differentiations

    def call_flat(self, *inputs: Tensor) -> Any:
        return op_hooks.call_function(lambda *_: self._run(tensors.write_variable), self, *inputs)

    def interpret(
        self, interpreter: Interpreter, inputs: Sequence[Tensor], context: OpContext
    ) -> list[Tensor]:
        plan, kept = self._plan, self._kept
        if self._error is not None:
            is_worth_it = is_about_values(self._error)
            found = (
                recover_inputs(plan, self._error, inputs, interpreter.note) if is_worth_it else None
            )
            if found is None:
                raise self._error
            kept = found
        data = list(zip(map(output_of, plan.feeds), inputs, strict=False))
        for output, tensor in kept.items():
            source = plan.instructions[output.node]
            data += [] if source.inputs or source.kind in STATEFUL_DRAWS else [(output, tensor)]
        interpreter.tracker.emit(ArgumentsEvent([(plan.name_of(x), y) for x, y in data], ()))
        wanted = [*map(output_of, plan.fetches), *plan.unfetched]
        results = Dataflow(self._prepared.full_schedule, inputs, kept, interpreter).run(
            wanted, context
        )
        return [y if x is None else x for x, y in zip(results, self._outputs, strict=False)]

    def _run(self, write: Callable[[Tensor, Tensor], Any]) -> list[Tensor]:
        native, self._native, arrays = self._native, None, []
        if native is not None:
            try:
                arrays = native(self._prepared.extra if self._is_observed else [])
            except tf.errors.OpError as error:
                self._error = error
            self._arrays = arrays[: len(self._plan.fetches)]
            with unlogged(), warn_on_error():
                self._written = self._prepared.copies.current_values(self._plan.written)
                if self._is_observed and self._error is None:
                    self._keep(arrays)
        for handle, value in self._written:
            write(handle, value)
        if self._error is not None:
            raise self._error
        return self._outputs

    def _keep(self, arrays: list[Any]) -> None:
        """Saves the results. The variables' copies must still hold their values from before the
        run.
        """
        plan, unfetched = self._plan, [None] * len(self._plan.unfetched)
        fetched = [*plan.fetches, *self._prepared.extra]
        copies = list(map(_copy_of, arrays, fetched))
        pairs = zip(map(output_of, fetched), copies, strict=True)
        self._kept = {output: copy for output, copy in pairs if output.node in plan.external_ops}
        if unfetched:
            with contextlib.suppress(tf.errors.OpError):
                flow = Dataflow(self._prepared.check_schedule, self._inputs, self._kept)
                unfetched = flow.run(plan.unfetched)
        # A result that cannot be computed gets a dummy, so that the positions stay right.
        filled = (tf.constant(False) if value is None else value for value in unfetched)
        self._outputs = [*copies[: len(plan.fetches)], *filled]


def _copy_of(array: Any, like: Tensor) -> Tensor:
    """Copies an array, since the program may reuse it."""
    if like.dtype in (tf.resource, tf.variant):
        return tf.constant("")
    return tf.constant(np.array(array), like.dtype.base_dtype)


def replay(runs: Sequence[SessionRun], raises: bool) -> None:
    """Re-runs a step that only ran sessions, without running its Python."""
    for run in runs:
        try:
            run.run()
        except tf.errors.OpError:
            if raises and run is runs[-1]:
                raise


@functools.cache
def warn_unchecked_run(reason: str) -> None:
    warn_unchecked(f"nanhunt cannot check a session's run: {reason}", "tensorflow")


@contextlib.contextmanager
def warn_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as problem:
        warn_unchecked_run(repr(problem))
