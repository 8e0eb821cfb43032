"""The cases that a framework's suite gives to the checker, and the results that come back."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")


@dataclass(eq=False)
class Case:
    label: str
    # Fresh arguments, made outside the recording. A case may run twice, and may overwrite them.
    arguments: Callable[[], Any]
    # The framework's results, by name.
    compute: Callable[[Any], dict[str, Any]]
    # The same results from the same values in float64, where the framework can give them.
    compute_precisely: Callable[[], dict[str, Any]] | None = None


@dataclass
class Batch:
    """Cases of one entry that share a trace."""

    dtype: str
    special: bool
    cases: list[Case]


class Outcome(str, Enum):
    MATCHES = "matches"
    # The framework raised, and the replay agrees.
    RAISES = "raises"
    # `replay` says that it did not reproduce the recording.
    NOT_REPRODUCED = "not reproduced"
    # `replay` notes that its numbers of NaN and Inf are not the recorded ones.
    NOTED = "noted"
    # A result differs, and `replay` does not say so.
    SILENT = "silent"
    # The same, but waivers.py explains every difference.
    WAIVED = "waived"
    ERROR = "error"


FAILURES = (Outcome.SILENT, Outcome.ERROR)


@dataclass
class Result:
    dtype: str
    special: bool
    label: str
    outcome: Outcome
    # The opaque ops of the case's trace.
    opaque: list[str] = field(default_factory=list)
    # One of compare.KINDS, if a result differs.
    kind: str = ""
    detail: str = ""
    # The reasons of the waivers, if it is waived.
    reasons: list[str] = field(default_factory=list)


def seed_of(*names: object) -> int:
    """The same in every process, unlike `hash`."""
    return zlib.crc32(repr(names).encode())


def choose(items: Sequence[Item], count: int, seed: int) -> list[Item]:
    """At most `count` of the items, in their order. A larger count keeps the earlier choices."""
    chosen = np.random.default_rng(seed).permutation(len(items))[:count]
    return [items[position] for position in sorted(chosen)]
