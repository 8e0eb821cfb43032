"""The types in which the recorder logs a running step.

PyTorch changes storages in place, but a trace has values that never change. So each write to a
storage makes a new `Value`, and a tensor is a `Ref`: a value and a layout in it.
"""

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
    # Whether `contents` is the program's own storage, which must be copied before a write.
    borrowed: bool = False
    has_nan: bool = False
    has_inf: bool = False
    is_random: bool = False
    # The parameter whose gradient, moment or update this is, or SEVERAL.
    owner: Any = None


class Ref(NamedTuple):
    value: Value
    layout: Layout

    @classmethod
    def whole(cls, value: Value) -> Ref:
        return cls(value, Layout.row_major(value.dtype, [value.size]))


class Written(NamedTuple):
    """A result of an op. If the op wrote only a part of the storage, `base` has the rest."""

    value: Value
    layout: Layout
    base: Value | None = None
    counts: Counts | None = None


@dataclass(slots=True, eq=False)
class CallSite:
    """Where an operator was called. A view has a site too, since its gradient is an op."""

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
    # The `CompiledRun` that the op is a part of.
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
    # A `Recipe`, by which the real operator can run again.
    recipe: Any = None
    # The metadata of a deferred call's only result.
    made: Any = None


class Observed(NamedTuple):
    """A tensor as it was at some moment of the step, with its counts of NaN and Inf."""

    ref: Ref
    counts: Counts | None

    @property
    def bad(self) -> bool:
        return self.counts is not None and self.counts.bad
