"""Element-by-element arithmetic, comparisons, conversions and checks."""

import functools
import math
import operator
from collections.abc import Callable

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym, elementwise
from nanhunt.lowering.indexing import roll
from nanhunt.lowering.rules import Rule, Rules
from nanhunt.tensorflow.lowering.context import Context

rules = Rules()

# TensorDebugMode.REDUCE_INF_NAN_THREE_SLOTS
_THREE_SLOTS = 8

_PRIMITIVES = {
    **{name: name.lower() for name in ("Abs", "Neg", "Floor", "Ceil", "Exp", "Expm1", "Log")},
    **{name: name.lower() for name in ("Log1p", "Sqrt", "Rsqrt", "Sin", "Cos", "Tan", "Asin")},
    **{name: name.lower() for name in ("Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh")},
    **{name: name.lower() for name in ("Atanh", "Erf", "Erfc", "Erfinv", "Lgamma", "Digamma")},
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Pow", "Atan2", "NextAfter", "Real")},
    **{name: name.lower() for name in ("Imag", "Complex")},
    "AddV2": "add",
    "RealDiv": "div",
    "Maximum": "max",
    "Minimum": "min",
    "Rint": "round",
    "Sigmoid": "logistic",
    "IsFinite": "is_finite",
    "ComplexAbs": "abs",
    "Equal": "eq",
    "NotEqual": "ne",
    "Less": "lt",
    "LessEqual": "le",
    "Greater": "gt",
    "GreaterEqual": "ge",
    "LogicalAnd": "and",
    "LogicalOr": "or",
    "LogicalNot": "not",
    "Invert": "not",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "LeftShift": "shl",
    "RightShift": "shr",
}


def _square(x: Sym) -> Sym:
    return x * x


def _unless_zero(factor: Sym, value: Sym) -> Sym:
    return p.select(p.eq(factor, 0), 0, value)


_FORMULAS: dict[str, Callable[..., Sym]] = {
    "Square": _square,
    "Reciprocal": lambda x: 1 / x,
    "Inv": lambda x: 1 / x,
    "Round": lambda x: elementwise("round", x) if x.dtype.is_float else x,
    "Sign": lambda x: _unless_zero(x, x / abs(x).to(x.dtype)) if x.dtype.is_complex else p.sign(x),
    "Conj": c.conjugate,
    "Angle": lambda x: elementwise("atan2", p.imag(x), p.real(x)),
    "IsNan": c.is_nan,
    "IsInf": lambda x: p.eq(abs(x), math.inf),
    "SquaredDifference": lambda x, y: c.conjugate(x - y) * (x - y),
    "DivNoNan": lambda x, y: _unless_zero(y, x / y),
    "MulNoNan": lambda x, y: _unless_zero(y, x * y),
    "Xdivy": lambda x, y: _unless_zero(x, x / y),
    "Xlogy": lambda x, y: _unless_zero(x, x * p.log(y)),
    "Xlog1py": lambda x, y: _unless_zero(x, x * p.log1p(y)),
    "ClipByValue": lambda x, low, high: p.maximum(p.minimum(x, high), low),
    "SelectV2": p.select,
    "AddN": lambda *terms: functools.reduce(operator.add, terms),
    "TanhGrad": lambda y, grad: grad * (1 - _square(y)),
    "SigmoidGrad": lambda y, grad: grad * y * (1 - y),
    "AssignAddVariableOp": operator.add,
    "AssignSubVariableOp": operator.sub,
}


_GUARDED_GRADIENTS: dict[str, Callable[[Sym, Sym], Sym]] = {
    "SqrtGrad": lambda y, grad: 0.5 * grad / c.conjugate(y),
    "RsqrtGrad": lambda y, grad: -0.5 * (grad * y) * _square(y),
    "ReciprocalGrad": lambda y, grad: -grad * _square(c.conjugate(y)),
    "InvGrad": lambda y, grad: -grad * _square(c.conjugate(y)),
}


def _as_rule(formula: Callable[..., Sym]) -> Rule:
    return lambda _op, *operands: formula(*operands)


def _guarded(formula: Callable[[Sym, Sym], Sym], op: Context, y: Sym, grad: Sym) -> Sym:
    """TensorFlow's kernels give 0 for a zero gradient, even at an infinite slope. XLA gives NaN."""
    return formula(y, grad) if op.kernels == "xla" else _unless_zero(grad, formula(y, grad))


rules.update(
    (name, _as_rule(functools.partial(elementwise, primitive)))
    for name, primitive in _PRIMITIVES.items()
)
rules.update((name, _as_rule(formula)) for name, formula in _FORMULAS.items())
rules.update((name, functools.partial(_guarded, f)) for name, f in _GUARDED_GRADIENTS.items())


def _checked_divisor(op: Context, y: Sym) -> Sym:
    if y.dtype.is_integer and op.kernels == "cpu":
        p.check(p.ne(y, 0), "integer division by zero")
    return y


@rules("Div")
def divide(op: Context, x: Sym, y: Sym) -> Sym:
    return x / _checked_divisor(op, y)


@rules("TruncateDiv")
def truncate_divide(op: Context, x: Sym, y: Sym) -> Sym:
    return elementwise("trunc", x / y) if x.dtype.is_float else divide(op, x, y)


@rules("FloorDiv")
def floor_divide(op: Context, x: Sym, y: Sym) -> Sym:
    if x.dtype.is_float:
        return p.floor(x / y)
    return divide(op, x, y) - c.signs_differ(p.rem(x, y), y).to(x.dtype)


@rules("Mod", "TruncateMod")
def truncate_mod(op: Context, x: Sym, y: Sym) -> Sym:
    return p.rem(x, _checked_divisor(op, y))


@rules("FloorMod")
def floor_mod(op: Context, x: Sym, y: Sym) -> Sym:
    return c.floor_mod(x, _checked_divisor(op, y))


@rules("ApproximateEqual")
def approximate_equal(op: Context, x: Sym, y: Sym) -> Sym:
    return abs(x - y) <= op.attrs["tolerance"]


@rules("Select")
def select_rows(op: Context, condition: Sym, if_true: Sym, if_false: Sym) -> Sym:
    """A condition with one axis chooses whole rows."""
    if condition.ndim == 1:
        condition = condition.along(0, if_true.ndim)
    return p.select(condition, if_true, if_false)


@rules("Cast")
def cast(op: Context, x: Sym) -> Sym:
    dtype = op.result.dtype
    if x.dtype.is_float and dtype.is_integer and op.kernels != "cpu":
        return x.to(dtype, saturate=True)
    return x.to(dtype)


@rules("Bitcast")
def bitcast(op: Context, x: Sym) -> Sym:
    return p.bitcast(x, *op.result)


@rules("CheckNumerics", "CheckNumericsV2")
def check_numerics(op: Context, x: Sym) -> Sym:
    if op.kernels != "xla":
        p.check(p.is_finite(x), f"{op.text('message')}: the tensor holds NaN or Inf")
    return x


@rules("DebugNumericSummaryV2")
def numeric_summary(op: Context, x: Sym) -> Sym:
    """What `enable_check_numerics` checks in a graph: a slot each for -Inf, +Inf and NaN."""
    if op.attrs["tensor_debug_mode"] != _THREE_SLOTS:
        raise BodyError("it is another kind of summary")
    x = x.reshape([x.size])
    kinds = (p.eq(x, -math.inf), p.eq(x, math.inf), p.ne(x, x))
    return p.concat([p.reduce(p.select(y, x, 0), "sum", [0]).reshape([1]) for y in kinds], 0)


@rules("Assert")
def assert_true(op: Context, condition: Sym, *_data: Sym | None) -> list[Sym]:
    p.check(condition, "an assertion failed")
    return []


@rules("Cross")
def cross(op: Context, a: Sym, b: Sym) -> Sym:
    return roll(a, -1, -1) * roll(b, -2, -1) - roll(a, -2, -1) * roll(b, -1, -1)
