"""Upsampling over one to three axes, and its gradients."""

from collections.abc import Callable, Sequence
from functools import partial

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.lowering.windows import (
    Taps,
    cubic_weight,
)
from nanhunt.torch.lowering.context import Context
from nanhunt.trace.dtypes import DType

rules = Rules()

Ints = Sequence[int]
# Takes the op, the type to compute in, the sizes before and after, and the requested scale.
MakeTaps = Callable[[Context, DType, int, int, float | None], Taps]


def _step(before: int, after: int, scale: float | None) -> float:
    """The distance in the input between neighbouring outputs."""
    return 1 / scale if scale else before / after


def _nearest_taps(
    centre: float, op: Context, dtype: DType, before: int, after: int, scale: float | None
) -> Taps:
    if not centre and after in (before, 2 * before):
        scale = None
    place = (op.body.iota(after, DType.FLOAT32) + centre) * _step(before, after, scale)
    return Taps(p.minimum(place.to(DType.INT64), before - 1).unsqueeze(1))


def _source_places(
    op: Context, dtype: DType, before: int, after: int, scale: float | None, align_corners: bool
) -> Sym:
    cell = op.body.iota(after, dtype).unsqueeze(1)
    if align_corners:
        return cell * ((before - 1) / max(after - 1, 1) if after > 1 else 0)
    return (cell + 0.5) * _step(before, after, scale) - 0.5


def _linear_taps(
    align_corners: bool, op: Context, dtype: DType, before: int, after: int, scale: float | None
) -> Taps:
    if before == after:
        return Taps(op.body.iota(after).unsqueeze(1))
    place = p.maximum(_source_places(op, dtype, before, after, scale, align_corners), 0)
    left = p.minimum(p.floor(place), before - 1)
    fraction = p.minimum(place - left, 1)
    index = p.minimum(left.to(DType.INT64) + op.body.iota(2), before - 1)
    return Taps(index, p.concat([1 - fraction, fraction], 1))


def _cubic_taps(
    align_corners: bool, op: Context, dtype: DType, before: int, after: int, scale: float | None
) -> Taps:
    place = _source_places(op, dtype, before, after, scale, align_corners)
    neighbours = p.floor(place) + (op.body.iota(4, dtype) - 1)
    index = c.clamp(neighbours.to(DType.INT64), 0, before - 1)
    return Taps(index, cubic_weight(place - neighbours))


def _resample(
    rank: int, taps: MakeTaps, op: Context, x: Sym, scales: Sequence[float | None]
) -> Sym:
    x = x.widen()
    scales = [*scales, *[None] * rank][:rank]
    for axis, scale in reversed(list(enumerate(scales, start=x.ndim - rank))):
        x = taps(op, x.dtype, x.shape[axis], op.result.shape[axis], scale).apply(x, axis)
    return x


def resample_backward(
    rank: int, taps: MakeTaps, op: Context, grad: Sym, scales: Sequence[float | None]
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
    def forward(op: Context, x: Sym, size: Ints, *scales: float | None) -> Sym:
        return _resample(rank, taps, op, x, scales)

    @rules(f"{name}_backward")
    def backward(
        op: Context, grad: Sym, size: Ints, input_size: Ints, *scales: float | None
    ) -> Sym:
        return resample_backward(rank, taps, op, grad, scales)


def _add_interpolation(name: str, rank: int, taps: Callable[..., Taps]) -> None:
    @rules(name)
    def forward(op: Context, x: Sym, size: Ints, align_corners: bool, *scales: float | None) -> Sym:
        return _resample(rank, partial(taps, align_corners), op, x, scales)

    @rules(f"{name}_backward")
    def backward(
        op: Context,
        grad: Sym,
        size: Ints,
        input_size: Ints,
        align_corners: bool,
        *scales: float | None,
    ) -> Sym:
        return resample_backward(rank, partial(taps, align_corners), op, grad, scales)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    _add_nearest(f"upsample_nearest{_rank}d", _rank, centre=0)
    _add_nearest(f"_upsample_nearest_exact{_rank}d", _rank, centre=0.5)
    _add_interpolation(f"upsample_{_linear}{_rank}d", _rank, _linear_taps)
_add_interpolation("upsample_bicubic2d", 2, _cubic_taps)
