"""The primitives that are not operators or methods of `Sym`, with their result types."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nanhunt.lowering.body import BodyError, Operand, Scalar, Sym, elementwise, unify
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Shape

# `elementwise` reaches the rarer ones by name.
sign = partial(elementwise, "sign")
floor = partial(elementwise, "floor")
exp = partial(elementwise, "exp")
expm1 = partial(elementwise, "expm1")
log = partial(elementwise, "log")
log1p = partial(elementwise, "log1p")
sqrt = partial(elementwise, "sqrt")
rsqrt = partial(elementwise, "rsqrt")
tanh = partial(elementwise, "tanh")
logistic = partial(elementwise, "logistic")
erf = partial(elementwise, "erf")
is_finite = partial(elementwise, "is_finite")
real = partial(elementwise, "real")
imag = partial(elementwise, "imag")
make_complex = partial(elementwise, "complex")
rem = partial(elementwise, "rem")
power = partial(elementwise, "pow")
maximum = partial(elementwise, "max")
minimum = partial(elementwise, "min")
eq = partial(elementwise, "eq")
ne = partial(elementwise, "ne")


def select(condition: Sym, if_true: Operand, if_false: Operand) -> Sym:
    if condition.dtype is not DType.BOOL:
        raise BodyError(f"the condition of select is {condition}")
    args = [condition, *unify(if_true, if_false)]
    shape = np.broadcast_shapes(*(arg.shape for arg in args))
    return condition.body.node("select", args, args[1].dtype, shape)


def check(condition: Sym, message: str) -> None:
    condition.body.node("check", [condition], DType.BOOL, condition.shape, {"message": message})


def fold(x: Sym, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Sym:
    attributes = {"shape": tuple(shape), "strides": tuple(strides), "offset": offset}
    return x.body.node("fold", [x], x.dtype, shape, attributes)


def bitcast(x: Sym, dtype: DType, shape: Sequence[int]) -> Sym:
    return x.body.node("bitcast", [x], dtype, shape, {"dtype": dtype, "shape": tuple(shape)})


def concat(parts: Sequence[Sym], axis: int) -> Sym:
    first = unify(*parts)[0]
    if len(parts) == 1:
        return first
    axis = first.axis(axis)
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) != 1:
        raise BodyError(f"cannot join {parts} along axis {axis}")
    shape = list(first.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return first.body.node("concat", parts, first.dtype, shape, {"axis": axis})


def pad(x: Sym, value: Operand, low: Sequence[int], high: Sequence[int]) -> Sym:
    """Pads the last `len(low)` axes. A negative amount crops."""
    leading = [0] * (x.ndim - len(low))
    before = leading + [max(amount, 0) for amount in low]
    after = leading + [max(amount, 0) for amount in high]
    if any(before) or any(after):
        shape = [sum(sizes) for sizes in zip(x.shape, before, after, strict=True)]
        x = x.body.node("pad", unify(x, value), x.dtype, shape, {"low": before, "high": after})
    for axis, (first, last) in enumerate(zip(low, high, strict=True), start=len(leading)):
        x = x.slice(axis, max(-first, 0), x.shape[axis] + min(last, 0))
    return x


def _gathered_shape(x: Sym, indexes: Sequence[Sym]) -> Shape:
    if not 0 < len(indexes) <= x.ndim or not all(index.dtype.is_integer for index in indexes):
        raise BodyError(f"cannot index {x} with {indexes}")
    return np.broadcast_shapes(*(index.shape for index in indexes)) + x.shape[len(indexes) :]


def gather(x: Sym, indexes: Sequence[Sym], **policy: Any) -> Sym:
    """`policy` is any of `wrap`, `out_of_range`, `value` and `labels`."""
    return x.body.node("gather", [x, *indexes], x.dtype, _gathered_shape(x, indexes), policy)


def _check_combine(x: Sym, combine: str) -> None:
    if x.dtype.is_complex and combine not in ("set", "sum", "prod"):
        raise BodyError(f"{x} has no order, and so no {combine}")


def scatter(x: Sym, updates: Operand, indexes: Sequence[Sym], combine: str, **policy: Any) -> Sym:
    _check_combine(x, combine)
    args = unify(x, updates)
    shape = _gathered_shape(x, indexes)
    if np.broadcast_shapes(args[1].shape, shape) != shape:
        raise BodyError(f"cannot scatter {updates} into {shape}")
    attributes = {"combine": combine, **policy}
    return x.body.node("scatter", [*args, *indexes], x.dtype, x.shape, attributes)


def nonzero(mask: Sym, size: int) -> Sym:
    return mask.body.node("nonzero", [mask], DType.INT64, [size], {"size": size})


def reduce(x: Sym, combine: str, axes: Sequence[int], **attributes: Scalar) -> Sym:
    """The reduced axes stay, with size 1."""
    _check_combine(x, combine)
    axes = sorted({x.axis(axis) for axis in axes})
    if not axes:
        return x
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return x.body.node(
        "reduce", [x], x.dtype, shape, {"combine": combine, "axes": axes, **attributes}
    )


def arg_reduce(x: Sym, combine: str, axis: int, ignore_nan: bool = False) -> Sym:
    _check_combine(x, combine)
    axis = x.axis(axis)
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    attributes = {"combine": combine, "axis": axis, "ignore_nan": ignore_nan or None}
    return x.body.node("arg_reduce", [x], DType.INT64, shape, attributes)


def scan(x: Sym, combine: str, axis: int) -> Sym:
    _check_combine(x, combine)
    return x.body.node("scan", [x], x.dtype, x.shape, {"combine": combine, "axis": x.axis(axis)})


def argsort(x: Sym, axis: int, descending: bool = False) -> Sym:
    attributes = {"axis": x.axis(axis), "descending": descending}
    return x.body.node("argsort", [x], DType.INT64, x.shape, attributes)


def dot(left: Sym, right: Sym, *, tf32: bool = False) -> Sym:
    fits = left.ndim == right.ndim >= 2 and left.shape[:-2] == right.shape[:-2]
    if not fits or left.shape[-1] != right.shape[-2]:
        raise BodyError(f"cannot multiply {left} by {right}")
    shape = (*left.shape[:-1], right.shape[-1])
    return left.body.node("dot", unify(left, right), left.dtype, shape, {"tf32": tf32 or None})


def allow_tf32(body: dict[str, Any]) -> None:
    """For a finished body whose products are all of float32."""
    for node in body["nodes"]:
        if node["op"] in ("dot", "conv", "conv_input_grad", "conv_weight_grad"):
            node["tf32"] = True


def _conv_shape(
    dtype: DType, x: Sequence[int], weight: Sequence[int], geometry: dict[str, Any]
) -> Shape:
    if not dtype.is_float or x[1] != weight[1] * geometry.get("groups", 1):
        raise BodyError(f"cannot convolve {dtype.value}{list(x)} with {list(weight)}")
    shape = [x[0], weight[0]]
    for axis, (size, width) in enumerate(zip(x[2:], weight[2:], strict=True)):
        padded = size + geometry["low"][axis] + geometry["high"][axis]
        reach = (width - 1) * geometry["dilations"][axis] + 1
        shape.append(max((padded - reach) // geometry["strides"][axis] + 1, 0))
    return tuple(shape)


def _check_conv_gradient(
    grad: Sym, x: Sequence[int], weight: Sequence[int], geometry: dict[str, Any]
) -> None:
    if grad.shape != _conv_shape(grad.dtype, x, weight, geometry):
        raise BodyError(f"{grad} is no gradient of a convolution of {list(x)} with {list(weight)}")


def conv(x: Sym, weight: Sym, **geometry: Any) -> Sym:
    """`geometry` is `strides`, `dilations`, `low`, `high`, `groups` and `tf32`."""
    shape = _conv_shape(x.dtype, x.shape, weight.shape, geometry)
    return x.body.node("conv", unify(x, weight), x.dtype, shape, geometry)


def conv_input_grad(grad: Sym, weight: Sym, shape: Sequence[int], **geometry: Any) -> Sym:
    _check_conv_gradient(grad, shape, weight.shape, geometry)
    attributes = {"shape": tuple(shape), **geometry}
    return grad.body.node("conv_input_grad", unify(grad, weight), grad.dtype, shape, attributes)


def conv_weight_grad(grad: Sym, x: Sym, shape: Sequence[int], **geometry: Any) -> Sym:
    _check_conv_gradient(grad, x.shape, shape, geometry)
    attributes = {"shape": tuple(shape), **geometry}
    return grad.body.node("conv_weight_grad", unify(grad, x), grad.dtype, shape, attributes)
