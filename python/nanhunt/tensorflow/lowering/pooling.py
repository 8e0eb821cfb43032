"""Pooling, image patches and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.indexing import positions, take_along_axis
from nanhunt.lowering.rules import Rules
from nanhunt.lowering.windows import Windows, pool, sum_pool_gradient
from nanhunt.tensorflow.lowering.context import (
    Context,
    channels_back,
    channels_first,
    padding_of,
    spatial,
)
from nanhunt.tensorflow.lowering.segments import neutral_of
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Shape

rules = Rules()


def _windows(op: Context, shape: Shape, given: Sequence[Sym] = ()) -> Windows:
    """The V2 ops take their sizes and strides as tensors, which `given` holds."""
    named: Any = (op.attrs.get("ksize") or op.attrs.get("ksizes"), op.attrs.get("strides"))
    sizes, strides = (spatial(op, each) for each in (map(op.integers, given) if given else named))
    lengths, dilations = spatial(op, shape), spatial(op, op.attrs.get("rates") or [1] * len(shape))
    low, high = padding_of(op, lengths, sizes, strides, dilations)
    counts = tuple(
        (length + low[axis] + high[axis] - (sizes[axis] - 1) * dilations[axis] - 1) // strides[axis]
        + 1
        for axis, length in enumerate(lengths)
    )
    return Windows(sizes, strides, dilations, low, counts)


def _cells(x: Sym, windows: Windows) -> Sym:
    """The windows, each flattened along the last axis."""
    cells = windows.of(x, -math.inf)
    return cells.reshape((*cells.shape[: -windows.rank], math.prod(windows.sizes)))


@rules("MaxPool", "MaxPoolV2", "MaxPool3D")
def max_pool(op: Context, x: Sym, *given: Sym) -> Sym:
    """Ignores NaN. Outside XLA the maximum starts from the lowest finite number, not from -Inf."""
    windows = _windows(op, x.shape, given)
    axes = range(-windows.rank, 0)
    cells = windows.of(channels_first(op, x), -math.inf)
    peaks = p.reduce(cells, "max", axes, ignore_nan=True).squeeze(*axes)
    lowest = -math.inf if op.kernels == "xla" else neutral_of("max", x.dtype)
    return channels_back(op, p.maximum(peaks, lowest, ignore_nan=True))


def _winners(op: Context, x: Sym, windows: Windows) -> Sym:
    cells = _cells(x, windows)
    best = p.arg_reduce(cells, "max", -1, ignore_nan=True)
    if op.kernels == "cpu":
        # The kernel starts from the first cell that is not padding. A NaN there stays the winner.
        first = p.arg_reduce(_cells(x.full(0, x.shape[2:]), windows), "max", -1).broadcast(
            best.shape
        )
        is_beaten = take_along_axis(cells, -1, best) > take_along_axis(cells, -1, first)
        best = p.select(is_beaten, best, first)
    return p.eq(positions(cells, -1), best)


@rules("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad")
def max_pool_grad(op: Context, x: Sym, peaks: Sym, grad: Sym, *given: Sym) -> Sym:
    windows = _windows(op, x.shape, given)
    x, grad = channels_first(op, x), channels_first(op, grad)
    cells = _cells(x, windows)
    if op.kernels == "cpu" and windows.rank == 3:
        # This kernel gives the whole gradient to every cell that is near the maximum.
        is_near = abs(cells - channels_first(op, peaks).unsqueeze(-1)) < 1e-5
        routed = is_near.to(grad.dtype) * grad.unsqueeze(-1)
    else:
        routed = p.select(_winners(op, x, windows), grad.unsqueeze(-1), 0)
    return channels_back(op, windows.add_up(routed.reshape(grad.shape + windows.sizes), x.shape))


def _counts(op: Context, windows: Windows, shape: Shape, dtype: DType) -> Sym:
    """The number of cells in each window, without the padding."""
    if op.text("padding") == "VALID":
        return op.body.constant(math.prod(windows.sizes), dtype)
    return pool(op.body.constant(1, dtype, spatial(op, shape)), windows, "sum")


@rules("AvgPool", "AvgPool3D")
def average_pool(op: Context, x: Sym) -> Sym:
    windows = _windows(op, x.shape)
    # On the CPU a float16 sum is rounded, and may overflow, before it is divided.
    rounds_sum = op.kernels == "cpu" and x.dtype is DType.FLOAT16
    sums = pool(channels_first(op, x if rounds_sum else x.widen()), windows, "sum").widen()
    return channels_back(op, sums / _counts(op, windows, x.shape, sums.dtype))


@rules("AvgPoolGrad", "AvgPool3DGrad")
def average_pool_grad(op: Context, _shape: Sym, grad: Sym) -> Sym:
    windows, grad = _windows(op, op.shape), channels_first(op, grad.widen())
    shares = grad / _counts(op, windows, op.shape, grad.dtype)
    shape = grad.shape[:2] + spatial(op, op.shape)
    return channels_back(op, sum_pool_gradient(shares, windows, shape))


@rules("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(op: Context, x: Sym) -> Sym:
    return _windows(op, x.shape).of(channels_first(op, x), 0).move_axis(1, -1)
