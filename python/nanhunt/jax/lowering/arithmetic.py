"""Primitives that work element by element."""

import math
from collections.abc import Callable

from jax import lax

from nanhunt.jax.lowering.context import Context
from nanhunt.lowering import composites
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym, elementwise
from nanhunt.lowering.rules import Rules
from nanhunt.trace.dtypes import DType

rules = Rules()

_SAME = (
    *("neg", "abs", "floor", "ceil", "is_finite", "exp", "log", "sqrt", "cbrt", "erf", "erfc"),
    *("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh", "lgamma", "digamma"),
    *("real", "imag", "complex", "not", "and", "or", "xor", "add", "sub", "max", "min"),
    *("eq", "ne", "lt", "le", "gt", "ge", "nextafter"),
)
_RENAMED = {"erf_inv": "erfinv", "add_any": "add", "shift_left": "shl"}


@rules(*_SAME, *_RENAMED)
def plain(eqn: Context, *args: Sym) -> Sym:
    return elementwise(_RENAMED.get(eqn.name, eqn.name), *args)


def _times_i(z: Sym) -> Sym:
    return p.make_complex(-p.imag(z), p.real(z))


def _complex_sinh(z: Sym) -> Sym:
    x, y = p.real(z), p.imag(z)
    real = elementwise("sinh", x) * elementwise("cos", y)
    return p.make_complex(real, elementwise("cosh", x) * elementwise("sin", y))


def _complex_cosh(z: Sym) -> Sym:
    x, y = p.real(z), p.imag(z)
    real = elementwise("cosh", x) * elementwise("cos", y)
    return p.make_complex(real, elementwise("sinh", x) * elementwise("sin", y))


def _complex_tanh(z: Sym) -> Sym:
    # In terms of tanh and tan of the parts, a large real part does not overflow.
    t, u = p.tanh(p.real(z)), elementwise("tan", p.imag(z))
    return p.make_complex(t, u) / p.make_complex(t.full(1), t * u)


_ON_COMPLEX: dict[str, Callable[[Sym], Sym]] = {
    "sinh": _complex_sinh,
    "cosh": _complex_cosh,
    "tanh": _complex_tanh,
    "sin": lambda z: -_times_i(_complex_sinh(_times_i(z))),
    "cos": lambda z: _complex_cosh(_times_i(z)),
    "tan": lambda z: -_times_i(_complex_tanh(_times_i(z))),
    "expm1": lambda z: p.exp(z) - 1,
    "log1p": lambda z: p.log(z + 1),
    "rsqrt": lambda z: 1 / p.sqrt(z),
    "logistic": lambda z: 1 / (1 + p.exp(-z)),
    "sign": lambda z: p.select(p.eq(z, 0), 0, z / abs(z).to(z.dtype)),
}


@rules(*_ON_COMPLEX)
def real_or_complex(eqn: Context, x: Sym) -> Sym:
    return _ON_COMPLEX[eqn.name](x) if x.dtype.is_complex else elementwise(eqn.name, x)


@rules("mul")
def mul(eqn: Context, x: Sym, y: Sym) -> Sym:
    return x.to(eqn.dtype) * y.to(eqn.dtype)


@rules("div")
def div(eqn: Context, x: Sym, y: Sym) -> Sym:
    # XLA answers an integer division by zero with all bits set.
    return x / y if x.dtype.is_inexact else p.select(p.eq(y, 0), ~x.full(0), x / y)


@rules("rem")
def rem(eqn: Context, x: Sym, y: Sym) -> Sym:
    return p.rem(x, y) if x.dtype.is_inexact else p.select(p.eq(y, 0), x, p.rem(x, y))


@rules("pow")
def power(eqn: Context, x: Sym, y: Sym) -> Sym:
    y = y.to(x.dtype)
    if x.dtype.is_complex:
        at_zero = p.select(p.eq(y, 0), x.full(1), 0)
        return p.select(p.eq(x, 0) & (p.real(y) >= 0), at_zero, p.exp(y * p.log(x)))
    return p.power(x, y)


@rules("integer_pow")
def integer_power(eqn: Context, x: Sym) -> Sym:
    """Uses repeated squaring, as JAX does, so `x ** -2` is 0 once the square overflows."""
    exponent = eqn.param("y")
    remaining, square, product = abs(exponent), x, None
    while remaining:
        if remaining % 2:
            product = square if product is None else product * square
        remaining //= 2
        square = square * square
    if product is None:
        return x.full(1)
    return 1 / product if exponent < 0 else product


@rules("square")
def square(eqn: Context, x: Sym) -> Sym:
    return x * x


@rules("exp2")
def exp2(eqn: Context, x: Sym) -> Sym:
    # Until `log2` became a primitive too, JAX rounded the product to the type of `x`.
    wide = DType.FLOAT64 if hasattr(lax, "log2") and x.dtype.is_float else x.dtype
    return p.exp(x.to(wide) * math.log(2)).to(x.dtype)


@rules("exp2m1")
def exp2m1(eqn: Context, x: Sym) -> Sym:
    return elementwise("expm1", x.to(DType.FLOAT64) * math.log(2)).to(x.dtype)


@rules("log2", "log2p1")
def log2(eqn: Context, x: Sym) -> Sym:
    natural = p.log(x) if eqn.name == "log2" else elementwise("log1p", x)
    return natural * (1 / math.log(2))


@rules("one_minus_square")
def one_minus_square(eqn: Context, x: Sym) -> Sym:
    return (1 + x) * (1 - x)


@rules("fma", "fmuladd")
def multiply_add(eqn: Context, a: Sym, b: Sym, c: Sym) -> Sym:
    """In float64 the product of narrower floats is exact, so only the sum is rounded."""
    wide = DType.FLOAT64 if a.dtype.is_float else a.dtype
    return (a.to(wide) * b.to(wide) + c.to(wide)).to(eqn.dtype)


@rules("polynomial")
def polynomial(eqn: Context, x: Sym, *coefficients: Sym) -> Sym:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(eqn, total, x, coefficient)
    return total


@rules("asinpi", "acospi", "atanpi", "atan2pi")
def angle_in_half_turns(eqn: Context, *args: Sym) -> Sym:
    return elementwise(eqn.name.removesuffix("pi"), *args) / math.pi


@rules("sinpi", "cospi", "tanpi")
def of_half_turns(eqn: Context, x: Sym) -> Sym:
    """Subtracts the nearest integer before it multiplies by pi, so zeros and poles are exact."""
    whole = elementwise("round", x)
    rest = x - whole
    sine = elementwise("sin", rest * math.pi)
    cosine = elementwise("sin", (0.5 - abs(rest)) * math.pi)
    if eqn.name == "tanpi":
        return sine / cosine
    return (sine if eqn.name == "sinpi" else cosine) * (1 - 2 * abs(p.rem(whole, 2)))


@rules("conj")
def conj(eqn: Context, x: Sym) -> Sym:
    return composites.conjugate(x).to(eqn.dtype)


@rules("round")
def round_(eqn: Context, x: Sym) -> Sym:
    to_even = elementwise("round", x)
    if eqn.param("rounding_method").name == "TO_NEAREST_EVEN":
        return to_even
    whole = elementwise("trunc", x)
    return p.select(p.eq(abs(x - whole), 0.5), whole + p.sign(x), to_even)


@rules("clamp")
def clamp(eqn: Context, low: Sym, x: Sym, high: Sym) -> Sym:
    return composites.clamp(x, low, high)


@rules("select_n")
def select(eqn: Context, which: Sym, *cases: Sym) -> Sym:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        chosen = p.select(which if which.dtype is DType.BOOL else which >= number, case, chosen)
    return chosen


@rules("convert_element_type")
def convert(eqn: Context, x: Sym) -> Sym:
    if eqn.dtype is DType.BOOL:
        return p.ne(x, 0)
    return x.to(eqn.dtype, saturate=x.dtype.is_inexact and eqn.dtype.is_integer)


@rules("reduce_precision")
def reduce_precision(eqn: Context, x: Sym) -> Sym:
    by_bits = {(5, 10): DType.FLOAT16, (8, 7): DType.BFLOAT16, (8, 23): DType.FLOAT32}
    by_bits |= {(11, 52): DType.FLOAT64, (5, 2): DType.FLOAT8_E5M2}
    bits = eqn.param("exponent_bits"), eqn.param("mantissa_bits")
    if bits not in by_bits:
        raise BodyError(f"no type has {bits} bits of exponent and mantissa")
    return x.to(by_bits[bits]).to(x.dtype)


def _integer_type(dtype: DType, signed: bool) -> DType:
    return DType(f"{'' if signed else 'u'}int{8 * dtype.itemsize}")


@rules("shift_right_logical", "shift_right_arithmetic")
def shift_right(eqn: Context, x: Sym, amount: Sym) -> Sym:
    dtype = _integer_type(x.dtype, signed=eqn.name.endswith("arithmetic"))
    return elementwise("shr", x.to(dtype), amount.to(dtype)).to(x.dtype)


@rules("population_count", "clz")
def count_bits(eqn: Context, x: Sym) -> Sym:
    unsigned = _integer_type(x.dtype, signed=False)
    shifts = eqn.body.iota(8 * x.dtype.itemsize, unsigned)
    shifted = elementwise("shr", x.to(unsigned).unsqueeze(-1), shifts)
    counted = p.eq(shifted, 0).to(unsigned) if eqn.name == "clz" else shifted & 1
    return composites.total(counted, [-1]).squeeze(-1).to(x.dtype)


def total_order(x: Sym) -> Sym:
    """Keys that compare as a sort does, with NaN above everything."""
    if not x.dtype.is_float:
        return x
    signed = _integer_type(x.dtype, signed=True)
    magnitude = p.bitcast(abs(x), signed, x.shape)
    highest = 2 ** (8 * signed.itemsize - 1) - 1
    return p.select(composites.is_nan(x), highest, p.select(x < 0, -magnitude, magnitude))


@rules("eq_to", "lt_to", "le_to")
def compare_in_total_order(eqn: Context, x: Sym, y: Sym) -> Sym:
    return elementwise(eqn.name.removesuffix("_to"), total_order(x), total_order(y))
