"""Finds the learning rate: the numbers that scale an update, and depend on no batch or gradient.

It walks back from a parameter's next version. In

    p - rate * warm_up * m / (1 - b1**t) / (sqrt(v) + eps)

it passes the subtraction and both divisions, takes `rate` and `warm_up`, and ends at `m`.

A clip also scales the update, but its threshold is no part of the rate. Where the two cannot be
told apart, the rate is unknown.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial, reduce
from typing import NamedTuple

from nanhunt.jax.capture.analysis.grouping import MOVES
from nanhunt.jax.capture.scalars.equations import EquationFlow, Values
from nanhunt.jax.capture.scalars.schedule import Schedule
from nanhunt.jax.core.program import Eqn, Fill, Var
from nanhunt.trace.dtypes import DType

_SUMS = ("add", "sub")
# These give one of their operands.
_CHOICES = ("select_n", "min", "max", "clamp")
_POWERS = {"mul": (1, 1), "div": (1, -1), "sqrt": (0.5,), "rsqrt": (-0.5,), "neg": (1,)}


class _Factor(NamedTuple):
    var: Var
    power: float = 1
    # False for a bare sign, and for a divisor, which are no rate by themselves.
    is_rate: bool = False


_MINUS = _Factor(Fill("float32", (), -1))


class _Path(NamedTuple):
    """What the walk has passed."""

    factors: tuple[_Factor, ...] = ()
    # Whether the rest is scaled by other gradients. Its sums are then averages, with no rate.
    is_normalised: bool = False
    # What those scales are computed from. A factor of any of it cancels out.
    in_norms: frozenset[Var] = frozenset()
    # The thresholds of clips, which are left out when they are met as factors.
    thresholds: tuple[Var, ...] = ()

    @property
    def has_rate(self) -> bool:
        return any(factor.is_rate for factor in self.factors)

    def times(self, *factors: _Factor) -> "_Path":
        path = self._replace(factors=self.factors + factors, thresholds=())
        return reduce(_Path.without, self.thresholds, path)

    def without(self, scalar: Var) -> "_Path":
        """Leaves out one factor with that value: one that was passed, or else the next."""
        for at, (var, power, _) in enumerate(self.factors):
            if power == 1 and _is_same(var, scalar):
                return self._replace(factors=self.factors[:at] + self.factors[at + 1 :])
        return self._replace(thresholds=(*self.thresholds, scalar))


def _is_same(a: Var, b: Var) -> bool:
    return a.value == b.value if isinstance(a, Fill) and isinstance(b, Fill) else a is b


def _has_minus(factors: Iterable[_Factor]) -> bool:
    # A warm-up may start from -0.
    return any(isinstance(x.var, Fill) and math.copysign(1, x.var.value) < 0 for x in factors)


class RateFormula:
    """The rate of the largest parameter that has one, as a product of visible scalars."""

    def __init__(self, equations: EquationFlow, visible: Container[Var]) -> None:
        """Raises `LookupError` if it cannot be computed from the visible variables."""
        factors = _Search(equations, visible).factors()
        self.inputs: list[Var] = []
        self.constants: list[float] = []
        self._constant = 1.0
        self._parts: list[tuple[Callable[[Values], float], float]] = []
        for var, power, _ in factors:
            if var.original in visible:
                self.inputs.append(var.original)
                self._parts.append((partial(_value_of, var.original), power))
            elif isinstance(var, Fill):
                self.constants.append(abs(var.value))
                self._constant *= math.pow(var.value, power)
            else:
                schedule = Schedule(equations, var, visible)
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
    def __init__(self, equations: EquationFlow, visible: Container[Var]) -> None:
        self._equations, self._visible = equations, visible
        interface = equations.interface
        self._state = {x.var: x.previous for x in interface.outputs if x.previous is not None}
        self._followed: set[Var] = set()
        self._tensors = {x.var for x in interface.inputs if not equations.is_number(x.var)}

    def factors(self) -> tuple[_Factor, ...]:
        parameters = self._equations.interface.parameters
        pairs = [(new, old) for new, old in self._state.items() if old in parameters]
        for new, old in sorted(pairs, key=lambda pair: -pair[0].size):
            update = self._find_sum(new, old)
            if update is None or not (path := self._follow(update.outputs[0], _Path())).has_rate:
                continue
            if _has_minus(path.factors):
                return (*path.factors, _MINUS)
            if self._has_earlier_step_size(update):
                raise LookupError("the factors that were found come after the rate")
            # A program that writes `p + rate * g` means to go uphill. An optimizer never does.
            is_library = self._equations.step.sources.mentions_optimizer(update.source)
            return (*path.factors, _MINUS) if is_library else path.factors
        raise LookupError("no number scales an update")

    def _has_earlier_step_size(self, update: Eqn) -> bool:
        """Whether the update is ever multiplied by a negative scalar, as by Optax's -rate."""
        eqns = filter(None, map(self._producer, self._equations.behind(update.outputs[0])))
        products = (eqn for eqn in eqns if eqn.name == "mul" and self._from_gradients(eqn))
        scalars = (var for eqn in products for var in eqn.inputs if self._is_free(var))
        return any(_has_minus(self._split(var, 1)) for var in scalars)

    def _find_sum(self, new: Var, old: Var) -> Eqn | None:
        """The sum of the parameter and its update."""
        equations, waiting, visited = self._equations, [new], {new}
        for var in waiting:
            eqn = self._producer(var)
            from_gradients = self._from_gradients(eqn) if eqn else []
            if eqn is not None and eqn.name in _SUMS:
                others = (other for other in eqn.inputs if other not in from_gradients)
                if from_gradients and any(old in equations.behind(other) for other in others):
                    return eqn
            waiting += (other for other in from_gradients if other not in visited)
            visited.update(from_gradients)
        return None

    def _producer(self, var: Var) -> Eqn | None:
        return None if var in self._equations.gradients else self._equations.producer.get(var)

    def _from_gradients(self, eqn: Eqn) -> list[Var]:
        return [
            var for var in eqn.inputs if var.is_inexact and self._equations.depends_on_gradient(var)
        ]

    def _is_free(self, var: Var) -> bool:
        """Whether it is a scalar that depends on no gradient, batch or parameter."""
        equations = self._equations
        if equations.depends_on_gradient(var) or not equations.is_number(equations.underlying(var)):
            return False
        return self._tensors.isdisjoint(equations.behind(var))

    def _follow(self, var: Var, path: _Path) -> _Path:
        """Gives the first path on from `var` that has a rate, if any has."""
        eqn = None if var in self._followed or var in path.in_norms else self._producer(var)
        self._followed.add(var)
        for operand, longer in () if eqn is None else self._ways(eqn, path):
            if (found := self._follow(operand, longer)).has_rate:
                return found
        return path

    def _ways(self, eqn: Eqn, path: _Path) -> Iterator[tuple[Var, _Path]]:
        """The operands at which the walk may go on, each with the path up to it."""
        behind, operands = self._equations.behind, self._from_gradients(eqn)
        if eqn.name == "mul":
            yield from self._ways_through_product(eqn, path)
        elif eqn.name == "div":
            yield from self._ways_through_quotient(eqn, path)
        elif eqn.name in MOVES:
            yield from ((var, path) for var in operands or eqn.inputs)
        elif path.has_rate:
            return
        elif eqn.name in _CHOICES and eqn.outputs[0].size > 1:
            # Of a clip's `where(norm < c, u, u / norm * c)`, only `u`.
            plain = [x for x in operands if behind(x).isdisjoint(set(operands) - {x})]
            yield from ((var, path) for var in plain or eqn.inputs)
        elif eqn.name == "neg":
            yield eqn.inputs[0], path.times(_MINUS)
        elif eqn.name in _SUMS and not path.is_normalised:
            # Of Nesterov's `decay * m - rate * g`, the term that is nearer to the gradient.
            for var in sorted(operands, key=lambda term: len(behind(term))):
                yield var, path.times(_MINUS) if (eqn.name, var) == ("sub", eqn.inputs[1]) else path

    def _ways_through_product(self, eqn: Eqn, path: _Path) -> Iterator[tuple[Var, _Path]]:
        pairs = eqn.inputs, eqn.inputs[::-1]
        for scalar, rest in pairs:
            if self._is_free(scalar):
                yield rest, self._scaled(path, scalar)
                return
        if path.has_rate:
            return
        operands = self._from_gradients(eqn)
        path = path._replace(is_normalised=path.is_normalised or len(operands) > 1)
        for scalar, rest in pairs:
            # In `rate / norm * g` the rate is inside a scalar that depends on the gradients.
            is_scalar = self._equations.underlying(scalar).size == 1
            if is_scalar and (found := self._follow(scalar, path)).has_rate:
                yield rest, self._normalised_by(scalar, found)
        for var, other in pairs:
            if var in operands:
                yield var, self._normalised_by(other, path) if other in operands else path

    def _ways_through_quotient(self, eqn: Eqn, path: _Path) -> Iterator[tuple[Var, _Path]]:
        equations, (top, bottom) = self._equations, eqn.inputs
        threshold = self._threshold_of(bottom)
        rest = path if threshold is None else path.without(threshold)
        # Once it has a rate, the walk passes only a clip whose threshold it has taken for one.
        if path.has_rate and rest.factors == path.factors:
            return
        if self._is_free(top):
            # The walk ends here, at a variable with no equation.
            yield _MINUS.var, self._scaled(rest, top)
        elif not self._is_free(bottom):
            yield top, self._normalised_by(bottom, rest)
        else:
            # To divide by a plain number is to take a mean, or to undo a loss scale.
            is_computed = equations.underlying(bottom) in equations.producer
            yield top, path.times(*self._split(bottom, -1)) if is_computed else path

    def _scalar_equation(self, var: Var) -> Eqn | None:
        var = self._equations.underlying(var)
        return self._producer(var) if var.size == 1 else None

    def _threshold_of(self, divisor: Var) -> Var | None:
        """The `c` of a clip that is written `u * c / max(norm, c)`."""
        eqn = self._scalar_equation(divisor)
        if eqn is None or eqn.name != "max" or not self._from_gradients(eqn):
            return None
        return next(map(self._equations.underlying, filter(self._is_free, eqn.inputs)), None)

    def _normalised_by(self, scale: Var, path: _Path) -> _Path:
        """A clip's scale is 1 for a small update. Any other cancels the factors inside it."""
        eqn = self._scalar_equation(scale)
        is_clip = eqn is not None and (
            eqn.name in _CHOICES or (eqn.name == "div" and self._threshold_of(eqn.inputs[1]))
        )
        in_norm = set() if is_clip else self._equations.behind(scale)
        return path._replace(is_normalised=True, in_norms=path.in_norms | in_norm)

    def _scaled(self, path: _Path, scalar: Var) -> _Path:
        return path.times(
            *(x._replace(is_rate=not self._is_sign(x.var)) for x in self._split(scalar, 1))
        )

    def _is_sign(self, var: Var) -> bool:
        """A bare sign may come before the rate, as in Optax's `scale(-1)`."""
        return isinstance(var, Fill) and abs(var.value) == 1 and var.original not in self._visible

    def _split(self, var: Var, power: float) -> Iterator[_Factor]:
        """The factors of a number, without those that are no part of a rate."""
        equations = self._equations
        var = equations.underlying(var)
        eqn = equations.producer.get(var)
        if eqn is not None and eqn.name in _POWERS:
            yield from [_MINUS._replace(power=power)] * (eqn.name == "neg")
            for operand, own in zip(eqn.inputs, _POWERS[eqn.name], strict=True):
                yield from self._split(operand, power * own)
        # A flag holds the update back, while gradients are being accumulated.
        elif var.dtype is not DType.BOOL and var is not equations.roles.scale:
            yield from [_Factor(var, power)] * (not self._corrects_bias(var, power))

    def _corrects_bias(self, var: Var, power: float) -> bool:
        """Whether it is part of Adam's `sqrt(1 - b2**t) / (1 - b1**t)`.

        The power tells that from a warm-up, which may multiply by `1 - b**t`.
        """
        equations = self._equations
        eqn = equations.producer.get(var)
        if eqn is None or eqn.name != "sub" or power not in (-1, 0.5):
            return False
        one, decayed = map(equations.underlying, eqn.inputs)
        producer = equations.producer.get(decayed)
        is_power = producer is not None and producer.name in ("pow", "exp", "integer_pow")
        is_kept = decayed in self._state or decayed in self._state.values()
        return getattr(one, "value", None) == 1 and (power < 0 or is_power or is_kept)
