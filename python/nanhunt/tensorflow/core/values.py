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
    """An op's body of primitives, and how the op's inputs map to the body's operands."""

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
    """The data of a tensor. Reshapes and other aliases share one buffer."""

    dtype: DType
    size: int
    counts: Counts | None = None
    # None for a leaf.
    producer: RecordedOp | None = None
    # Stored only for a leaf, a pin and the result of an opaque op.
    contents: NDArray[Any] | None = None
    # For a leaf: `constant` (a literal, or derived from shapes), `random`, `state` or `data`.
    source: str = "data"
    # The unrounded value of a scalar constant. It is inlined into the bodies that use it.
    literal: Scalar | None = None
    # The counts when its function ran natively. Fusion can make them differ from `counts`.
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
    """A row-major view of a buffer."""

    buffer: Buffer
    shape: Shape
    # Not zero only for one row, or one replica's share, of a batch.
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
