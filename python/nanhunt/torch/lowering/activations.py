"""Activation functions, softmax, and their gradients."""

import math
from typing import Any

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context, axes_of, promote

rules = Rules()

_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@rules("relu")
def relu(op: Context, x: Sym) -> Sym:
    return p.maximum(x, 0)


@rules("threshold")
def threshold(op: Context, x: Sym, limit: float, value: float) -> Sym:
    return p.select(x <= limit, value, x)


@rules("threshold_backward")
def threshold_backward(op: Context, grad: Sym, x: Sym, limit: float) -> Sym:
    return p.select(x <= limit, 0, grad)


@rules("leaky_relu")
def leaky_relu(op: Context, x: Sym, slope: float = 0.01) -> Sym:
    x = x.widen()
    return p.select(x > 0, x, x * slope)


@rules("leaky_relu_backward")
def leaky_relu_backward(op: Context, grad: Sym, x: Sym, slope: float, is_result: bool) -> Sym:
    grad = grad.widen()
    return p.select(x > 0, grad, grad * slope)


@rules("hardtanh")
def hardtanh(op: Context, x: Sym, low: float = -1, high: float = 1) -> Sym:
    return c.clamp(x, low, high)


def _runs_vector_code(op: Context, x: Sym) -> bool:
    """Whether the CPU's SIMD loop runs. It and the scalar loop send NaN down different branches.

    Strided tensors get the scalar loop too, but a rule does not see strides.
    """
    return op.on_cpu and x.size > 1


@rules("hardtanh_backward")
def hardtanh_backward(op: Context, grad: Sym, x: Sym, low: float, high: float) -> Sym:
    if _runs_vector_code(op, x):
        return p.select((x > low) & (x < high), grad, 0)
    return p.select((x <= low) | (x >= high), 0, grad)


@rules("softshrink_backward", "hardshrink_backward")
def shrink_backward(op: Context, grad: Sym, x: Sym, limit: float) -> Sym:
    if _runs_vector_code(op, x):
        return p.select(abs(x) > limit, grad, 0)
    return p.select(abs(x) <= limit, 0, grad)


@rules("hardswish_backward")
def hardswish_backward(op: Context, grad: Sym, x: Sym) -> Sym:
    grad, x = promote(op, grad, x)
    is_linear = x >= 3 if _runs_vector_code(op, x) else ~(x < 3)
    return p.select(x <= -3, 0, p.select(is_linear, grad, grad * (x / 3 + 0.5)))


@rules("elu_backward")
def elu_backward(
    op: Context, grad: Sym, alpha: float, scale: float, input_scale: float, is_result: bool, x: Sym
) -> Sym:
    grad, x = promote(op, grad, x)
    slope = x + alpha * scale if is_result else p.exp(c.scaled(x, input_scale)) * (alpha * scale)
    is_linear = x > 0 if _runs_vector_code(op, x) else ~(x <= 0)
    return p.select(is_linear, c.scaled(grad, scale), c.scaled(grad, input_scale) * slope)


@rules("elu")
def elu(op: Context, x: Sym, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Sym:
    x = x.widen()
    negative = c.scaled(p.expm1(c.scaled(x, input_scale)), alpha * scale)
    return p.select(x > 0, c.scaled(x, scale), negative)


@rules("sigmoid_backward")
def sigmoid_backward(op: Context, grad: Sym, y: Sym) -> Sym:
    grad, y = promote(op, grad, c.conjugate(y))
    return grad * (1 - y) * y


@rules("tanh_backward")
def tanh_backward(op: Context, grad: Sym, y: Sym) -> Sym:
    grad, y = promote(op, grad, c.conjugate(y))
    return grad * (1 - y * y)


@rules("silu")
def silu(op: Context, x: Sym) -> Sym:
    x = x.widen()
    return x * p.logistic(x)


@rules("silu_backward")
def silu_backward(op: Context, grad: Sym, x: Sym) -> Sym:
    grad, x = promote(op, grad, x)
    gate = p.logistic(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_tanh(x: Sym) -> Sym:
    return p.tanh(_GELU_SLOPE * (x + _GELU_CUBIC * (x * x * x)))


@rules("gelu")
def gelu(op: Context, x: Sym, approximate: str = "none") -> Sym:
    x = x.widen()
    gate = _gelu_tanh(x) if approximate == "tanh" else p.erf(x * math.sqrt(0.5))
    return 0.5 * x * (1 + gate)


@rules("gelu_backward")
def gelu_backward(op: Context, grad: Sym, x: Sym, approximate: str = "none") -> Sym:
    grad, x = promote(op, grad, x)
    if approximate == "tanh":
        gate = _gelu_tanh(x)
        inner_slope = _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * (x * x))
        return grad * (0.5 * (1 + gate) + 0.5 * x * (1 - gate * gate) * inner_slope)
    density = p.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + p.erf(x * math.sqrt(0.5))) + x * density)


@rules("softplus")
def softplus(op: Context, x: Sym, beta: float = 1, limit: float = 20) -> Sym:
    x = x.widen()
    steep = c.scaled(x, beta)
    return p.select(steep > limit, x, c.scaled(p.log1p(p.exp(steep)), 1 / beta))


@rules("softplus_backward")
def softplus_backward(op: Context, grad: Sym, x: Sym, beta: float, limit: float) -> Sym:
    grad, x = promote(op, grad, x)
    steep = c.scaled(x, beta)
    return p.select(steep > limit, grad, grad * p.exp(steep) / (p.exp(steep) + 1))


def log_sigmoid(x: Sym) -> Sym:
    return p.minimum(x, 0) - p.log1p(p.exp(-abs(x)))


@rules("log_sigmoid_forward")
def log_sigmoid_forward(op: Context, x: Sym) -> tuple[Sym, Sym]:
    x = x.widen()
    return log_sigmoid(x), p.exp(-abs(x)) if op.on_cpu else x.full(0, [0])


@rules("log_sigmoid_backward")
def log_sigmoid_backward(op: Context, grad: Sym, x: Sym, buffer: Sym) -> Sym:
    grad, x = promote(op, grad, x)
    tail = p.exp(-abs(x)) / (1 + p.exp(-abs(x)))
    return p.select(x < 0, 1 - tail, tail) * grad


@rules("_softmax")
def softmax(op: Context, x: Sym, dim: int, half_to_float: bool) -> Sym:
    return c.softmax(x.widen(), axes_of(x, dim))


@rules("_safe_softmax")
def safe_softmax(op: Context, x: Sym, dim: int, dtype: Any = None) -> Sym:
    x, axes = x.to(op.result.dtype).widen(), axes_of(x, dim)
    return p.select(p.eq(p.reduce(x, "max", axes), -math.inf), 0, c.softmax(x, axes))


@rules("_log_softmax")
def log_softmax(op: Context, x: Sym, dim: int, half_to_float: bool) -> Sym:
    return c.log_softmax(x.widen(), axes_of(x, dim))


@rules("_softmax_backward_data")
def softmax_backward(op: Context, grad: Sym, y: Sym, dim: int, input_dtype: Any) -> Sym:
    grad, y = promote(op, grad, y)
    return y * (grad - c.total(grad * y, axes_of(y, dim)))


@rules("_log_softmax_backward_data")
def log_softmax_backward(op: Context, grad: Sym, y: Sym, dim: int, input_dtype: Any) -> Sym:
    grad, y = promote(op, grad, y)
    return grad - p.exp(y) * c.total(grad, axes_of(y, dim))
