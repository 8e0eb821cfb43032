"""Ops that create, copy or rearrange tensors. The real result gives their dtype and shape."""

import math
from collections.abc import Sequence
from typing import Any

from nanhunt.lowering import composites as c
from nanhunt.lowering import indexing
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Operand, Scalar, Sym, elementwise
from nanhunt.lowering.indexing import positions, put, take
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context, as_type, promoted_type
from nanhunt.trace.dtypes import DType

rules = Rules()

_SATURATED = {DType.INT32: 32, DType.INT64: 64}


def _filled(op: Context, value: Operand) -> Sym:
    dtype, shape = op.result
    if isinstance(value, Sym):
        is_saturated = not op.on_cpu and value.dtype.is_float and dtype in _SATURATED
        return (_saturated if is_saturated else _cast)(value, dtype).broadcast(shape)
    return op.body.constant(value, dtype, shape)


def _cast(x: Sym, dtype: DType) -> Sym:
    return c.truth(x) if dtype is DType.BOOL else x.to(dtype)


def _saturated(x: Sym, dtype: DType) -> Sym:
    """CUDA's cast to an integer. NaN gives 0, or the lowest integer if either type has 64 bits."""
    y = x.to(dtype, saturate=True)
    if dtype is DType.INT32 and x.dtype is not DType.FLOAT64:
        return y
    return p.select(p.ne(x, x), -(2 ** (_SATURATED[dtype] - 1)), y)


@rules("zeros", "zeros_like", "new_zeros", "zero")
def zeros(op: Context, *args: Any, **options: Any) -> Sym:
    return _filled(op, 0)


@rules("ones", "ones_like", "new_ones")
def ones(op: Context, *args: Any, **options: Any) -> Sym:
    return _filled(op, 1)


@rules("full", "full_like", "new_full", "fill", "scalar_tensor")
def full(op: Context, *args: Any, **options: Any) -> Sym:
    return _filled(op, args[-1])


@rules("clone", "_to_copy", "lift_fresh_copy", "_pin_memory")
def clone(op: Context, x: Sym, *args: Any, **options: Any) -> Sym:
    return _filled(op, x)


@rules("copy")
def copy(op: Context, destination: Sym, source: Operand, non_blocking: bool = False) -> Sym:
    return _filled(op, source)


@rules("arange")
def arange(op: Context, *bounds: Scalar, **options: Any) -> Sym:
    dtype, (size,) = op.result
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    if start == 0 and step == 1:
        return op.body.iota(size).to(dtype)
    exact = DType.FLOAT64 if dtype.is_float else DType.INT64
    return (op.body.iota(size, exact) * step + start).to(dtype)


@rules("hann_window")
def hann_window(op: Context, size: int, periodic: bool = True, **options: Any) -> Sym:
    if size <= 1:
        return _filled(op, 1)
    turn = 2 * math.pi / (size if periodic else size - 1)
    return 0.5 - 0.5 * elementwise("cos", op.body.iota(size, op.result.dtype.compute_type) * turn)


@rules("eye")
def eye(op: Context, *sizes: int, **options: Any) -> Sym:
    dtype, (rows, columns) = op.result
    return p.eq(op.body.iota(rows).unsqueeze(1), op.body.iota(columns)).to(dtype)


@rules("tril")
def tril(op: Context, x: Sym, diagonal: int = 0) -> Sym:
    return p.select(positions(x, -1) - positions(x, -2) <= diagonal, x, 0)


@rules("triu")
def triu(op: Context, x: Sym, diagonal: int = 0) -> Sym:
    return p.select(positions(x, -1) - positions(x, -2) >= diagonal, x, 0)


@rules("cat")
def cat(op: Context, parts: list[Sym], dim: int = 0) -> Sym:
    # An empty vector may be joined to a tensor of any shape.
    kept = [part for part in parts if part.shape != (0,)] or parts
    dtype = promoted_type(*parts)
    return p.concat([part.to(dtype) for part in kept], dim)


@rules("stack")
def stack(op: Context, parts: list[Sym], dim: int = 0) -> Sym:
    return cat(op, [part.unsqueeze(dim) for part in parts], dim)


@rules("flip")
def flip(op: Context, x: Sym, dims: Sequence[int]) -> Sym:
    return x.reverse(*dims) if x.ndim else x


@rules("roll")
def roll(op: Context, x: Sym, shifts: Sequence[int], dims: Sequence[int] = ()) -> Sym:
    if not dims:
        return roll(op, x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = indexing.roll(x, shift, dim)
    return x


@rules("repeat")
def repeat(op: Context, x: Sym, repeats: Sequence[int]) -> Sym:
    return indexing.tile(x.reshape((1,) * (len(repeats) - x.ndim) + x.shape), repeats)


@rules("constant_pad_nd")
def constant_pad(op: Context, x: Sym, padding: Sequence[int], value: Scalar = 0) -> Sym:
    return p.pad(x, as_type(op, value, x.dtype), padding[-2::-2], padding[::-2])


def _mirrored(op: Context, size: int, low: int, high: int) -> Sym:
    return (size - 1) - abs((size - 1) - abs(op.body.iota(size + low + high) - low))


def _replicated(op: Context, size: int, low: int, high: int) -> Sym:
    return p.minimum(p.maximum(op.body.iota(size + low + high) - low, 0), size - 1)


def _add_edge_padding(name: str, sources: Any) -> None:
    def forward(op: Context, x: Sym, padding: Sequence[int]) -> Sym:
        for axis in range(-1, -len(padding) // 2 - 1, -1):
            low, high = padding[-2 * axis - 2 : -2 * axis]
            x = take(x, axis, sources(op, x.shape[axis], low, high))
        return x

    def backward(op: Context, grad: Sym, x: Sym, padding: Sequence[int]) -> Sym:
        grad = grad.widen()
        for axis in range(-1, -len(padding) // 2 - 1, -1):
            low, high = padding[-2 * axis - 2 : -2 * axis]
            shape = list(grad.shape)
            shape[axis] = x.shape[axis]
            grad = put(grad.full(0, shape), axis, sources(op, shape[axis], low, high), grad, "sum")
        return grad

    for rank in (1, 2, 3):
        rules[f"{name}_pad{rank}d"] = forward
        rules[f"{name}_pad{rank}d_backward"] = backward


_add_edge_padding("reflection", _mirrored)
_add_edge_padding("replication", _replicated)


def _place(grad: Sym, sizes: Sequence[int], dim: int, start: int, step: int) -> Sym:
    """Zeros of `sizes`, with `grad` at every `step`th position along `dim`."""
    if step == 1:
        low, high = [0] * len(sizes), [0] * len(sizes)
        low[dim], high[dim] = start, sizes[dim] - start - grad.shape[dim]
        return p.pad(grad, 0, low, high)
    places = grad.full(0, sizes).slice(dim, start, None, step)
    return p.fold(grad, sizes, places.strides, places.offset)


@rules("slice_backward")
def slice_backward(
    op: Context, grad: Sym, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Sym:
    return _place(grad, sizes, dim, range(sizes[dim])[start:].start, step)


@rules("select_backward")
def select_backward(op: Context, grad: Sym, sizes: Sequence[int], dim: int, index: int) -> Sym:
    return _place(grad.unsqueeze(dim % len(sizes)), sizes, dim, index % sizes[dim], 1)


@rules("diagonal_backward")
def diagonal_backward(
    op: Context, grad: Sym, sizes: Sequence[int], offset: int, first: int, second: int
) -> Sym:
    strides = grad.full(0, sizes).strides
    pair = (first % len(sizes), second % len(sizes))
    others = [stride for axis, stride in enumerate(strides) if axis not in pair]
    start = offset * strides[second] if offset >= 0 else -offset * strides[first]
    return p.fold(grad, sizes, [*others, strides[first] + strides[second]], start)


@rules("unfold_backward")
def unfold_backward(
    op: Context, grad: Sym, sizes: Sequence[int], dim: int, size: int, step: int
) -> Sym:
    if not sizes:
        return grad.reshape([])
    strides = list(grad.full(0, sizes).strides)
    within = strides[dim]
    strides[dim] *= step
    return p.fold(grad, sizes, [*strides, within])
