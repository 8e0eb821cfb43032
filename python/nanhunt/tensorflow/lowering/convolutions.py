"""Convolutions and their gradients."""

import functools
from collections.abc import Sequence
from typing import Any

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.tensorflow.lowering.rules import (
    Op,
    Rules,
    channels_back,
    channels_first,
    is_channels_first,
    padding_of,
    spatial,
)
from nanhunt.trace.layout import Shape

rules = Rules()


def _channels(op: Op, shape: Sequence[int]) -> int:
    return shape[1 if is_channels_first(op) else -1]


def _weight_shape(is_depthwise: bool, shape: Shape) -> Shape:
    """TensorFlow's are `[..., in, out]`, or `[..., in, multiplier]` with a group for each input."""
    return (*shape[:-2], 1, shape[-2] * shape[-1]) if is_depthwise else shape


def _outputs_first(is_depthwise: bool, weight: Sym) -> Sym:
    weight = weight.reshape(_weight_shape(is_depthwise, weight.shape))
    return weight.move_axis(-2, 0).move_axis(-1, 0)


def _geometry(op: Op, input_shape: Shape, weight_shape: Shape) -> dict[str, Any]:
    """`weight_shape` has the outputs first."""
    strides = spatial(op, op.attrs["strides"])
    dilations = spatial(op, op.attrs.get("dilations") or [1] * len(input_shape))
    low, high = padding_of(op, spatial(op, input_shape), weight_shape[2:], strides, dilations)
    groups = _channels(op, input_shape) // weight_shape[1]
    return {"strides": strides, "dilations": dilations, "low": low, "high": high, "groups": groups}


def _convolve(is_depthwise: bool, op: Op, x: Sym, weight: Sym) -> Sym:
    weight = _outputs_first(is_depthwise, weight)
    geometry = _geometry(op, x.shape, weight.shape)
    return channels_back(op, p.conv(channels_first(op, x), weight, **geometry))


def _input_grad(is_depthwise: bool, op: Op, _shape: Sym, weight: Sym, grad: Sym) -> Sym:
    weight = _outputs_first(is_depthwise, weight)
    shape = (op.shape[0], _channels(op, op.shape), *spatial(op, op.shape))
    geometry = _geometry(op, op.shape, weight.shape)
    return channels_back(op, p.conv_input_grad(channels_first(op, grad), weight, shape, **geometry))


def _weight_grad(is_depthwise: bool, op: Op, x: Sym, _shape: Sym, grad: Sym) -> Sym:
    *sizes, inputs, outputs = _weight_shape(is_depthwise, op.shape)
    shape = (outputs, inputs, *sizes)
    geometry = _geometry(op, x.shape, shape)
    result = p.conv_weight_grad(channels_first(op, grad), channels_first(op, x), shape, **geometry)
    return result.move_axis(1, -1).move_axis(0, -1)


for _kind, _version in (("Conv2D", ""), ("Conv3D", "V2"), ("DepthwiseConv2dNative", "")):
    _is_depthwise = _kind.startswith("Depthwise")
    rules[_kind] = functools.partial(_convolve, _is_depthwise)
    rules[f"{_kind}BackpropInput{_version}"] = functools.partial(_input_grad, _is_depthwise)
    rules[f"{_kind}BackpropFilter{_version}"] = functools.partial(_weight_grad, _is_depthwise)
