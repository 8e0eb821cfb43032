"""Finds the step's own loss among the numbers that go in and out of it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeGuard

import jax.numpy as jnp

from nanhunt.jax.capture.grouping import MOVES
from nanhunt.jax.core.program import Fill, Var
from nanhunt.jax.numbers.equations import Equations, Values

_AVERAGES = frozenset((*MOVES, "add", "reduce_sum", "concatenate", "stack", "mul", "div"))
# A difference of two sums must be this many of their rounding steps.
_LEAST_ROUNDING_STEPS = 32
# A recurrence may have exponentially many.
_MAX_TERMS = 1024

# Variables with their coefficients. None stands for the number 1.
_Terms = Mapping[Var | None, float]


class Loss(NamedTuple):
    """A quotient of two sums. Keras' is the change of its total over the change of its count."""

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


def find_loss(equations: Equations, seen: Collection[Var]) -> Loss:
    """Raises `LookupError` if the variables that are seen do not show it."""
    search = _Search(equations, seen)
    ways = (search.averaged, search.accumulated, search.scaled, search.repeated, search.in_parts)
    for way in ways if search.losses else ():
        for loss in way():
            return loss
    raise LookupError("no number shows the loss")


class _Search:
    def __init__(self, equations: Equations, seen: Collection[Var]) -> None:
        self._equations, self._seen = equations, seen
        unscaled = equations.roles.unscaled
        self._scaled = list(unscaled)
        self.losses = [equations.unmoved(unscaled.get(x, x)) for x in equations.outline.losses]
        self._results = [var for var in seen if var.is_inexact and equations.operands(var)]
        self._scale = equations.roles.scale and equations.roles.scale.given

    def averaged(self) -> Iterator[Loss]:
        """The loss itself, or its mean over devices or micro-batches."""
        equations, covered = self._equations, {x: self._losses_in(x) for x in self._results}
        exact = {equations.unmoved(var): var for var in self._results}
        exact = {loss: exact[loss] for loss in self.losses if loss in exact}
        # Two losses from different lines are those of two models.
        alike = [
            x for loss, x in exact.items() if self._line(loss) == self._line(next(iter(exact)))
        ]
        best = max(covered, key=lambda var: (len(covered[var]), var.size == 1), default=None)
        if alike and (best is None or len(covered[best]) <= 1):
            yield Loss(dict.fromkeys(alike, 1 / len(alike)))
        if best is not None and covered[best]:
            yield Loss({best: 1})

    def _losses_in(self, var: Var) -> set[Var]:
        """Those that it averages, if it is made of nothing else."""
        equations, found, waiting, visited = self._equations, set(), [var], {var}
        if equations.unmoved(var) in self._scaled and self._scale in self._seen:
            return set()
        for var in waiting:
            eqn, operands = equations.maker.get(var), equations.operands(var)
            if var in self.losses:
                found.add(var)
                continue
            if eqn is not None and eqn.name == "div":
                operands = operands[:1]
            is_factor = self._is_constant(var) or var.given is self._scale
            if not (eqn.name in _AVERAGES if eqn else operands or is_factor):
                return set()
            waiting += set(operands) - visited
            visited.update(operands)
        return found

    def _is_constant(self, var: Var) -> TypeGuard[Fill]:
        return isinstance(var, Fill) and var.given not in self._seen

    def accumulated(self) -> Iterator[Loss]:
        """From the change of a running sum or a moving average."""
        sums = {var: self._terms(var) for var in self._results if var.size == 1}
        for new, terms in sums.items():
            weights = [terms[loss] for loss in self.losses if loss in terms]
            rest = {var: -weight for var, weight in terms.items() if var not in self.losses}
            if not (weights and rest and all(var in self._seen for var in rest)):
                continue
            # The weight may be the size of the batch, which another call of this step can change.
            for count, counted in sums.items():
                old = next((var for var in counted if var is not None), None)
                if counted == {old: 1, None: sum(weights)} and old in self._seen:
                    yield Loss({new: 1, **rest}, {count: 1, old: -1})
            yield Loss({new: 1, **rest}, {None: sum(weights)})

    def scaled(self) -> Iterator[Loss]:
        if self._scale in self._seen:
            yield from (Loss({x: 1}, {self._scale: 1}) for x in self._scaled if x in self._seen)

    def repeated(self) -> Iterator[Loss]:
        """A program that calls `grad` may compute the loss a second time, for its log."""
        equations, loss = self._equations, self.losses[0]
        for var in self._results:
            is_alike = self._line(equations.unmoved(var)) == self._line(loss)
            if (
                is_alike
                and not equations.is_learned(var)
                and self._leaves(var) == self._leaves(loss)
            ):
                yield Loss({var: 1})

    def in_parts(self) -> Iterator[Loss]:
        """The terms of it that the step returns, if the one that fits the batch is among them."""
        equations, loss = self._equations, self.losses[0]
        shown = {equations.unmoved(var): var for var in self._results if var.size == 1}
        terms = self._terms(loss, ends=shown)
        batch = {x.var for x in equations.outline.inputs if x.role == "batch" and x.var.shape}
        parts = {var: weight for var, weight in terms.items() if var in shown}
        if any(x and abs(parts[x]) == 1 and batch & equations.behind(x) for x in parts):
            yield Loss({shown[var]: weight for var, weight in parts.items() if var})

    def _terms(self, var: Var, ends: Collection[Var] | None = None) -> _Terms:
        """A number as a weighted sum, which goes back no further than `ends`, or the losses."""
        equations, terms, waiting = (
            self._equations,
            defaultdict[Var | None, float](float),
            [(var, 1.0)],
        )
        ends = self.losses if ends is None else ends
        for term, weight in waiting:
            if len(waiting) > _MAX_TERMS:
                return {}
            var = equations.unmoved(term)
            eqn = None if var in ends else equations.maker.get(var)
            operands = list(map(equations.unmoved, eqn.inputs)) if eqn else []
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
                terms[var.given] += weight
        return {var: weight for var, weight in terms.items() if weight}

    def _line(self, var: Var) -> object:
        eqn = self._equations.maker.get(var)
        return eqn and (eqn.name, eqn.source.stack[:1])

    def _leaves(self, var: Var) -> set[Var]:
        return self._equations.behind(var).intersection(self._equations.step.leaves)
