"""The step in SSA form, before its values are numbered."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nanhunt.lowering.body import Scalar
from nanhunt.tensorflow.core.events import NodeInfo
from nanhunt.tensorflow.core.op_context import OpContext
from nanhunt.trace.counts import Counts
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Layout, Shape


@dataclass(frozen=True, eq=False)
class Lowered:
    kind: str = "compute"
    body: dict[str, Any] | None = None
    # Positions among the op's inputs: of its operands, and of those whose contents shaped the body.
    operands: tuple[int, ...] = ()
    read_values: tuple[int, ...] = ()
    stored: Sequence[tuple[DType, NDArray[Any]]] = ()
    parameter_names: tuple[str, ...] = ()
    # The inputs that became part of the body, and the attributes that are not at their defaults.
    constants: dict[int, Any] = field(default_factory=dict)
    attributes: tuple[str, ...] = ()

    def operand_names(self, names: Sequence[str]) -> list[str]:
        if self.kind == "fetch" or not self.operands or max(self.operands) >= len(names):
            return []
        return [names[position] for position in self.operands] + ["signs"] * len(self.stored)

    def arguments(self, names: Sequence[str]) -> str:
        constants = self.constants.items()
        shown = [f"{names[place]}={value}" for place, value in constants if place < len(names)]
        return ", ".join([*shown, *self.attributes])


FETCH = Lowered("fetch")
OPAQUE = Lowered("opaque")


@dataclass(eq=False, slots=True)
class Buffer:
    dtype: DType
    size: int
    counts: Counts | None = None
    # None for a leaf.
    producer: RecordedOp | None = None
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
class RecordedOp:
    kind: str
    lowered: Lowered
    context: OpContext
    operands: list[Value]
    node: NodeInfo = NodeInfo()
    results: list[Value] = field(default_factory=list)
    forward: RecordedOp | None = None
    # Whether it made NaN or Inf out of operands that held none.
    is_birth: bool = False

    def add_result(self, dtype: DType, shape: Shape, counts: Counts | None = None) -> Value:
        self.results.append(Value(Buffer(dtype, math.prod(shape), counts, self, source=""), shape))
        return self.results[-1]
