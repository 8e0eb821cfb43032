"""Finds the step's own loss among the numbers that go in and out of it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeGuard

import jax.numpy as jnp

from nanhunt.jax.capture.analysis.grouping import MOVES
from nanhunt.jax.capture.scalars.equations import EquationFlow, Values
from nanhunt.jax.core.program import Fill, Var

_AVERAGES = frozenset((*MOVES, "add", "reduce_sum", "concatenate", "stack", "mul", "div"))
# A difference of two running sums is trusted only if it is this many times their rounding error.
_LEAST_ROUNDING_STEPS = 32
# A recurrence may expand to exponentially many terms.
_MAX_TERMS = 1024

# Variables with their coefficients. None stands for the number 1.
_Terms = Mapping[Var | None, float]


class LossFormula(NamedTuple):
    """The loss as a quotient of two weighted sums of visible variables.

    Keras returns only a running mean, so there it is (total' - total) / (count' - count).
    """

    top: _Terms
    bottom: _Terms = {None: 1}

    @property
    def inputs(self) -> list[Var]:
        return [var for var in (*self.top, *self.bottom) if var is not None]

    def __call__(self, values: Values) -> float:
        return _total(self.top, values) / _total(self.bottom, values)


def _total(terms: _Terms, values: Values) -> float:
    total = rounding = 0.0
    for var, weight in terms.items():
        part = weight * (1 if var is None else values(var))
        total += part
        if weight < 0 and var is not None and var.is_inexact:
            rounding += abs(part) * float(jnp.finfo(var.jax_type).eps)
    if abs(total) < _LEAST_ROUNDING_STEPS * rounding:
        raise LookupError("the running sum has grown too large to show one step")
    return total


def find_loss(equations: EquationFlow, visible: Collection[Var]) -> LossFormula:
    """Raises `LookupError` if the loss cannot be computed from the visible variables."""
    search = _Search(equations, visible)
    ways = (search.averaged, search.accumulated, search.scaled, search.repeated, search.in_parts)
    for way in ways if search.losses else ():
        for loss in way():
            return loss
    raise LookupError("no number shows the loss")


class _Search:
    def __init__(self, equations: EquationFlow, visible: Collection[Var]) -> None:
        self._equations, self._visible = equations, visible
        unscaled = equations.roles.unscaled
        self._scaled = list(unscaled)
        self.losses = [equations.underlying(unscaled.get(x, x)) for x in equations.interface.losses]
        self._results = [var for var in visible if var.is_inexact and equations.operands(var)]
        self._scale = equations.roles.scale and equations.roles.scale.original

    def averaged(self) -> Iterator[LossFormula]:
        """The loss itself, or its mean over devices or micro-batches."""
        equations, covered = self._equations, {x: self._losses_in(x) for x in self._results}
        exact = {equations.underlying(var): var for var in self._results}
        exact = {loss: exact[loss] for loss in self.losses if loss in exact}
        # Two losses from different lines are those of two models.
        alike = [
            x for loss, x in exact.items() if self._line(loss) == self._line(next(iter(exact)))
        ]
        best = max(covered, key=lambda var: (len(covered[var]), var.size == 1), default=None)
        if alike and (best is None or len(covered[best]) <= 1):
            yield LossFormula(dict.fromkeys(alike, 1 / len(alike)))
        if best is not None and covered[best]:
            yield LossFormula({best: 1})

    def _losses_in(self, var: Var) -> set[Var]:
        """The losses that a variable averages. Empty if anything else goes into it."""
        equations, found, waiting, visited = self._equations, set(), [var], {var}
        if equations.underlying(var) in self._scaled and self._scale in self._visible:
            return set()
        for var in waiting:
            eqn, operands = equations.producer.get(var), equations.operands(var)
            if var in self.losses:
                found.add(var)
                continue
            if eqn is not None and eqn.name == "div":
                operands = operands[:1]
            is_factor = self._is_constant(var) or var.original is self._scale
            if not (eqn.name in _AVERAGES if eqn else operands or is_factor):
                return set()
            waiting += set(operands) - visited
            visited.update(operands)
        return found

    def _is_constant(self, var: Var) -> TypeGuard[Fill]:
        return isinstance(var, Fill) and var.original not in self._visible

    def accumulated(self) -> Iterator[LossFormula]:
        """From the change of a running sum or a moving average."""
        sums = {var: self._terms(var) for var in self._results if var.size == 1}
        for new, terms in sums.items():
            weights = [terms[loss] for loss in self.losses if loss in terms]
            rest = {var: -weight for var, weight in terms.items() if var not in self.losses}
            if not (weights and rest and all(var in self._visible for var in rest)):
                continue
            # The weight may be the size of the batch, which another call of this step can change.
            for count, counted in sums.items():
                old = next((var for var in counted if var is not None), None)
                if counted == {old: 1, None: sum(weights)} and old in self._visible:
                    yield LossFormula({new: 1, **rest}, {count: 1, old: -1})
            yield LossFormula({new: 1, **rest}, {None: sum(weights)})

    def scaled(self) -> Iterator[LossFormula]:
        if self._scale in self._visible:
            yield from (
                LossFormula({x: 1}, {self._scale: 1}) for x in self._scaled if x in self._visible
            )

    def repeated(self) -> Iterator[LossFormula]:
        """A program that calls `grad` may compute the loss a second time, for its log."""
        equations, loss = self._equations, self.losses[0]
        for var in self._results:
            is_alike = self._line(equations.underlying(var)) == self._line(loss)
            if (
                is_alike
                and not equations.depends_on_gradient(var)
                and self._leaves(var) == self._leaves(loss)
            ):
                yield LossFormula({var: 1})

    def in_parts(self) -> Iterator[LossFormula]:
        """The sum of the loss's returned terms, if the one that reads the batch is among them."""
        equations, loss = self._equations, self.losses[0]
        shown = {equations.underlying(var): var for var in self._results if var.size == 1}
        terms = self._terms(loss, ends=shown)
        batch = {x.var for x in equations.interface.inputs if x.role == "batch" and x.var.shape}
        parts = {var: weight for var, weight in terms.items() if var in shown}
        if any(x and abs(parts[x]) == 1 and batch & equations.behind(x) for x in parts):
            yield LossFormula({shown[var]: weight for var, weight in parts.items() if var})

    def _terms(self, var: Var, ends: Collection[Var] | None = None) -> _Terms:
        """A number as a weighted sum, which goes back no further than `ends`, or the losses."""
        equations, waiting = self._equations, [(var, 1.0)]
        terms = defaultdict[Var | None, float](float)
        ends = self.losses if ends is None else ends
        for term, weight in waiting:
            if len(waiting) > _MAX_TERMS:
                return {}
            var = equations.underlying(term)
            eqn = None if var in ends else equations.producer.get(var)
            operands = list(map(equations.underlying, eqn.inputs)) if eqn else []
            fills = list(filter(self._is_constant, operands))
            if eqn and eqn.name in ("add", "sub"):
                second = weight if eqn.name == "add" else -weight
                waiting += zip(operands, (weight, second), strict=True)
            elif eqn and eqn.name == "mul" and fills:
                operands.remove(fills[0])
                waiting.append((operands[0], weight * fills[0].value))
            elif self._is_constant(var):
                terms[None] += weight * var.value
            else:
                terms[var.original] += weight
        return {var: weight for var, weight in terms.items() if weight}

    def _line(self, var: Var) -> object:
        eqn = self._equations.producer.get(var)
        return eqn and (eqn.name, eqn.source.stack[:1])

    def _leaves(self, var: Var) -> set[Var]:
        return self._equations.behind(var).intersection(self._equations.step.leaves)
