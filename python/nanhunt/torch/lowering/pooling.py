"""Pooling over two or three axes, and its gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Operand, Sym
from nanhunt.lowering.indexing import positions, put_along_axis, take, take_along_axis
from nanhunt.lowering.rules import Rules
from nanhunt.lowering.windows import (
    Taps,
    Windows,
    max_pool_with_positions,
    pool,
    sum_pool_gradient,
)
from nanhunt.torch.lowering.context import Context, per_axis
from nanhunt.torch.lowering.images import resample_backward
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Shape

rules = Rules()

Ints = Sequence[int]


def _windows(counts: Shape, size: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Windows:
    fields = (size, stride or size, dilation, padding)
    sizes, strides, dilations, low = (per_axis(field, len(counts)) for field in fields)
    return Windows(sizes, strides, dilations, low, counts)


def _merge_last(x: Sym, rank: int) -> Sym:
    return x.reshape((*x.shape[:-rank], math.prod(x.shape[-rank:])))


def _max_pool(
    rank: int,
    op: Context,
    x: Sym,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> tuple[Sym, Sym]:
    windows = _windows(op.result.shape[-rank:], size, stride, padding, dilation)
    return max_pool_with_positions(x, windows)


def _max_pool_backward(rank: int, op: Context, grad: Sym, x: Sym, *others: Any) -> Sym:
    grad, winners = _merge_last(grad, rank), _merge_last(others[-1], rank)
    zeros = grad.full(0, _merge_last(x, rank).shape)
    return put_along_axis(zeros, -1, winners, grad, "sum").reshape(x.shape)


def _divisor(x: Sym, windows: Windows, counts_padding: bool, override: int | None) -> Operand:
    """How many elements each window averages."""
    if override:
        return override
    divisor: Operand = 1
    for axis, size in enumerate(x.shape[-windows.rank :]):
        width, stride, low = windows.sizes[axis], windows.strides[axis], windows.low[axis]
        first, end = (-low, size + low) if counts_padding else (0, size)
        if first == -low and (windows.counts[axis] - 1) * stride - low + width <= end:
            divisor = divisor * width
            continue
        starts = x.body.iota(windows.counts[axis], x.dtype.compute_type) * stride - low
        covered = p.minimum(starts + width, end) - p.maximum(starts, first)
        divisor = covered.along(axis, windows.rank) * divisor
    return divisor


def _avg_pool(
    rank: int,
    op: Context,
    x: Sym,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    override: int | None = None,
) -> Sym:
    windows = _windows(op.result.shape[-rank:], size, stride, padding, [1])
    return pool(x.widen(), windows, "sum") / _divisor(x, windows, counts_padding, override)


def _avg_pool_backward(
    rank: int,
    op: Context,
    grad: Sym,
    x: Sym,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    counts_padding: bool,
    override: int | None,
) -> Sym:
    windows = _windows(grad.shape[-rank:], size, stride, padding, [1])
    shares = grad.widen() / _divisor(x, windows, counts_padding, override)
    return sum_pool_gradient(shares, windows, x.shape)


def _adaptive_taps(op: Context, dtype: DType, before: int, after: int, scale: float | None) -> Taps:
    cell = op.body.iota(after).unsqueeze(1)
    start, end = cell * before / after, ((cell + 1) * before + (after - 1)) / after
    widest = max(-(-(i + 1) * before // after) - i * before // after for i in range(after))
    index = start + op.body.iota(widest)
    return Taps(p.minimum(index, before - 1), 1 / (end - start).to(dtype), index < end)


def _adaptive_max_pool(rank: int, op: Context, x: Sym, size: Ints) -> tuple[Sym, Sym]:
    # `winners` holds the row-major position of each cell's maximum so far.
    values = x
    winners = op.body.iota(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:]).broadcast(x.shape)
    for axis in reversed(range(x.ndim - rank, x.ndim)):
        taps = _adaptive_taps(op, x.dtype, x.shape[axis], op.result.shape[axis], None)
        assert taps.valid is not None
        last = p.reduce(p.select(taps.valid, taps.index, 0), "max", [1])
        index = p.minimum(taps.index, last)
        cells, places = take(values, axis, index), take(winners, axis, index)
        # The first maximum wins, or the last NaN if there is one.
        last_nan = p.reduce(
            p.select(c.is_nan(cells), positions(cells, axis + 1), 0), "max", [axis + 1]
        )
        best = p.maximum(p.arg_reduce(cells, "max", axis + 1), last_nan)
        values = p.reduce(cells, "max", [axis + 1]).squeeze(axis + 1)
        winners = take_along_axis(places, axis + 1, best).squeeze(axis + 1)
    return values, winners


def _adaptive_avg_pool(rank: int, op: Context, x: Sym, size: Ints) -> Sym:
    """As in the kernel, the sums are taken before the division, and may overflow."""
    sums, scale = x.widen(), x.widen().full(1)
    for axis in reversed(range(x.ndim - rank, x.ndim)):
        taps = _adaptive_taps(op, sums.dtype, x.shape[axis], op.result.shape[axis], None)
        assert taps.weight is not None
        sums = Taps(taps.index, None, taps.valid).apply(sums, axis)
        scale = scale * taps.weight.along(axis, x.ndim)
    return sums * scale


def _adaptive_avg_pool_backward(rank: int, op: Context, grad: Sym, x: Sym) -> Sym:
    return resample_backward(rank, _adaptive_taps, op, grad, ())


for _rank in (2, 3):
    rules[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    rules[f"max_pool{_rank}d_with_indices_backward"] = partial(_max_pool_backward, _rank)
    rules[f"adaptive_max_pool{_rank}d"] = partial(_adaptive_max_pool, _rank)
    rules[f"adaptive_max_pool{_rank}d_backward"] = partial(_max_pool_backward, _rank)
    rules[f"avg_pool{_rank}d"] = partial(_avg_pool, _rank)
    rules[f"avg_pool{_rank}d_backward"] = partial(_avg_pool_backward, _rank)
    rules[f"_adaptive_avg_pool{_rank}d"] = partial(_adaptive_avg_pool, _rank)
    rules[f"_adaptive_avg_pool{_rank}d_backward"] = partial(_adaptive_avg_pool_backward, _rank)
