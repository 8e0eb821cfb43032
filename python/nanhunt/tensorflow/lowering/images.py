"""Resizing and colour."""

import functools
from collections.abc import Callable

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.indexing import take
from nanhunt.lowering.rules import Rules
from nanhunt.lowering.windows import Taps
from nanhunt.tensorflow.lowering.context import Context
from nanhunt.trace.dtypes import DType

rules = Rules()

# From the op, the old length of an axis and its new length.
TapsOf = Callable[[Context, int, int], Taps]


def _places(op: Context, old: int, new: int) -> Sym:
    """Where each new pixel lies among the old ones, counted from the edge or from a centre."""
    corners = op.flag("align_corners") and new > 1
    pixels = op.body.iota(new).to(DType.FLOAT32)
    pixels = pixels + 0.5 if op.flag("half_pixel_centers") else pixels
    return (pixels * ((old - 1) / (new - 1) if corners else old / new)).unsqueeze(1)


def _nearest(op: Context, old: int, new: int) -> Taps:
    places = _places(op, old, new)
    rounded = p.floor(places + 0.5 if op.flag("align_corners") else places)
    return Taps(p.minimum(rounded.to(DType.INT64), old - 1))


def _linear(op: Context, old: int, new: int) -> Taps:
    places = _places(op, old, new)
    places = places - 0.5 if op.flag("half_pixel_centers") else places
    lower = p.floor(places)
    # The upper neighbour is the ceiling, so a pixel that lies on an old one reads no other.
    index = c.clamp(p.concat([lower, -p.floor(-places)], 1).to(DType.INT64), 0, old - 1)
    return Taps(index, p.concat([1 - (places - lower), places - lower], 1))


@rules("ResizeNearestNeighbor")
def resize_nearest(op: Context, x: Sym, _size: Sym) -> Sym:
    for axis in (1, 2):
        x = _nearest(op, x.shape[axis], op.shape[axis]).apply(x, axis)
    return x


@rules("ResizeBilinear")
def resize_bilinear(op: Context, x: Sym, _size: Sym) -> Sym:
    x = x.to(DType.FLOAT32)
    for axis in (2, 1):
        taps = _linear(op, x.shape[axis], op.shape[axis])
        assert taps.weight is not None
        lower, upper = (take(x, axis, taps.index.at(1, side)) for side in (0, 1))
        x = lower + (upper - lower) * taps.weight.at(1, 1).along(axis, x.ndim)
    return x


def _resize_grad(taps_of: TapsOf, op: Context, grad: Sym, _original: Sym) -> Sym:
    for axis in (1, 2):
        grad = taps_of(op, op.shape[axis], grad.shape[axis]).gradient(grad, axis, op.shape[axis])
    return grad


rules["ResizeNearestNeighborGrad"] = functools.partial(_resize_grad, _nearest)
rules["ResizeBilinearGrad"] = functools.partial(_resize_grad, _linear)


@rules("AdjustContrastv2")
def adjust_contrast(op: Context, x: Sym, factor: Sym) -> Sym:
    mean = c.mean(x.widen(), [x.ndim - 3, x.ndim - 2])
    return (x.widen() - mean) * factor + mean


@rules("RGBToHSV")
def rgb_to_hsv(op: Context, x: Sym) -> Sym:
    red, green, blue = (x.slice(-1, channel, channel + 1) for channel in range(3))
    value = p.reduce(x, "max", [-1])
    spread = value - p.reduce(x, "min", [-1])
    unit = 1 / spread * (1 / 6)
    hue = p.select(p.eq(green, value), unit * (blue - red) + 2 / 6, unit * (red - green) + 4 / 6)
    hue = p.select(spread > 0, p.select(p.eq(red, value), unit * (green - blue), hue), 0)
    saturation = p.select(value > 0, spread / value, 0)
    return p.concat([p.select(hue < 0, hue + 1, hue), saturation, value], -1)


@rules("HSVToRGB")
def hsv_to_rgb(op: Context, x: Sym) -> Sym:
    hue, saturation, value = (x.slice(-1, channel, channel + 1) for channel in range(3))
    sixths = hue * 6
    pure = p.concat([abs(sixths - 3) - 1, 2 - abs(sixths - 2), 2 - abs(sixths - 4)], -1)
    return (1 - saturation + saturation * c.clamp(pure, 0, 1)) * value
