"""The values of a running program: their contents, and their place in the trace."""

from functools import partial
from typing import NamedTuple

import numpy as np

from nanhunt.jax.core import arrays
from nanhunt.jax.core.arrays import Host
from nanhunt.jax.core.program import Op, Scan
from nanhunt.trace.counts import Counts
from nanhunt.trace.graph import Graph, View
from nanhunt.trace.layout import Layout


class Birth(NamedTuple):
    op: Op
    iteration: tuple[int, ...]


class Value:
    """`view` is None for what a trace cannot hold."""

    __slots__ = ("birth", "counts", "data", "is_stored", "view", "whole")

    def __init__(
        self, view: View | None, data: Host, counts: Counts | None = None, is_stored: bool = False
    ) -> None:
        self.view = view
        self.data = data
        self.counts = counts
        self.is_stored = is_stored
        # The value of which this is one row.
        self.whole: Value | None = None
        # Where its NaN or Inf came from, judged by whole tensors and not by element.
        self.birth: Birth | None = None

    def counted(self) -> Counts:
        if self.counts is None and self.view is not None:
            self.counts = arrays.count(self.data, self.view.layout.dtype)
        return self.counts or arrays.FINITE

    def row(self, index: int) -> "Value":
        view = None
        if self.view is not None:
            dtype, shape, strides, offset = self.view.layout
            layout = Layout(dtype, shape[1:], strides[1:], offset + index * strides[0])
            view = View(self.view.value, layout)
        row = Value(view, self.data[index, ...])
        row.whole, row.birth = self.whole or self, self.birth
        return row

    def store(self, graph: Graph) -> None:
        assert self.view is not None and self.whole is None
        layout = self.view.layout
        graph.store(self.view.value, layout.dtype, layout.size, partial(arrays.to_bytes, self.data))
        self.is_stored = True


class StackedRows:
    """A scan's stacked result. It is kept as rows, since the backward scan reads it row by row."""

    def __init__(self, rows: list[Value], scan: Scan, iteration: tuple[int, ...]) -> None:
        self.rows = rows
        self.scan = scan
        self.iteration = iteration
        self.joined: Value | None = None

    @property
    def data(self) -> Host:
        return np.stack([row.data for row in self.rows])

    def row(self, index: int) -> Value:
        return self.rows[index]
