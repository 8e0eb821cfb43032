"""Finds the parts of a buffer that a step reads, since a batch is often a view of a dataset."""

from collections.abc import Iterable
from dataclasses import dataclass

from nanhunt.trace.layout import Layout


@dataclass(frozen=True)
class Piece:
    """`rows` runs of `width` elements, `pitch` apart, the first at `start`. Stored without gaps."""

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
