"""Pooling and resampling, and their gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.composites import is_nan, total
from nanhunt.lowering.indexing import put, take
from nanhunt.trace.layout import Shape, row_major_strides


@dataclass(frozen=True)
class Windows:
    """Sliding windows over the last axes of a tensor. Each field has one entry for each axis."""

    sizes: Shape
    strides: Shape
    dilations: Shape
    # The padding before the first element. After the last there is as much as `counts` needs.
    low: Shape
    counts: Shape

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def _high(self, shape: Shape) -> list[int]:
        high = []
        for axis, size in enumerate(shape[-self.rank :]):
            last_start = (self.counts[axis] - 1) * self.strides[axis]
            end = last_start + (self.sizes[axis] - 1) * self.dilations[axis] + 1
            high.append(end - self.low[axis] - size)
        return high

    def _window_strides(self, strides: Shape) -> list[int]:
        spatial = strides[-self.rank :]
        between = [unit * step for unit, step in zip(spatial, self.strides, strict=True)]
        within = [unit * step for unit, step in zip(spatial, self.dilations, strict=True)]
        return [*strides[: -self.rank], *between, *within]

    def of(self, x: Sym, padding: float) -> Sym:
        """The windows, with shape `[..., *counts, *sizes]`."""
        padded = p.pad(x, padding, self.low, self._high(x.shape))
        shape = x.shape[: -self.rank] + self.counts + self.sizes
        return padded.restride(shape, self._window_strides(padded.strides))

    def add_up(self, windows: Sym, shape: Shape) -> Sym:
        """The adjoint of `of`: adds each window's elements to their places in `shape`."""
        high = self._high(shape)
        sizes = zip(shape[-self.rank :], self.low, high, strict=True)
        padded = shape[: -self.rank] + tuple(map(sum, sizes))
        folded = p.fold(windows, padded, self._window_strides(row_major_strides(padded)))
        return p.pad(folded, 0, [-amount for amount in self.low], [-amount for amount in high])


def pool(x: Sym, windows: Windows, combine: str) -> Sym:
    padding = {"sum": 0, "max": -math.inf, "min": math.inf}[combine]
    axes = range(-windows.rank, 0)
    return p.reduce(windows.of(x, padding), combine, axes).squeeze(*axes)


def sum_pool_gradient(grad: Sym, windows: Windows, shape: Shape) -> Sym:
    spread = grad.reshape(grad.shape + (1,) * windows.rank).broadcast(grad.shape + windows.sizes)
    return windows.add_up(spread, shape)


def max_pool_with_positions(x: Sym, windows: Windows) -> tuple[Sym, Sym]:
    """Each window's maximum, and its row-major position within the pooled axes."""
    axes = range(-windows.rank, 0)
    cells = windows.of(x, -math.inf)
    peak = p.reduce(cells, "max", axes)
    pooled = x.shape[-windows.rank :]
    # Padding gets the last position, so that it loses a tie with a real -Inf.
    last = math.prod(pooled) - 1
    numbers = windows.of(x.body.iota(last + 1).reshape(pooled), last)
    # The first maximum wins, or the last NaN if there is one. Inverting a NaN's position makes it
    # negative and reverses its order, so that one minimum finds either.
    keys = p.select(is_nan(cells), ~numbers, p.select(p.eq(cells, peak), numbers, last))
    key = p.reduce(keys, "min", axes).squeeze(*axes)
    return peak.squeeze(*axes), p.maximum(key, ~key)


def cubic_weight(offset: Sym) -> Sym:
    """Keys' cubic convolution kernel, with a = -0.75."""
    distance = abs(offset)
    near = (1.25 * distance - 2.25) * distance * distance + 1
    far = ((-0.75 * distance + 3.75) * distance - 6) * distance + 3
    return p.select(distance <= 1, near, far)


def cubic_slope(offset: Sym) -> Sym:
    distance = abs(offset)
    near = (3.75 * distance - 4.5) * distance
    far = (-2.25 * distance + 7.5) * distance - 6
    return p.select(distance <= 1, near, far) * p.sign(offset)


@dataclass(frozen=True)
class Taps:
    """Resamples one axis: `y[i]` is the sum over the valid k of `weight[i, k] * x[index[i, k]]`."""

    index: Sym
    weight: Sym | None = None
    valid: Sym | None = None

    def _weigh(self, x: Sym, axis: int) -> Sym:
        shape: Sequence[int] = self.index.shape + (1,) * (x.ndim - axis - 2)
        if self.weight is not None:
            x = x * self.weight.broadcast(self.index.shape).reshape(shape)
        if self.valid is not None:
            x = p.select(self.valid.reshape(shape), x, 0)
        return x

    def apply(self, x: Sym, axis: int) -> Sym:
        terms = self._weigh(take(x, axis, self.index), axis)
        if self.index.shape[1] > 1:
            terms = total(terms, [axis + 1])
        return terms.squeeze(axis + 1)

    def gradient(self, grad: Sym, axis: int, size: int) -> Sym:
        zeros = grad.full(0, (*grad.shape[:axis], size, *grad.shape[axis + 1 :]))
        return put(zeros, axis, self.index, self._weigh(grad.unsqueeze(axis + 1), axis), "sum")
