"""`grid_sample` and its gradient, over two or three axes."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym, elementwise
from nanhunt.lowering.indexing import positions
from nanhunt.lowering.rules import Rules
from nanhunt.lowering.windows import cubic_slope, cubic_weight
from nanhunt.torch.lowering.context import Context
from nanhunt.trace.dtypes import DType

rules = Rules()

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _GridTaps(NamedTuple):
    """The pixels that each point reads along one axis."""

    place: Sym
    weight: Sym
    # The derivative of the weight with respect to the grid's coordinate.
    slope: Sym


def _apply_padding(place: Sym, size: int, padding: int, align_corners: bool) -> tuple[Sym, Sym]:
    """The coordinate after the padding mode has clamped or reflected it, and its derivative."""
    slope = place.full(1)
    if padding == _ZEROS:
        return place, slope
    start, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding == _REFLECTION and span > 0:
        within = p.rem(abs(place - start), 2 * span)
        is_mirrored = within > span
        slope = p.select(p.ne(is_mirrored, place < start), -slope, slope)
        place = p.select(is_mirrored, 2 * span - within, within) + start
    is_inside = (place > 0) & (place < size - 1)
    return c.clamp(place, 0, size - 1), p.select(is_inside, slope, 0)


def _grid_taps(
    coordinate: Sym, size: int, mode: int, padding: int, align_corners: bool
) -> _GridTaps:
    """`coordinate` ends in an axis of size 1, along which the taps lie."""
    scale = (size - 1) / 2 if align_corners else size / 2
    place = (coordinate + 1) * scale - (0 if align_corners else 0.5)
    if mode == _CUBIC:
        neighbours = p.floor(place) + (place.body.iota(4, place.dtype) - 1)
        offsets = place - neighbours
        inside, _ = _apply_padding(neighbours, size, padding, align_corners)
        return _GridTaps(inside, cubic_weight(offsets), cubic_slope(offsets) * scale)
    place, slope = _apply_padding(place, size, padding, align_corners)
    if mode == _NEAREST:
        return _GridTaps(elementwise("round", place), place.full(1), place.full(0))
    sides, fraction = place.body.iota(2, place.dtype), place - p.floor(place)
    weights = p.concat([1 - fraction, fraction], -1)
    return _GridTaps(p.floor(place) + sides, weights, (2 * sides - 1) * (slope * scale))


def _product(factors: Sequence[Sym]) -> Sym:
    return functools.reduce(operator.mul, factors)


class _Sampling:
    """The pixels and weights of one call, with the axes `[batch, *points, *taps, channels]`."""

    def __init__(self, x: Sym, grid: Sym, mode: int, padding: int, align_corners: bool) -> None:
        rank = x.ndim - 2
        self.image = x.widen().move_axis(1, -1)
        self.tap_axes = range(rank + 1, 2 * rank + 1)
        self.taps = []
        for axis, size in enumerate(x.shape[2:]):
            # The grid lists the last axis first.
            coordinate = grid.widen().at(-1, rank - 1 - axis).unsqueeze(-1)
            taps = _grid_taps(coordinate, size, mode, padding, align_corners)
            own_axis = [taps.place.shape[-1] if other == axis else 1 for other in range(rank + 1)]
            shape = (*grid.shape[:-1], *own_axis)
            parts = (part.broadcast(taps.place.shape).reshape(shape) for part in taps)
            self.taps.append(_GridTaps(*parts))
        places = [taps.place.squeeze(-1).to(DType.INT64) for taps in self.taps]
        clamped = [c.clamp(at, 0, size - 1) for at, size in zip(places, x.shape[2:], strict=True)]
        self.indexes = [positions(places[0], 0), *clamped]
        self.is_inside = functools.reduce(operator.and_, map(p.eq, places, clamped)).unsqueeze(-1)
        self.weights = _product([taps.weight for taps in self.taps])

    def pixels(self) -> Sym:
        """A pixel outside the image is 0, whatever the image holds."""
        return p.select(self.is_inside, p.gather(self.image, self.indexes), 0)

    def image_gradient(self, grad: Sym) -> Sym:
        shares = p.select(self.is_inside, self.weights * grad, 0)
        zeros = grad.full(0, self.image.shape)
        return p.scatter(zeros, shares, self.indexes, "sum").move_axis(-1, 1)

    def grid_gradient(self, grad: Sym) -> Sym:
        parts = []
        for own in reversed(self.taps):
            slopes = _product([taps.slope if taps is own else taps.weight for taps in self.taps])
            parts.append(c.total(self.pixels() * slopes * grad, [*self.tap_axes, -1]))
        return p.concat(parts, -1).squeeze(*self.tap_axes)


@rules("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(
    op: Context, x: Sym, grid: Sym, mode: int, padding: int, align_corners: bool
) -> Sym:
    sampling = _Sampling(x, grid, mode, padding, align_corners)
    sampled = c.total(sampling.pixels() * sampling.weights, sampling.tap_axes)
    return sampled.squeeze(*sampling.tap_axes).move_axis(-1, 1)


@rules("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    op: Context,
    grad: Sym,
    x: Sym,
    grid: Sym,
    mode: int,
    padding: int,
    align_corners: bool,
    output_mask: Sequence[bool],
) -> tuple[Sym, Sym]:
    sampling = _Sampling(x, grid, mode, padding, align_corners)
    grad = grad.widen().move_axis(1, -1)
    grad = grad.reshape([*grad.shape[:-1], *(1 for _ in sampling.tap_axes), grad.shape[-1]])
    by_grid = grid.full(0, grid.shape) if mode == _NEAREST else sampling.grid_gradient(grad)
    return sampling.image_gradient(grad), by_grid
