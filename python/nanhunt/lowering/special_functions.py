"""Special functions that are not primitives, as short series and quadratures in float64."""

import math
from collections.abc import Callable

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym, elementwise
from nanhunt.lowering.composites import total
from nanhunt.trace.dtypes import DType

# B(2k) / (2k)!, for the tail of the Euler-Maclaurin formula.
_BERNOULLI = (1 / 12, -1 / 720, 1 / 30240, -1 / 1209600, 1 / 47900160, -691 / 1307674368000)
_ZETA_TERMS = 12
_BESSEL_NODES = 48
# Where the quadrature gives way to the asymptotic series.
_BESSEL_LARGE = 100.0
# Just above this, exp(x * x) overflows.
_ERFCX_LARGE = 26.0
# Below this, 2 * probability - 1 has lost too many digits.
_SMALL_PROBABILITY = 1e-6
_NEWTON_STEPS = 4


def _summed(x: Sym, count: int, term: Callable[[Sym, Sym], Sym]) -> Sym:
    """The sum of `term(x, k)` for k from 0 up to `count`."""
    return total(term(x.unsqueeze(-1), x.body.iota(count, DType.FLOAT64)), [-1]).squeeze(-1)


def _zeta_of_positive(s: Sym, q: Sym) -> Sym:
    head = _summed(q, _ZETA_TERMS, lambda start, k: p.power(start + k, -s.unsqueeze(-1)))
    edge = q + _ZETA_TERMS
    tail, factor = p.power(edge, 1 - s) / (s - 1), s / edge
    corrections = factor.full(0.5)
    for k, coefficient in enumerate(_BERNOULLI):
        corrections = corrections + coefficient * factor
        factor = factor * (s + (2 * k + 1)) * (s + (2 * k + 2)) / edge / edge
    # For a huge s the corrections overflow, where their weight is 0.
    weight = p.power(edge, -s)
    return head + tail + p.select(p.eq(weight, 0), 0, weight * corrections)


def zeta(s: Sym, q: Sym) -> Sym:
    """Hurwitz's zeta function."""
    fraction = q - p.floor(q)
    positive_terms = _zeta_of_positive(s, p.select(q < 0, fraction, q))
    mirrored_terms = _zeta_of_positive(s, 1 - fraction) - _zeta_of_positive(s, 1 - q)
    value = p.select(q < 0, positive_terms + p.power(-1, s) * mirrored_terms, positive_terms)
    is_pole = p.eq(s, 1) | ((q <= 0) & p.eq(q, p.floor(q)))
    return p.select(s < 1, math.nan, p.select(is_pole, math.inf, value))


def polygamma(order: Sym, x: Sym) -> Sym:
    sign = 2 * p.rem(order, 2) - 1
    higher = sign * p.exp(elementwise("lgamma", order + 1)) * zeta(order + 1, x)
    return p.select(p.eq(order, 0), elementwise("digamma", x), higher)


def scaled_bessel(order: int, x: Sym) -> Sym:
    """The modified Bessel function of the first kind, of order 0 or 1, times exp(-|x|)."""
    size = abs(x)

    def integrand(size: Sym, node: Sym) -> Sym:
        angle = (node + 0.5) * (math.pi / _BESSEL_NODES)
        weight = p.exp(size * (elementwise("cos", angle) - 1))
        # Integrated by parts, order 1 does not cancel near 0.
        return weight * size * p.power(elementwise("sin", angle), 2) if order else weight

    near = _summed(size, _BESSEL_NODES, integrand) / _BESSEL_NODES
    term = far = p.rsqrt(2 * math.pi * size)
    for k in range(1, 7):
        term = term * (((2 * k - 1) ** 2 - 4 * order) / (8 * k)) / size
        far = far + term
    value = p.select(size < _BESSEL_LARGE, near, far)
    return p.select(x < 0, -value, value) if order else value


def erfcx(x: Sym) -> Sym:
    """exp(x * x) * erfc(x)."""
    term = far = 1 / math.sqrt(math.pi) / x
    for k in range(1, 7):
        term = term * (0.5 - k) / x / x
        far = far + term
    return p.select(x > _ERFCX_LARGE, far, p.exp(x * x) * elementwise("erfc", x))


def log_normal_cdf(x: Sym) -> Sym:
    z = x * math.sqrt(0.5)
    lower_tail = p.log(erfcx(-z) / 2) - z * z
    return p.select(x < -1, lower_tail, p.log1p(elementwise("erfc", z) / -2))


def normal_quantile(probability: Sym) -> Sym:
    wanted = p.log(probability)
    tail = -p.sqrt(-2 * wanted)
    for _ in range(_NEWTON_STEPS):
        slope = math.sqrt(2 / math.pi) / erfcx(tail * -math.sqrt(0.5))
        tail = tail - (log_normal_cdf(tail) - wanted) / slope
    middle = elementwise("erfinv", 2 * probability - 1) * math.sqrt(2)
    return p.select((probability < _SMALL_PROBABILITY) & p.ne(probability, 0), tail, middle)
