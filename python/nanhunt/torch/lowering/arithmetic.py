"""Arithmetic, comparisons, logic and selection, element by element."""

import math
from functools import partial

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Operand, Scalar, Sym, elementwise
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context, as_type, promote, promoted_type
from nanhunt.trace.dtypes import DType

rules = Rules()

_FLOAT_FUNCTIONS = (
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "erfinv"),
    *("lgamma", "digamma", "atan2", "hypot"),
)


def _float_function(primitive: str, op: Context, *args: Operand) -> Sym:
    return elementwise(primitive, *promote(op, *args, to_float=True))


def _function(primitive: str, op: Context, *args: Operand) -> Sym:
    return elementwise(primitive, *promote(op, *args))


def _compare(primitive: str, op: Context, x: Operand, y: Operand) -> Sym:
    # Not widened, because a scalar is rounded to the tensor's type before it is compared.
    dtype = promoted_type(x, y)
    return elementwise(primitive, as_type(op, x, dtype), as_type(op, y, dtype))


def _logical(primitive: str, op: Context, *args: Sym) -> Sym:
    return elementwise(primitive, *(c.truth(arg) for arg in args))


def _rounding(primitive: str, op: Context, x: Sym, decimals: int = 0) -> Sym:
    if not x.dtype.is_float:
        return x
    if decimals < 0:
        return elementwise(primitive, x.widen() / 10.0**-decimals) * 10.0**-decimals
    rounded = elementwise(primitive, c.scaled(x.widen(), 10.0**decimals))
    return rounded / 10.0**decimals if decimals else rounded


rules.update({name: partial(_float_function, name) for name in _FLOAT_FUNCTIONS})
rules.update({name: partial(_compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")})
rules.update({name: partial(_rounding, name) for name in ("floor", "ceil", "trunc", "round")})
for _name in ("and", "or", "xor", "not"):
    rules[f"logical_{_name}"] = partial(_logical, _name)
    rules[f"bitwise_{_name}"] = partial(_function, _name)
rules.update(
    sigmoid=partial(_float_function, "logistic"),
    neg=partial(_function, "neg"),
    abs=partial(_function, "abs"),
    fmod=partial(_function, "rem"),
    maximum=partial(_function, "max"),
    minimum=partial(_function, "min"),
    clamp_min=partial(_function, "max"),
    clamp_max=partial(_function, "min"),
    complex=partial(_function, "complex"),
    bitwise_left_shift=partial(_function, "shl"),
    bitwise_right_shift=partial(_function, "shr"),
    __lshift__=partial(_function, "shl"),
    __rshift__=partial(_function, "shr"),
    nextafter=partial(_compare, "nextafter"),
)


@rules("add")
def add(op: Context, x: Operand, y: Operand, alpha: Scalar = 1) -> Sym:
    x, y = promote(op, x, y)
    return x | c.scaled(y, alpha) if x.dtype is DType.BOOL else x + c.scaled(y, alpha)


@rules("sub")
def sub(op: Context, x: Operand, y: Operand, alpha: Scalar = 1) -> Sym:
    x, y = promote(op, x, y)
    return x - c.scaled(y, alpha)


@rules("rsub")
def rsub(op: Context, x: Sym, y: Operand, alpha: Scalar = 1) -> Sym:
    return sub(op, y, x, alpha)


@rules("mul")
def mul(op: Context, x: Operand, y: Operand) -> Sym:
    x, y = promote(op, x, y)
    return x & y if x.dtype is DType.BOOL else x * y


@rules("div")
def div(op: Context, x: Operand, y: Operand, rounding_mode: str | None = None) -> Sym:
    x, y = promote(op, x, y, to_float=rounding_mode is None)
    if rounding_mode is None:
        return x / y
    if x.dtype.is_integer:
        _check_divisor(op, y)
        if rounding_mode == "trunc":
            return x / y
        return x / y - c.signs_differ(p.rem(x, y), y).to(x.dtype)
    if rounding_mode == "trunc":
        return elementwise("trunc", x / y)
    quotient = (x - p.rem(x, y)) / y - c.signs_differ(p.rem(x, y), y).to(x.dtype)
    return p.select(p.eq(y, 0), x / y, elementwise("round", quotient))


rules["floor_divide"] = partial(div, rounding_mode="floor")


def _check_divisor(op: Context, y: Sym) -> None:
    if op.on_cpu and y.dtype.is_integer:
        p.check(p.ne(y, 0), "ZeroDivisionError")


@rules("remainder")
def remainder(op: Context, x: Operand, y: Operand) -> Sym:
    x, y = promote(op, x, y)
    _check_divisor(op, y)
    return c.floor_mod(x, y)


@rules("reciprocal")
def reciprocal(op: Context, x: Sym) -> Sym:
    return 1 / promote(op, x, to_float=True)[0]


@rules("pow")
def power(op: Context, base: Operand, exponent: Operand) -> Sym:
    x, y = promote(op, base, exponent)
    if isinstance(exponent, Sym):
        return p.power(x, y)
    # The kernel special-cases these exponents, and some cases differ from pow at -Inf and -0.
    if exponent == 0:
        return x.full(1, x.shape)
    if exponent in (1, 2, 3):
        return x if exponent == 1 else x * x if exponent == 2 else x * x * x
    if x.dtype.is_inexact and exponent in (-1, -2):
        return 1 / x if exponent == -1 else 1 / (x * x)
    if exponent in (0.5, -0.5):
        return p.sqrt(x) if exponent == 0.5 else p.rsqrt(x)
    return p.power(x, y)


@rules("log2")
def log2(op: Context, x: Sym) -> Sym:
    return _float_function("log", op, x) / math.log(2)


@rules("log10")
def log10(op: Context, x: Sym) -> Sym:
    return _float_function("log", op, x) / math.log(10)


@rules("exp2")
def exp2(op: Context, x: Sym) -> Sym:
    return p.power(2, *promote(op, x, to_float=True))


@rules("sign", "sgn")
def sign(op: Context, x: Sym) -> Sym:
    if x.dtype.is_complex:
        size = abs(x)
        return p.select(p.eq(size, 0), 0, p.make_complex(p.real(x) / size, p.imag(x) / size))
    if x.dtype is DType.BOOL:
        return x
    # Unlike the primitive, this gives 0 for NaN.
    return p.select(c.is_nan(x), 0, p.sign(x)) if x.dtype.is_float else p.sign(x)


@rules("signbit")
def signbit(op: Context, x: Sym) -> Sym:
    return elementwise("signbit", x) if x.dtype.is_float else x < 0


@rules("angle")
def angle(op: Context, x: Sym) -> Sym:
    if x.dtype.is_complex:
        return elementwise("atan2", p.imag(x), p.real(x))
    (x,) = promote(op, x, to_float=True)
    return p.select(c.is_nan(x), x, p.select(elementwise("signbit", x), x.full(math.pi), 0))


@rules("polar")
def polar(op: Context, size: Sym, phase: Sym) -> Sym:
    return p.make_complex(size * elementwise("cos", phase), size * elementwise("sin", phase))


@rules("conj_physical", "_conj_physical")
def conj_physical(op: Context, x: Sym) -> Sym:
    return c.conjugate(x)


@rules("isnan")
def isnan(op: Context, x: Sym) -> Sym:
    return c.is_nan(x)


@rules("isinf")
def isinf(op: Context, x: Sym) -> Sym:
    if x.dtype.is_complex:
        return isinf(op, p.real(x)) | isinf(op, p.imag(x))
    return p.eq(abs(x), math.inf) if x.dtype.is_float else op.body.constant(0, DType.BOOL, x.shape)


@rules("nan_to_num")
def nan_to_num(
    op: Context,
    x: Sym,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Sym:
    if x.dtype.is_complex:
        parts = (nan_to_num(op, part, nan, posinf, neginf) for part in (p.real(x), p.imag(x)))
        return p.make_complex(*parts)
    if not x.dtype.is_float:
        return x
    largest = c.LARGEST_FINITE[x.dtype]
    y = p.select(p.eq(x, math.inf), largest if posinf is None else posinf, x)
    y = p.select(p.eq(x, -math.inf), -largest if neginf is None else neginf, y)
    return p.select(c.is_nan(x), nan or 0, y)


@rules("fmax")
def fmax(op: Context, x: Sym, y: Sym) -> Sym:
    return p.maximum(*promote(op, x, y), ignore_nan=True)


@rules("fmin")
def fmin(op: Context, x: Sym, y: Sym) -> Sym:
    return p.minimum(*promote(op, x, y), ignore_nan=True)


@rules("clamp")
def clamp(op: Context, x: Sym, low: Operand | None = None, high: Operand | None = None) -> Sym:
    x = promote(op, x, *(bound for bound in (low, high) if bound is not None))[0]
    if low is not None:
        x = p.maximum(x, as_type(op, low, x.dtype))
    if high is not None:
        x = p.minimum(x, as_type(op, high, x.dtype))
    return x


@rules("where")
def where(op: Context, condition: Sym, x: Operand, y: Operand) -> Sym:
    dtype = promoted_type(x, y)
    return p.select(c.truth(condition), as_type(op, x, dtype), as_type(op, y, dtype))


@rules("masked_fill")
def masked_fill(op: Context, x: Sym, mask: Sym, value: Operand) -> Sym:
    fill = as_type(op, value, x.dtype)
    if not op.results and isinstance(value, int | float) and math.isfinite(value):
        message = f"value cannot be converted to type {x.dtype.value} without overflow"
        p.check(p.is_finite(fill), message)
    return p.select(mask, fill, x)


@rules("lerp")
def lerp(op: Context, start: Sym, end: Sym, weight: Operand) -> Sym:
    start, end, promoted = promote(op, start, end, weight)
    return c.lerp(start, end, promoted if isinstance(weight, Sym) else weight)


def _factor(value: Operand, like: Sym) -> Operand:
    """The `value` of addcmul, which its `_foreach` form may give as a tensor."""
    return value.reshape([]).to(like.dtype) if isinstance(value, Sym) else value


@rules("addcmul")
def addcmul(op: Context, x: Sym, first: Sym, second: Sym, value: Operand = 1) -> Sym:
    x, first, second = promote(op, x, first, second)
    return x + c.scaled(first, _factor(value, x)) * second


@rules("addcdiv")
def addcdiv(op: Context, x: Sym, first: Sym, second: Sym, value: Operand = 1) -> Sym:
    x, first, second = promote(op, x, first, second)
    return x + c.scaled(first, _factor(value, x)) / second


@rules("xlogy")
def xlogy(op: Context, x: Operand, y: Operand) -> Sym:
    x, y = promote(op, x, y, to_float=True)
    return p.select(p.eq(x, 0) & ~c.is_nan(y), 0, x * p.log(y))


@rules("logaddexp")
def logaddexp(op: Context, x: Sym, y: Sym) -> Sym:
    x, y = promote(op, x, y)
    if x.dtype.is_complex:
        raise BodyError("logaddexp of complex numbers")
    usual = p.maximum(x, y) + p.log1p(p.exp(-abs(x - y)))
    return p.select(p.eq(x, y) & ~p.is_finite(x), x, usual)
