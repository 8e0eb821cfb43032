"""What the recorder keeps of a running step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from nanhunt.trace.counts import Counts
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Layout
from nanhunt.trace.source import Stack

# The owner of a value that comes from the gradients of several parameters, such as their norm.
SEVERAL = object()


@dataclass(slots=True, eq=False)
class Value:
    """One version of one storage."""

    dtype: DType
    size: int
    # None for a leaf.
    producer: OpCall | None = None
    # Kept for leaves, pins and the results of opaque ops.
    contents: torch.UntypedStorage | None = None
    # Whether `contents` is the program's own storage, to be copied before it is written.
    borrowed: bool = False
    has_nan: bool = False
    has_inf: bool = False
    is_random: bool = False
    # The parameter whose update this value serves, or SEVERAL.
    owner: Any = None


class Ref(NamedTuple):
    value: Value
    layout: Layout

    @classmethod
    def whole(cls, value: Value) -> Ref:
        return cls(value, Layout.row_major(value.dtype, [value.size]))


class Written(NamedTuple):
    value: Value
    layout: Layout
    base: Value | None = None
    counts: Counts | None = None


@dataclass(slots=True, eq=False)
class CallSite:
    """Where an operator was called. Views have one too, since their gradients are ops."""

    stack: Stack
    # A module, a parameter or None.
    scope: Any
    phase: str
    gradient: str | None = None
    forward: OpCall | None = None
    # The autograd node that was running: the thread that made it, and its number there.
    node: tuple[int, int] | None = None
    # Filled in once the operator has run, unless it was a view.
    call: OpCall | None = None
    # The run of compiled code that it is a part of.
    run: Any = None


@dataclass(frozen=True, eq=False)
class Lowered:
    """What all calls of one operator with one signature share."""

    name: str
    kind: str = "compute"
    body: dict[str, Any] | None = None
    # Which of the call's tensors are the operands.
    used: tuple[int, ...] = ()
    operand_names: tuple[str, ...] = ()
    arguments: str = ""


@dataclass(slots=True, eq=False)
class OpCall:
    lowered: Lowered
    site: CallSite
    operands: list[Ref]
    results: list[Written]
    # How to run the real operator again.
    recipe: Any = None
    # The metadata of a deferred call's only result.
    made: Any = None


class Observed(NamedTuple):
    """A tensor as it was at some moment of the step."""

    ref: Ref
    counts: Counts | None

    @property
    def bad(self) -> bool:
        return self.counts is not None and self.counts.bad
