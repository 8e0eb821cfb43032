"""Finds NaN and Inf that no op reads, in a program that never trains."""

import math
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from nanhunt.catch.reachable import is_user_module
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.recorded_step import RecordedStep
from nanhunt.tensorflow.checks.norms import has_nonfinite, measure
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.events import OpEvent
from nanhunt.tensorflow.internals import Tensor

_MAX_DEPTH = 4
_MAX_ITEMS = 1024


def has_unread_fault(step: RecordedStep) -> bool:
    """Whether the step made a NaN, or an Inf from finite operands, that no op has read."""
    ops = [event for event in step.waiting if isinstance(event, OpEvent)]
    read = {id(tensor) for op in ops for tensor in op.inputs}
    unread = [x for op in ops for x in op.outputs if id(x) not in read and tensors.is_inexact(x)]
    bad = [each.counts for each in measure(unread) if each.counts]
    if not bad or any(counts.nan for counts in bad):
        return bool(bad)
    born: set[int] = set()
    for op in ops:
        is_passed_on = not born.isdisjoint(map(id, op.inputs))
        if has_nonfinite(op.outputs) and (is_passed_on or not has_nonfinite(op.inputs)):
            born.update(map(id, op.outputs))
    return not born <= read


def global_tensors(first_tensor: int | None) -> dict[str, Tensor]:
    """The last step's tensors that the program's global variables still hold at exit."""
    held = _tensors_in("", vars(sys.modules["__main__"]), 0, set())
    return {name: x for name, x in held if internals.identity_of(x) >= (first_tensor or math.inf)}


def _tensors_in(name: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if id(value) in seen or depth > _MAX_DEPTH:
        return
    seen.add(id(value))
    parts: Any = ()
    if kind is internals.EagerTensor:
        yield name, value
    elif issubclass(kind, dict):
        parts = dict.items(value)
    elif issubclass(kind, list | tuple):
        parts = enumerate(value)
    elif is_user_module(sys.modules.get(str(kind.__module__))):
        parts = getattr(value, "__dict__", {}).items()
    for key, part in list(islice(parts, _MAX_ITEMS)):
        yield from _tensors_in(f"{name}.{key}" if name else str(key), part, depth + 1, seen)
