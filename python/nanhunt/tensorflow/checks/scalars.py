"""The loss and the learning rate of a step, for its history. Nothing here detects a fault."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nanhunt.step.guard import attempt
from nanhunt.step.keras_optimizers import listen_to_rates
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.thread_state import thread
from nanhunt.tensorflow.checks.expressions import CallValue, Expression, Values
from nanhunt.tensorflow.checks.losses import loss_expression
from nanhunt.tensorflow.checks.rates import EagerUpdate, Rate, rate_in
from nanhunt.tensorflow.checks.value_graph import ValueGraph
from nanhunt.tensorflow.core import state_variables, tensors
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.core.traits import Traits
from nanhunt.tensorflow.internals import Function, Tensor

# A larger expression is probably a model made of scalars, too costly to compute twice.
_MAX_PARTS = 256


class _GraphExpressions:
    def __init__(self, function: Function, traits: Traits, inputs: Sequence[Tensor]) -> None:
        graph = ValueGraph(function, inputs)
        loss = loss_expression(graph, traits.tests_finiteness) if traits.has_gradients else None
        self.loss = loss if _is_short(loss) else None
        rate = rate_in(graph) or Rate(())
        factors = tuple(node.expression for node in rate.factors)
        self.rate = rate._replace(factors=factors if all(map(_is_short, factors)) else ())
        parts = (x for each in (self.loss, *self.rate.factors) if each for x in each.parts())
        self._given = list({part for part in parts if isinstance(part, CallValue)})
        self._keys = graph.keys

    def read(self, source: str, given: Sequence[Tensor]) -> Values:
        """The values of the `CallValue`s with this source. Handles in `given` are read."""
        values: Values = {x: given[x.position] for x in self._given if x.source == source}
        for each in self._given if source in ("before", "after") else ():
            if each in values:
                values[each] = tensors.read_variable(values[each], self._keys[each.position])
        return values


def _is_short(expression: Expression | None) -> bool:
    return expression is not None and sum(1 for _ in expression.parts()) <= _MAX_PARTS


class StepScalars:
    """The loss and rate of one step. If it has several updates, the first gives the rate."""

    def __init__(self, signs: dict[VariableKey, float]) -> None:
        self._signs = signs
        # Set from the gradients until the rate is found, to follow a hand-written update.
        self.update: EagerUpdate | None = None
        self._rate: Rate | None = None
        self._call: tuple[_GraphExpressions, Sequence[Tensor], Values] | None = None

    def rate(self) -> float | None:
        factors, parameter = self._rate or Rate(())
        rate = attempt(_product, factors) if factors else None
        if rate and parameter is not None:
            # One program subtracts `rate * gradient`, and another adds `-rate * gradient`.
            rate *= self._signs.setdefault(parameter, math.copysign(1, rate))
        return rate

    def add_gradients(self, gradients: Iterable[Tensor]) -> None:
        if self._rate is None:
            self.update = self.update or EagerUpdate()
            self.update.add_gradients(gradients)

    def after_op(self, kind: str, arguments: Sequence[Any], results: Any) -> None:
        if self.update is not None:
            self.add_rate(attempt(self.update.after_op, kind, arguments, results))

    def add_rate(self, rate: Rate | None) -> None:
        if rate is not None and self._rate is None:
            self.update = None
            self._rate = rate._replace(factors=attempt(_current_values, rate.factors) or ())

    def before_call(self, function: Function, traits: Traits, inputs: Sequence[Tensor]) -> None:
        self._call = None
        if traits.expressions is None and (traits.has_gradients or traits.writes_variables):
            traits.expressions = attempt(_GraphExpressions, function, traits, inputs) or False
        if expressions := traits.expressions:
            values = expressions.read("argument", inputs) | expressions.read("before", inputs)
            self._call = expressions, inputs, values

    def after_call(self, results: Sequence[Tensor]) -> float | None:
        """Returns the call's loss, if it can be computed."""
        call, self._call = self._call, None
        return call and attempt(self._evaluate, *call, results)

    def _evaluate(
        self,
        expressions: _GraphExpressions,
        inputs: Sequence[Tensor],
        given: Values,
        results: Sequence[Tensor],
    ) -> float | None:
        given |= expressions.read("after", inputs) | expressions.read("result", results)
        values = {part: internals.host_array(tensor)[()] for part, tensor in given.items()}
        with np.errstate(all="ignore"):
            loss = (
                math.nan if expressions.loss is None else float(expressions.loss.evaluate(values))
            )
            if factors := tuple(each.evaluate(values) for each in expressions.rate.factors):
                self._rate = self._rate or expressions.rate._replace(factors=factors)
                self.update = None
        # The metric may have been NaN since an earlier step, so a NaN here says nothing.
        return loss if math.isfinite(loss) else None


def _current_values(factors: Sequence[Any]) -> tuple[Any, ...]:
    """Reads the variables among the factors now, since they may change before the step ends."""
    handles = [
        state_variables.handle_of(next(iter(state_variables.copies_of(each)))) for each in factors
    ]
    keys = [handle is not None and tensors.variable_key(handle) for handle in handles]
    return tuple(
        tensors.read_variable(handle, key) if key else factor
        for factor, handle, key in zip(factors, handles, keys, strict=True)
    )


def _product(factors: Sequence[Any]) -> float:
    values = (internals.host_array(x) if type(x) is internals.EagerTensor else x for x in factors)
    # The shortest decimal that gives a float32 is what the user wrote.
    return math.prod(float(str(np.asarray(value)[()])) for value in values)


def _add_keras_rate(rate: Any) -> None:
    scalars = getattr(thread.observer or thread.log, "scalars", None)
    if scalars is not None and internals.current_graph() is None:
        scalars.add_rate(Rate((rate,)))


def follow_keras() -> None:
    """Listens to the rates of Keras' eager updates. Call it often: Keras may be imported late."""
    listen_to_rates(_add_keras_rate)
