"""Activation functions, biases and their gradients."""

import math
from functools import cache

import tensorflow as tf

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.lowering.context import Context, is_channels_first
from nanhunt.trace.dtypes import DType

rules = Rules()

_SELU_SCALE = 1.0507009873554805
_SELU_SCALE_ALPHA = 1.7580993408473768
_EPSILONS = {DType.FLOAT16: 2.0**-10, DType.BFLOAT16: 2.0**-7, DType.FLOAT64: 2.0**-52}


def _where_active(op: Context, is_active: Sym, grad: Sym) -> Sym:
    """XLA selects. TensorFlow's kernels multiply by 0, so an infinite gradient becomes NaN."""
    return p.select(is_active, grad, 0) if op.kernels == "xla" else grad * is_active.to(grad.dtype)


@rules("Relu")
def relu(op: Context, x: Sym) -> Sym:
    return p.maximum(x, 0)


@rules("ReluGrad")
def relu_grad(op: Context, grad: Sym, x: Sym) -> Sym:
    return _where_active(op, x > 0, grad)


@rules("Relu6")
def relu6(op: Context, x: Sym) -> Sym:
    return c.clamp(x, 0, 6)


@rules("Relu6Grad")
def relu6_grad(op: Context, grad: Sym, x: Sym) -> Sym:
    return _where_active(op, (x > 0) & (x < 6), grad)


@rules("LeakyRelu")
def leaky_relu(op: Context, x: Sym) -> Sym:
    return leaky_relu_grad(op, x, x)


@rules("LeakyReluGrad")
def leaky_relu_grad(op: Context, grad: Sym, x: Sym) -> Sym:
    return p.select(x > 0, grad, grad * op.attrs["alpha"])


@rules("Elu")
def elu(op: Context, x: Sym) -> Sym:
    return p.select(x < 0, p.expm1(x), x)


@rules("EluGrad")
def elu_grad(op: Context, grad: Sym, y: Sym) -> Sym:
    return p.select(y < 0, (y + 1) * grad, grad)


@rules("Selu")
def selu(op: Context, x: Sym) -> Sym:
    return p.select(x < 0, _SELU_SCALE_ALPHA * p.expm1(x), _SELU_SCALE * x)


@cache
def _selu_grad_keeps_nan() -> bool:
    """In older releases the kernel takes a NaN for a positive result."""
    with tf.init_scope():
        operands = [tf.constant(1.0), tf.constant(math.nan)]
    (slope,) = internals.run_op("SeluGrad", operands, ("T", tf.float32.as_datatype_enum), 1)
    return math.isnan(internals.host_array(slope))


@rules("SeluGrad")
def selu_grad(op: Context, grad: Sym, y: Sym) -> Sym:
    is_positive = y >= 0 if _selu_grad_keeps_nan() else ~(y < 0)
    return p.select(is_positive, grad * _SELU_SCALE, grad * (y + _SELU_SCALE_ALPHA))


@rules("Softplus")
def softplus(op: Context, x: Sym) -> Sym:
    threshold = math.log(_EPSILONS.get(x.dtype, 2.0**-23)) + 2
    return p.select(x > -threshold, x, p.select(x < threshold, p.exp(x), p.log1p(p.exp(x))))


@rules("SoftplusGrad")
def softplus_grad(op: Context, grad: Sym, x: Sym) -> Sym:
    return grad / (p.exp(-x) + 1)


@rules("Softsign")
def softsign(op: Context, x: Sym) -> Sym:
    return x / (abs(x) + 1)


@rules("SoftsignGrad")
def softsign_grad(op: Context, grad: Sym, x: Sym) -> Sym:
    return grad / ((abs(x) + 1) * (abs(x) + 1))


@rules("Softmax")
def softmax(op: Context, x: Sym) -> Sym:
    return c.softmax(x.widen(), [-1])


@rules("LogSoftmax")
def log_softmax(op: Context, x: Sym) -> Sym:
    return c.log_softmax(x.widen(), [-1])


@rules("BiasAdd", "BiasAddV1")
def bias_add(op: Context, x: Sym, bias: Sym) -> Sym:
    return x + (bias.along(1, x.ndim) if is_channels_first(op) else bias)


@rules("BiasAddGrad")
def bias_add_grad(op: Context, grad: Sym) -> Sym:
    channels = 1 if is_channels_first(op) else grad.ndim - 1
    return c.total(grad, [axis for axis in range(grad.ndim) if axis != channels])
