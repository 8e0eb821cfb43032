"""The loss and the learning rate of a step, for its history. Nothing here is a finding."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nanhunt.step.guard import attempt
from nanhunt.step.keras_optimizers import listen_to_rates
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.checks.formulas import Formula, Given, Values
from nanhunt.tensorflow.checks.losses import loss_formula
from nanhunt.tensorflow.checks.rates import EagerUpdate, Rate, rate_in
from nanhunt.tensorflow.checks.terms import Flow
from nanhunt.tensorflow.core import names, tensors
from nanhunt.tensorflow.core.origin import thread
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.core.traits import Traits
from nanhunt.tensorflow.internals import Function, Tensor

# More is no schedule, but a model of scalars that would be computed twice.
_MAX_PARTS = 256


class _GraphFormulas:
    def __init__(self, function: Function, traits: Traits, inputs: Sequence[Tensor]) -> None:
        flow = Flow(function, inputs)
        loss = loss_formula(flow, traits.tests_finiteness) if traits.has_gradients else None
        self.loss = loss if _is_short(loss) else None
        rate = rate_in(flow) or Rate(())
        factors = tuple(term.formula for term in rate.factors)
        self.rate = rate._replace(factors=factors if all(map(_is_short, factors)) else ())
        parts = (x for each in (self.loss, *self.rate.factors) if each for x in each.parts())
        self._given = list({part for part in parts if isinstance(part, Given)})
        self._keys = flow.keys

    def read(self, source: str, given: Sequence[Tensor]) -> Values:
        """The variables among what is `given`, or else those tensors themselves."""
        values: Values = {x: given[x.position] for x in self._given if x.source == source}
        for each in self._given if source in ("before", "after") else ():
            if each in values:
                values[each] = tensors.read_variable(values[each], self._keys[each.position])
        return values


def _is_short(formula: Formula | None) -> bool:
    return formula is not None and sum(1 for _ in formula.parts()) <= _MAX_PARTS


class Numbers:
    """Of several updates, the first gives the rate."""

    def __init__(self, signs: dict[VariableKey, float]) -> None:
        self._signs = signs
        # While eager ops may be an update by hand.
        self.update: EagerUpdate | None = None
        self._rate: Rate | None = None
        self._call: tuple[_GraphFormulas, Sequence[Tensor], Values] | None = None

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
            self._rate = rate._replace(factors=attempt(_as_they_are, rate.factors) or ())

    def before_call(self, function: Function, traits: Traits, inputs: Sequence[Tensor]) -> None:
        self._call = None
        if traits.formulas is None and (traits.has_gradients or traits.writes_variables):
            traits.formulas = attempt(_GraphFormulas, function, traits, inputs) or False
        if formulas := traits.formulas:
            values = formulas.read("argument", inputs) | formulas.read("before", inputs)
            self._call = formulas, inputs, values

    def after_call(self, results: Sequence[Tensor]) -> float | None:
        """Gives the call's loss."""
        call, self._call = self._call, None
        return call and attempt(self._evaluate, *call, results)

    def _evaluate(
        self,
        formulas: _GraphFormulas,
        inputs: Sequence[Tensor],
        given: Values,
        results: Sequence[Tensor],
    ) -> float | None:
        given |= formulas.read("after", inputs) | formulas.read("result", results)
        values = {part: internals.host_array(tensor)[()] for part, tensor in given.items()}
        with np.errstate(all="ignore"):
            loss = math.nan if formulas.loss is None else float(formulas.loss.evaluate(values))
            if factors := tuple(each.evaluate(values) for each in formulas.rate.factors):
                self._rate = self._rate or formulas.rate._replace(factors=factors)
                self.update = None
        # The metric may have been spoiled before.
        return loss if math.isfinite(loss) else None


def _as_they_are(factors: Sequence[Any]) -> tuple[Any, ...]:
    """A variable may change before the step ends."""
    handles = [names.handle_of(next(iter(names.copies_of(each)))) for each in factors]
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
    numbers = getattr(thread.step or thread.log, "numbers", None)
    if numbers is not None and internals.current_graph() is None:
        numbers.add_rate(Rate((rate,)))


def follow_keras() -> None:
    """For eager updates. Keras may be imported at any time."""
    listen_to_rates(_add_keras_rate)
