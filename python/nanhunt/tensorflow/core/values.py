"""The step in SSA form, before its values are numbered."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from nanhunt.lowering.body import Scalar
from nanhunt.tensorflow.core.log import Node
from nanhunt.tensorflow.core.origin import Origin
from nanhunt.trace.counts import Counts
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Layout, Shape

if TYPE_CHECKING:
    from nanhunt.tensorflow.lowering import Lowered


@dataclass(eq=False, slots=True)
class Buffer:
    dtype: DType
    size: int
    counts: Counts | None = None
    # None for a leaf.
    producer: Call | None = None
    # Of a leaf, a pin or the result of an opaque op.
    contents: NDArray[Any] | None = None
    # `constant` for what the program spelled out or derived from shapes; `random`; `state`;
    # and `data` for any other leaf.
    source: str = "data"
    # A scalar constant, unrounded. It goes into the bodies that use it.
    literal: Scalar | None = None
    # What the native run of its function gave, which fusion may have made differ.
    native_counts: Counts | None = None

    @property
    def is_constant(self) -> bool:
        return self.source == "constant"

    @property
    def has_nan(self) -> bool:
        return self.counts is not None and self.counts.nan > 0

    @property
    def has_inf(self) -> bool:
        return self.counts is not None and self.counts.inf > 0


class Value(NamedTuple):
    """A whole buffer in row-major order."""

    buffer: Buffer
    shape: Shape
    # Only the rows of a batch that a map function read lie elsewhere than at the start.
    offset: int = 0

    @property
    def layout(self) -> Layout:
        return Layout.row_major(self.buffer.dtype, self.shape)._replace(offset=self.offset)

    @property
    def counts(self) -> Counts | None:
        return self.buffer.native_counts or self.buffer.counts

    @property
    def is_bad(self) -> bool:
        return self.counts is not None and self.counts.bad


@dataclass(eq=False, slots=True)
class Call:
    kind: str
    lowered: Lowered
    origin: Origin
    operands: list[Value]
    node: Node = Node()
    results: list[Value] = field(default_factory=list)
    forward: Call | None = None
    # Whether it made NaN or Inf out of operands that held none.
    is_birth: bool = False

    def add_result(self, dtype: DType, shape: Shape, counts: Counts | None = None) -> Value:
        self.results.append(Value(Buffer(dtype, math.prod(shape), counts, self, source=""), shape))
        return self.results[-1]
