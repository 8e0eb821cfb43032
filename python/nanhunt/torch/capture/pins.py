"""Keeps the real operands of the ops at which NaN or Inf first appears."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import Ref, Value, Written

Sources = Iterable[tuple[Value, torch.UntypedStorage]]


def is_birth(operands: Sequence[Ref], results: Sequence[Written], arguments: Iterable[Any]) -> bool:
    counts = [result.counts for result in results if result.counts is not None]
    if not any(count.bad for count in counts):
        return False
    # NaN or Inf that is a scalar argument, as of `masked_fill`, is deliberate.
    scalars = [argument for argument in arguments if isinstance(argument, float)]
    had_nan = any(ref.value.has_nan for ref in operands) or any(map(math.isnan, scalars))
    had_inf = any(ref.value.has_inf for ref in operands) or any(map(math.isinf, scalars))
    if had_nan:
        return False
    return any(count.nan for count in counts) or not had_inf


class Pins:
    def __init__(self, budget_bytes: int) -> None:
        self._room = budget_bytes
        self.skipped = 0

    def wants(self, value: Value, storage: torch.UntypedStorage) -> bool:
        return _is_computed(value) and 0 < storage.nbytes() <= self._room

    def pin(self, sources: Sources, overwritten: dict[Value, torch.UntypedStorage | None]) -> None:
        """`overwritten` has the values that the op destroyed, with a copy where one was made."""
        for value, storage in sources:
            if not _is_computed(value) or storage.nbytes() == 0:
                continue
            if not self.wants(value, storage) or overwritten.get(value, storage) is None:
                self.skipped += 1
                continue
            copied = value in overwritten
            value.contents = overwritten[value] if copied else tensors.host_copy(storage)
            self._room -= storage.nbytes()


def _is_computed(value: Value) -> bool:
    return value.producer is not None and value.contents is None
