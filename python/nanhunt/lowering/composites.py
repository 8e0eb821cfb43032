"""Common formulas. Every framework gets the same nodes, so a cause has one pattern to match."""

import math
from collections.abc import Sequence

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Operand, Sym
from nanhunt.trace.dtypes import DType

LARGEST_FINITE = {
    DType.FLOAT64: 1.7976931348623157e308,
    DType.FLOAT32: 3.4028234663852886e38,
    DType.BFLOAT16: 3.3895313892515355e38,
    DType.FLOAT16: 65504.0,
}


def scaled(x: Sym, factor: Operand) -> Sym:
    """`x * factor`, without a node where the factor is the number 1."""
    return x if not isinstance(factor, Sym) and factor == 1 else x * factor


def clamp(x: Sym, low: Operand, high: Operand) -> Sym:
    return p.minimum(p.maximum(x, low), high)


def truth(x: Sym) -> Sym:
    return x if x.dtype is DType.BOOL else p.ne(x, 0)


def is_nan(x: Sym) -> Sym:
    return p.ne(x, x)


def conjugate(x: Sym) -> Sym:
    return p.make_complex(p.real(x), -p.imag(x)) if x.dtype.is_complex else x


def total(x: Sym, axes: Sequence[int]) -> Sym:
    return p.reduce(x, "sum", axes)


def count(x: Sym, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def mean(x: Sym, axes: Sequence[int]) -> Sym:
    return total(x, axes) / count(x, axes)


def variance(x: Sym, axes: Sequence[int], correction: float = 0) -> Sym:
    centred = x - mean(x, axes)
    if centred.dtype.is_complex:
        centred = abs(centred)
    return total(centred * centred, axes) / max(count(x, axes) - correction, 0)


def softmax(x: Sym, axes: Sequence[int]) -> Sym:
    weights = p.exp(x - p.reduce(x, "max", axes))
    return weights / total(weights, axes)


def log_softmax(x: Sym, axes: Sequence[int]) -> Sym:
    shifted = x - p.reduce(x, "max", axes)
    return shifted - p.log(total(p.exp(shifted), axes))


def logsumexp(x: Sym, axes: Sequence[int]) -> Sym:
    peak = p.reduce(x, "max", axes)
    peak = p.select(p.eq(abs(peak), math.inf), 0, peak)
    return p.log(total(p.exp(x - peak), axes)) + peak


def lerp(start: Sym, end: Sym, weight: Operand) -> Sym:
    """Interpolates from the nearer end, so that weights of 0 and 1 give exact results."""
    difference = end - start
    from_start = start + difference * weight
    from_end = end - difference * (1 - weight)
    if isinstance(weight, Sym):
        return p.select(abs(weight) < 0.5, from_start, from_end)
    return from_start if abs(weight) < 0.5 else from_end


def normalization_gradient(grad: Sym, normalized: Sym, axes: Sequence[int]) -> Sym:
    """The gradient of x through `(x - mean) / std`, before its division by `std`."""
    return grad - mean(grad, axes) - normalized * mean(grad * normalized, axes)


def signs_differ(remainder: Sym, divisor: Sym) -> Sym:
    """Where rounding the quotient down differs from rounding it toward 0."""
    return p.ne(remainder, 0) & p.ne(remainder < 0, divisor < 0)


def floor_mod(x: Sym, y: Sym) -> Sym:
    """Python's `%`, whose result has the sign of the divisor."""
    remainder = p.rem(x, y)
    return p.select(signs_differ(remainder, y), remainder + y, remainder)
