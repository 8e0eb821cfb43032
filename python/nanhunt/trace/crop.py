"""Finds the parts of a buffer that a step reads, since a batch is often a view of a dataset."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanhunt.trace.layout import Layout


@dataclass(frozen=True)
class Piece:
    """A rectangle of a buffer: `rows` runs of `width` elements, `pitch` apart, from `start` on.

    It is stored without the gaps. For a `data` of shape [1000, 64], `data[10:20, :8]` is
    `Piece(start=640, rows=10, width=8, pitch=64)`, and takes 80 elements.
    """

    start: int
    rows: int
    width: int
    pitch: int

    @property
    def size(self) -> int:
        return self.rows * self.width

    def relocate(self, layout: Layout) -> Layout:
        """The layout of the same elements in the stored piece."""
        if self.rows == 1:
            return layout._replace(offset=layout.offset - self.start)

        def pack(distance: int) -> int:
            return distance // self.pitch * self.width + distance % self.pitch

        strides = tuple(pack(stride) for stride in layout.strides)
        return layout._replace(strides=strides, offset=pack(layout.offset - self.start))


def plan_pieces(layouts: Iterable[Layout], buffer_size: int) -> dict[Layout, Piece]:
    """The piece that holds each layout. Layouts that overlap share one. No stride is negative."""
    groups: list[list[Layout]] = []
    end = 0
    for layout in sorted(layouts, key=lambda layout: layout.offset):
        if not groups or layout.offset >= end:
            groups.append([])
        groups[-1].append(layout)
        end = max(end, layout.end)
    plan = {}
    for group in groups:
        plan.update(dict.fromkeys(group, _smallest_piece(group, buffer_size)))
    return plan


def bytes_at(mask: NDArray[np.uint8], layout: Layout) -> NDArray[np.uint8]:
    """A writable view of the layout's bytes in `mask`. Broadcast axes have size 1."""
    unit = layout.dtype.itemsize
    axes = [
        (size if stride else min(size, 1), stride * unit)
        for size, stride in zip(layout.shape, layout.strides, strict=True)
    ]
    shape, strides = zip(*axes, (unit, 1), strict=True)
    return np.ndarray(shape, np.uint8, mask, layout.offset * unit, strides)


def slices_of(body: dict[str, Any], position: int) -> list[dict[str, Any]] | None:
    """The `view` nodes that slice an input of a body. None if any node reads the input whole."""
    readers = [node for node in body["nodes"] if position in node.get("args", ())]
    size = math.prod(body["inputs"][position]["shape"])
    are_slices = all(
        "strides" in x and x["op"] == "view" and math.prod(x["shape"]) < size for x in readers
    )
    return readers if are_slices and position not in body["outputs"] else None


def without_unread(data: NDArray[np.uint8], reads: list[tuple[Layout, Any]]) -> NDArray[np.uint8]:
    """Zeroes the bytes that no op reads. A read is an operand's layout and its `slices_of`."""
    mask = np.zeros_like(data)
    for layout, slices in reads:
        taken = np.full(layout.size, slices is None, np.uint8)
        for view in slices or ():
            np.ndarray(view["shape"], np.uint8, taken, view["offset"], view["strides"])[...] = 1
        read = bytes_at(mask, layout)
        repeated = tuple(axis for axis, size in enumerate(layout.shape) if read.shape[axis] != size)
        read |= taken.reshape(layout.shape).max(repeated, keepdims=True, initial=0)[..., None]
    return data * mask


def _smallest_piece(group: list[Layout], buffer_size: int) -> Piece:
    start = group[0].offset
    span = max(layout.end for layout in group) - start
    best = Piece(start, 1, span, span)
    pitches = {stride for layout in group for stride in layout.strides if 1 < stride < span}
    for pitch in sorted(pitches):
        width = max(_columns_reached(layout, start, pitch) for layout in group)
        piece = Piece(start, (span - 1) // pitch + 1, width, pitch)
        fits = start + (piece.rows - 1) * pitch + width <= buffer_size
        if width < pitch and fits and piece.size < best.size:
            best = piece
    return best


def _columns_reached(layout: Layout, start: int, pitch: int) -> int:
    axes = zip(layout.shape, layout.strides, strict=True)
    reach = sum(max(size - 1, 0) * (stride % pitch) for size, stride in axes)
    return (layout.offset - start) % pitch + reach + 1
