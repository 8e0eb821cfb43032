"""Where the elements of a tensor lie in a flat buffer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanhunt.trace.dtypes import DType

Shape = tuple[int, ...]


def row_major_strides(shape: Sequence[int]) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    axes = zip(shape, strides, row_major_strides(shape), strict=True)
    return all(size == 1 or stride == expected for size, stride, expected in axes)


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides that give the same elements in `new_shape`, or None if that takes a copy."""
    # Adjacent axes that are contiguous with each other form a run, as [size, stride]. A new axis
    # may take a part of a run, but cannot span two.
    runs: list[list[int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        else:
            runs.append([size, stride])
    new_strides = []
    for size in new_shape:
        if size == 1:
            new_strides.append(0)
            continue
        if not runs or runs[0][0] % size:
            return None
        runs[0][0] //= size
        new_strides.append(runs[0][0] * runs[0][1])
        if runs[0][0] == 1:
            runs.pop(0)
    return tuple(new_strides)


class Layout(NamedTuple):
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def row_major(cls, dtype: DType, shape: Sequence[int]) -> "Layout":
        return cls(dtype, tuple(shape), row_major_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """One past the highest position."""
        if self.size == 0:
            return self.offset
        axes = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * max(stride, 0) for size, stride in axes)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill the positions from 0 on, each once."""
        if self.size == 0:
            return True
        expected = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return self.offset == 0

    def contains(self, other: "Layout") -> bool:
        """Whether each element of `other` is one of these. No stride is negative."""
        if other.offset < self.offset or other.end > self.end:
            return False
        if self._replace(offset=0).is_dense:
            return True
        return bool(np.isin(other._positions(), self._positions()).all())

    def _positions(self) -> NDArray[np.int64]:
        positions = np.array([self.offset], np.int64)
        for size, stride in zip(self.shape, self.strides, strict=True):
            positions = (positions[:, None] + np.arange(size) * stride).ravel()
        return positions
