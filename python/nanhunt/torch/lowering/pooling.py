"""Pooling and upsampling, over one to three axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Operand, Sym
from nanhunt.lowering.indexing import positions, put_along_axis, take, take_along_axis
from nanhunt.lowering.windows import (
    Taps,
    Windows,
    cubic_weight,
    max_pool_with_positions,
    pool,
    sum_pool_gradient,
)
from nanhunt.torch.lowering.rules import Op, Rules, per_axis
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Shape

rules = Rules()

Ints = Sequence[int]
# Takes the op, the type to compute in, the sizes before and after, and the requested scale.
MakeTaps = Callable[[Op, DType, int, int, float | None], Taps]


def _windows(counts: Shape, size: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Windows:
    fields = (size, stride or size, dilation, padding)
    sizes, strides, dilations, low = (per_axis(field, len(counts)) for field in fields)
    return Windows(sizes, strides, dilations, low, counts)


def _merge_last(x: Sym, rank: int) -> Sym:
    return x.reshape((*x.shape[:-rank], math.prod(x.shape[-rank:])))


def _max_pool(
    rank: int,
    op: Op,
    x: Sym,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> tuple[Sym, Sym]:
    windows = _windows(op.result.shape[-rank:], size, stride, padding, dilation)
    return max_pool_with_positions(x, windows)


def _max_pool_backward(rank: int, op: Op, grad: Sym, x: Sym, *others: Any) -> Sym:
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
    op: Op,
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
    op: Op,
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


def _adaptive_taps(op: Op, dtype: DType, before: int, after: int, scale: float | None) -> Taps:
    cell = op.body.iota(after).unsqueeze(1)
    start, end = cell * before / after, ((cell + 1) * before + (after - 1)) / after
    widest = max(-(-(i + 1) * before // after) - i * before // after for i in range(after))
    index = start + op.body.iota(widest)
    return Taps(p.minimum(index, before - 1), 1 / (end - start).to(dtype), index < end)


def _adaptive_max_pool(rank: int, op: Op, x: Sym, size: Ints) -> tuple[Sym, Sym]:
    # `winners` holds the row-major position of each cell's maximum so far.
    values = x
    winners = op.body.iota(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:]).broadcast(x.shape)
    for axis in reversed(range(x.ndim - rank, x.ndim)):
        taps = _adaptive_taps(op, x.dtype, x.shape[axis], op.result.shape[axis], None)
        assert taps.valid is not None
        last = p.reduce(p.select(taps.valid, taps.index, 0), "max", [1])
        index = p.minimum(taps.index, last)
        cells, places = take(values, axis, index), take(winners, axis, index)
        # The first maximum wins, but the last NaN.
        last_nan = p.reduce(
            p.select(c.is_nan(cells), positions(cells, axis + 1), 0), "max", [axis + 1]
        )
        best = p.maximum(p.arg_reduce(cells, "max", axis + 1), last_nan)
        values = p.reduce(cells, "max", [axis + 1]).squeeze(axis + 1)
        winners = take_along_axis(places, axis + 1, best).squeeze(axis + 1)
    return values, winners


def _step(before: int, after: int, scale: float | None) -> float:
    """The distance in the input between neighbouring outputs."""
    return 1 / scale if scale else before / after


def _nearest_taps(
    centre: float, op: Op, dtype: DType, before: int, after: int, scale: float | None
) -> Taps:
    if not centre and after in (before, 2 * before):
        scale = None
    place = (op.body.iota(after, DType.FLOAT32) + centre) * _step(before, after, scale)
    return Taps(p.minimum(place.to(DType.INT64), before - 1).unsqueeze(1))


def _source_places(
    op: Op, dtype: DType, before: int, after: int, scale: float | None, align_corners: bool
) -> Sym:
    cell = op.body.iota(after, dtype).unsqueeze(1)
    if align_corners:
        return cell * ((before - 1) / max(after - 1, 1) if after > 1 else 0)
    return (cell + 0.5) * _step(before, after, scale) - 0.5


def _linear_taps(
    align_corners: bool, op: Op, dtype: DType, before: int, after: int, scale: float | None
) -> Taps:
    if before == after:
        return Taps(op.body.iota(after).unsqueeze(1))
    place = p.maximum(_source_places(op, dtype, before, after, scale, align_corners), 0)
    left = p.minimum(p.floor(place), before - 1)
    fraction = p.minimum(place - left, 1)
    index = p.minimum(left.to(DType.INT64) + op.body.iota(2), before - 1)
    return Taps(index, p.concat([1 - fraction, fraction], 1))


def _cubic_taps(
    align_corners: bool, op: Op, dtype: DType, before: int, after: int, scale: float | None
) -> Taps:
    place = _source_places(op, dtype, before, after, scale, align_corners)
    neighbours = p.floor(place) + (op.body.iota(4, dtype) - 1)
    index = c.clamp(neighbours.to(DType.INT64), 0, before - 1)
    return Taps(index, cubic_weight(place - neighbours))


def _resample(rank: int, taps: MakeTaps, op: Op, x: Sym, scales: Sequence[float | None]) -> Sym:
    x = x.widen()
    scales = [*scales, *[None] * rank][:rank]
    for axis, scale in reversed(list(enumerate(scales, start=x.ndim - rank))):
        x = taps(op, x.dtype, x.shape[axis], op.result.shape[axis], scale).apply(x, axis)
    return x


def _resample_backward(
    rank: int, taps: MakeTaps, op: Op, grad: Sym, scales: Sequence[float | None]
) -> Sym:
    grad = grad.widen()
    scales = [*scales, *[None] * rank][:rank]
    for axis, scale in enumerate(scales, start=grad.ndim - rank):
        before = op.result.shape[axis]
        grad = taps(op, grad.dtype, before, grad.shape[axis], scale).gradient(grad, axis, before)
    return grad


def _add_nearest(name: str, rank: int, centre: float) -> None:
    taps = partial(_nearest_taps, centre)

    @rules(name)
    def forward(op: Op, x: Sym, size: Ints, *scales: float | None) -> Sym:
        return _resample(rank, taps, op, x, scales)

    @rules(f"{name}_backward")
    def backward(op: Op, grad: Sym, size: Ints, input_size: Ints, *scales: float | None) -> Sym:
        return _resample_backward(rank, taps, op, grad, scales)


def _add_interpolation(name: str, rank: int, taps: Callable[..., Taps]) -> None:
    @rules(name)
    def forward(op: Op, x: Sym, size: Ints, align_corners: bool, *scales: float | None) -> Sym:
        return _resample(rank, partial(taps, align_corners), op, x, scales)

    @rules(f"{name}_backward")
    def backward(
        op: Op, grad: Sym, size: Ints, input_size: Ints, align_corners: bool, *scales: float | None
    ) -> Sym:
        return _resample_backward(rank, partial(taps, align_corners), op, grad, scales)


def _adaptive_avg_pool(rank: int, op: Op, x: Sym, size: Ints) -> Sym:
    """The sums come first, and may overflow."""
    sums, scale = x.widen(), x.widen().full(1)
    for axis in reversed(range(x.ndim - rank, x.ndim)):
        taps = _adaptive_taps(op, sums.dtype, x.shape[axis], op.result.shape[axis], None)
        assert taps.weight is not None
        sums = Taps(taps.index, None, taps.valid).apply(sums, axis)
        scale = scale * taps.weight.along(axis, x.ndim)
    return sums * scale


def _adaptive_avg_pool_backward(rank: int, op: Op, grad: Sym, x: Sym) -> Sym:
    return _resample_backward(rank, _adaptive_taps, op, grad, ())


for _rank in (2, 3):
    rules[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    rules[f"max_pool{_rank}d_with_indices_backward"] = partial(_max_pool_backward, _rank)
    rules[f"adaptive_max_pool{_rank}d"] = partial(_adaptive_max_pool, _rank)
    rules[f"adaptive_max_pool{_rank}d_backward"] = partial(_max_pool_backward, _rank)
    rules[f"avg_pool{_rank}d"] = partial(_avg_pool, _rank)
    rules[f"avg_pool{_rank}d_backward"] = partial(_avg_pool_backward, _rank)
    rules[f"_adaptive_avg_pool{_rank}d"] = partial(_adaptive_avg_pool, _rank)
    rules[f"_adaptive_avg_pool{_rank}d_backward"] = partial(_adaptive_avg_pool_backward, _rank)
for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    _add_nearest(f"upsample_nearest{_rank}d", _rank, centre=0)
    _add_nearest(f"_upsample_nearest_exact{_rank}d", _rank, centre=0.5)
    _add_interpolation(f"upsample_{_linear}{_rank}d", _rank, _linear_taps)
_add_interpolation("upsample_bicubic2d", 2, _cubic_taps)
