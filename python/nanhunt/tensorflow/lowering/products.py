"""Matrix products, convolutions and their gradients."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

from nanhunt.lowering import composites as c
from nanhunt.lowering import matrices as m
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow.lowering.context import (
    Context,
    channels_back,
    channels_first,
    is_channels_first,
    padding_of,
    spatial,
)
from nanhunt.trace.layout import Shape

rules = Rules()


def adjoint_if(op: Context, flag: str, a: Sym) -> Sym:
    return m.adjoint(a) if op.flag(flag) else a


@rules("MatMul", "SparseMatMul")
def matmul(op: Context, a: Sym, b: Sym) -> Sym:
    a = a.transposed() if op.flag("transpose_a") else a
    b = b.transposed() if op.flag("transpose_b") else b
    return p.dot(a.to(op.result.dtype), b.to(op.result.dtype))


@rules("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(op: Context, a: Sym, b: Sym) -> Sym:
    a, b = (x.to(op.result.dtype) for x in (adjoint_if(op, "adj_x", a), adjoint_if(op, "adj_y", b)))
    if b.ndim == 2:
        # A dense layer on sequences is one product.
        a = a.reshape([math.prod(a.shape[:-1]), a.shape[-1]])
    return p.dot(*m.same_batch(a, b))


@rules("SparseTensorDenseMatMul")
def sparse_dense_matmul(op: Context, index: Sym, values: Sym, _shape: Sym, b: Sym) -> Sym:
    rows, columns = index.at(1, 0), index.at(1, 1)
    if op.flag("adjoint_a"):
        rows, columns, values = columns, rows, c.conjugate(values)
    terms = values.unsqueeze(1) * p.gather(adjoint_if(op, "adjoint_b", b), [columns])
    return p.scatter(b.full(0, op.shape), terms, [rows], "sum") if op.results else terms


def _expand_ellipses(equation: str, operands: tuple[Sym, ...]) -> tuple[list[str], str]:
    """The labels of the operands and of the result, with letters in place of each ellipsis."""
    left, result = equation.split("->")
    labels = left.split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [
        x.ndim - len(text.replace("...", "")) for text, x in zip(labels, operands, strict=True)
    ]
    most = max(hidden)
    spelled = [
        text.replace("...", spare[most - count : most])
        for text, count in zip(labels, hidden, strict=True)
    ]
    return spelled, result.replace("...", spare[:most])


def _by_label(x: Sym, labels: str, order: list[str], sizes: dict[str, int]) -> Sym:
    """Gives `x` one axis for each label in `order`.

    A repeated label takes a diagonal, and a label that `order` lacks is summed over. So "iij" with
    the order ["i"] gives `sum_j x[i, i, j]`.
    """
    steps = dict.fromkeys(labels, 0)
    for label, size, stride in zip(labels, x.shape, x.strides, strict=True):
        steps[label] += stride if size > 1 else 0
    axes = order + [label for label in steps if label not in order]
    x = x.restride([sizes[label] for label in axes], [steps[label] for label in axes])
    return c.total(x, range(len(order), len(axes))).reshape(x.shape[: len(order)])


@rules("Einsum")
def einsum(op: Context, *operands: Sym) -> Sym:
    labels, result = _expand_ellipses(op.text("equation"), operands)
    sizes: dict[str, int] = {}
    for text, x in zip(labels, operands, strict=True):
        sizes.update(pair for pair in zip(text, x.shape, strict=True) if sizes.get(pair[0], 1) == 1)
    kept = list(dict.fromkeys(result))
    if len(operands) == 1:
        x, order = _by_label(operands[0], labels[0], kept, sizes), kept
    else:
        first, second = labels
        batch = [label for label in kept if label in first and label in second]
        rows = [label for label in kept if label not in second]
        columns = [label for label in kept if label not in first]
        inner = [label for label in dict.fromkeys(first) if label in second and label not in kept]

        def matrices(x: Sym, text: str, *groups: list[str]) -> Sym:
            x = _by_label(x, text, [label for group in groups for label in group], sizes)
            return x.reshape([math.prod(sizes[label] for label in group) for group in groups])

        order = batch + rows + columns
        x = p.dot(
            matrices(operands[0], first, batch, rows, inner),
            matrices(operands[1], second, batch, inner, columns),
        )
        x = x.reshape([sizes[label] for label in order])
    if len(kept) == len(result):
        return x.permute([order.index(label) for label in result])
    # A repeated label in the result puts the values on a diagonal.
    whole = x.full(0, op.shape)
    return p.fold(x, op.shape, _by_label(whole, result, order, sizes).strides)


def _channels(op: Context, shape: Sequence[int]) -> int:
    return shape[1 if is_channels_first(op) else -1]


def _weight_shape(is_depthwise: bool, shape: Shape) -> Shape:
    """As `[..., in, out]`. A depthwise filter is `[..., in, multiplier]`, one group per input."""
    return (*shape[:-2], 1, shape[-2] * shape[-1]) if is_depthwise else shape


def _outputs_first(is_depthwise: bool, weight: Sym) -> Sym:
    weight = weight.reshape(_weight_shape(is_depthwise, weight.shape))
    return weight.move_axis(-2, 0).move_axis(-1, 0)


def _geometry(op: Context, input_shape: Shape, weight_shape: Shape) -> dict[str, Any]:
    """`weight_shape` has the outputs first."""
    strides = spatial(op, op.attrs["strides"])
    dilations = spatial(op, op.attrs.get("dilations") or [1] * len(input_shape))
    low, high = padding_of(op, spatial(op, input_shape), weight_shape[2:], strides, dilations)
    groups = _channels(op, input_shape) // weight_shape[1]
    return {"strides": strides, "dilations": dilations, "low": low, "high": high, "groups": groups}


def _convolve(is_depthwise: bool, op: Context, x: Sym, weight: Sym) -> Sym:
    weight = _outputs_first(is_depthwise, weight)
    geometry = _geometry(op, x.shape, weight.shape)
    return channels_back(op, p.conv(channels_first(op, x), weight, **geometry))


def _input_grad(is_depthwise: bool, op: Context, _shape: Sym, weight: Sym, grad: Sym) -> Sym:
    weight = _outputs_first(is_depthwise, weight)
    shape = (op.shape[0], _channels(op, op.shape), *spatial(op, op.shape))
    geometry = _geometry(op, op.shape, weight.shape)
    return channels_back(op, p.conv_input_grad(channels_first(op, grad), weight, shape, **geometry))


def _weight_grad(is_depthwise: bool, op: Context, x: Sym, _shape: Sym, grad: Sym) -> Sym:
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
