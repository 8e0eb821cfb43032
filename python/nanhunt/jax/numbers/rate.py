"""Finds the learning rate: the numbers that scale an update, and depend on no batch or gradient.

It walks back from a parameter's next version. In

    p - rate * warm_up * m / (1 - b1**t) / (sqrt(v) + eps)

it passes the subtraction and both divisions, takes `rate` and `warm_up`, and ends at `m`.
"""

import math
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import NamedTuple

from nanhunt.jax.capture.grouping import MOVES
from nanhunt.jax.core.program import Eqn, Fill, Var
from nanhunt.jax.numbers.equations import Equations, Values
from nanhunt.jax.numbers.schedule import Schedule
from nanhunt.trace.dtypes import DType

_SUMS = ("add", "sub")
# These hand on one of their operands.
_CHOICES = ("select_n", "min", "max", "clamp")
_POWERS = {"mul": (1, 1), "div": (1, -1), "sqrt": (0.5,), "rsqrt": (-0.5,), "neg": (1,)}


class _Factor(NamedTuple):
    var: Var
    power: float = 1


_MINUS = _Factor(Fill("float32", (), -1))


class _Path(NamedTuple):
    """What the walk has passed."""

    factors: tuple[_Factor, ...] = ()
    has_rate: bool = False
    # Whether the rest is scaled by other gradients. Its sums are then averages, with no rate.
    is_normalised: bool = False

    def times(self, *factors: _Factor, has_rate: bool = False) -> "_Path":
        return self._replace(factors=self.factors + factors, has_rate=self.has_rate or has_rate)


class Rate:
    """That of the largest parameter which has one."""

    def __init__(self, equations: Equations, seen: Container[Var]) -> None:
        """Raises `LookupError` if it cannot be told from the variables that are seen."""
        factors = _Search(equations, seen).factors()
        self.inputs: list[Var] = []
        self.constants: list[float] = []
        self._constant = 1.0
        self._parts: list[tuple[Callable[[Values], float], float]] = []
        for var, power in factors:
            if var.given in seen:
                self.inputs.append(var.given)
                self._parts.append((partial(_value_of, var.given), power))
            elif isinstance(var, Fill):
                self.constants.append(abs(var.value))
                self._constant *= math.pow(var.value, power)
            else:
                schedule = Schedule(equations, var, seen)
                self.inputs += schedule.inputs
                self._parts.append((schedule, power))

    def __call__(self, values: Values) -> float:
        rate = self._constant
        for part, power in self._parts:
            rate *= math.pow(part(values), power)
        # This turns -0 into 0.
        return rate + 0.0


def _value_of(var: Var, values: Values) -> float:
    return values(var)


class _Search:
    def __init__(self, equations: Equations, seen: Container[Var]) -> None:
        self._equations, self._seen = equations, seen
        outline = equations.outline
        self._state = {x.var: x.partner for x in outline.outputs if x.partner is not None}
        self._followed: set[Var] = set()
        self._tensors = {x.var for x in outline.inputs if not equations.is_number(x.var)}

    def factors(self) -> tuple[_Factor, ...]:
        parameters = self._equations.outline.parameters
        pairs = [(new, old) for new, old in self._state.items() if old in parameters]
        for new, old in sorted(pairs, key=lambda pair: -pair[0].size):
            update = self._find_sum(new, old)
            path = _Path() if update is None else self._follow(update.outputs[0], _Path())
            if update is not None and path.has_rate:
                return path.factors if self._ascends(update, path) else (*path.factors, _MINUS)
        raise LookupError("no number scales an update")

    def _ascends(self, update: Eqn, path: _Path) -> bool:
        """A program that writes `p + rate * g` means to go uphill."""
        fills = (var for var, _ in path.factors if isinstance(var, Fill))
        # A warm-up may start from -0.
        has_minus = any(math.copysign(1, fill.value) < 0 for fill in fills)
        sources = self._equations.step.sources
        return not (has_minus or sources.mentions_optimizer(update.source))

    def _find_sum(self, new: Var, old: Var) -> Eqn | None:
        """The sum of the parameter and its update."""
        equations, waiting, visited = self._equations, [new], {new}
        for var in waiting:
            eqn = self._maker(var)
            learned = self._learned(eqn) if eqn else []
            if eqn is not None and eqn.name in _SUMS:
                others = (other for other in eqn.inputs if other not in learned)
                if learned and any(old in equations.behind(other) for other in others):
                    return eqn
            waiting += (other for other in learned if other not in visited)
            visited.update(learned)
        return None

    def _maker(self, var: Var) -> Eqn | None:
        return None if var in self._equations.gradients else self._equations.maker.get(var)

    def _learned(self, eqn: Eqn) -> list[Var]:
        return [var for var in eqn.inputs if var.is_inexact and self._equations.is_learned(var)]

    def _is_free(self, var: Var) -> bool:
        equations = self._equations
        if equations.is_learned(var) or not equations.is_number(equations.unmoved(var)):
            return False
        return self._tensors.isdisjoint(equations.behind(var))

    def _follow(self, var: Var, path: _Path) -> _Path:
        """Gives the first path on from `var` that has a rate, if any has."""
        eqn = None if var in self._followed else self._maker(var)
        self._followed.add(var)
        for operand, longer in () if eqn is None else self._ways(eqn, path):
            if (found := self._follow(operand, longer)).has_rate:
                return found
        return path

    def _ways(self, eqn: Eqn, path: _Path) -> Iterator[tuple[Var, _Path]]:
        learned = self._learned(eqn)
        chooses = eqn.name in _CHOICES and eqn.outputs[0].size > 1
        if eqn.name == "mul":
            yield from self._ways_through_product(eqn, path)
        elif eqn.name in MOVES or (chooses and not path.has_rate):
            yield from ((var, path) for var in learned or eqn.inputs)
        elif path.has_rate:
            return
        elif eqn.name == "neg":
            yield eqn.inputs[0], path.times(_MINUS)
        elif eqn.name == "div":
            yield self._way_through_quotient(eqn, path)
        elif eqn.name in _SUMS and not path.is_normalised:
            # Of Nesterov's `decay * m - rate * g`, the term that is nearer to the gradient.
            for var in sorted(learned, key=lambda term: len(self._equations.behind(term))):
                yield var, path.times(_MINUS) if (eqn.name, var) == ("sub", eqn.inputs[1]) else path

    def _ways_through_product(self, eqn: Eqn, path: _Path) -> Iterator[tuple[Var, _Path]]:
        equations = self._equations
        for number, rest in (eqn.inputs, eqn.inputs[::-1]):
            if self._is_free(number):
                yield rest, self._scaled(path, number, 1)
                return
        learned = self._learned(eqn)
        numbers = [var for var in eqn.inputs if equations.unmoved(var).size == 1]
        for var in () if path.has_rate else dict.fromkeys([*numbers, *learned]):
            yield var, path._replace(is_normalised=path.is_normalised or len(learned) > 1)

    def _way_through_quotient(self, eqn: Eqn, path: _Path) -> tuple[Var, _Path]:
        equations, (top, bottom) = self._equations, eqn.inputs
        if self._is_free(top):
            # The walk ends here, at a variable with no equation.
            return _MINUS.var, self._scaled(path, top, 1)
        if not self._is_free(bottom):
            return top, path._replace(is_normalised=True)
        # To divide by a plain number is to take a mean, or to undo a loss scale.
        is_computed = equations.unmoved(bottom) in equations.maker
        return top, path.times(*self._split(bottom, -1)) if is_computed else path

    def _scaled(self, path: _Path, number: Var, power: float) -> _Path:
        factors = list(self._split(number, power))
        # A bare sign may come before the rate, as in Optax's `scale(-1)`.
        fixed = [x.value for x, _ in factors if isinstance(x, Fill) and x.given not in self._seen]
        is_sign = [*map(abs, fixed)] == [1] * len(factors)
        return path.times(*factors, has_rate=not is_sign)

    def _split(self, var: Var, power: float) -> Iterator[_Factor]:
        """The factors of a number, without those that are no part of a rate."""
        equations = self._equations
        var = equations.unmoved(var)
        eqn = equations.maker.get(var)
        if eqn is not None and eqn.name in _POWERS:
            yield from [_MINUS._replace(power=power)] * (eqn.name == "neg")
            for operand, own in zip(eqn.inputs, _POWERS[eqn.name], strict=True):
                yield from self._split(operand, power * own)
        # A flag holds the update back, while gradients are being accumulated.
        elif var.dtype is not DType.BOOL and var is not equations.roles.scale:
            yield from [_Factor(var, power)] * (not self._corrects_bias(var, power))

    def _corrects_bias(self, var: Var, power: float) -> bool:
        """Adam's `sqrt(1 - b2**t) / (1 - b1**t)`. A warm-up may multiply by `1 - b**t`."""
        equations = self._equations
        eqn = equations.maker.get(var)
        if eqn is None or eqn.name != "sub" or power not in (-1, 0.5):
            return False
        one, decayed = map(equations.unmoved, eqn.inputs)
        maker = equations.maker.get(decayed)
        is_power = maker is not None and maker.name in ("pow", "exp", "integer_pow")
        is_kept = decayed in self._state or decayed in self._state.values()
        return getattr(one, "value", None) == 1 and (power < 0 or is_power or is_kept)
