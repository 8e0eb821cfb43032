"""Tells whether a DataLoader's collate function may put the samples in another order."""

import contextlib
import functools
import inspect
import itertools
import mmap
import sys
from collections import UserDict
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np
import torch

from nanhunt.torch import internals
from nanhunt.trace.source import is_user_file

# So many samples of a batch are looked for, by the first elements of so many of their fields.
_SAMPLES, _ELEMENTS, _FIELDS = 8, 8, 4
_MAX_DEPTH = 3
# A collate function that calls one of these may not keep the order of the samples.
_REORDERING = frozenset(
    {"sort", "sorted", "argsort", "lexsort", "reverse", "reversed"}
    | {"shuffle", "randperm", "permutation"}
)
# A flag for each function that was seen to reorder. Forked workers share this memory.
_seen = mmap.mmap(-1, 1 << 16)


def may_reorder(collate: Any) -> bool:
    return bool(_seen[_flag_of(collate)]) or _names_a_sort(collate)


class Compared:
    """A collate function that looks for its samples among the rows that it gives."""

    def __init__(self, collate: Any) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> Any:
        heads: list[list[bytes]] = []
        with contextlib.suppress(Exception), internals.unrecorded():
            fields = (itertools.islice(_fields(x), _FIELDS) for x in samples[:_SAMPLES])
            heads, size = [list(map(_head, x)) for x in zip(*fields, strict=True)], len(samples)
        batch = self._collate(samples)
        with contextlib.suppress(Exception), internals.unrecorded():
            if heads and _has_moved(heads, list(_rows(batch, size))):
                _seen[_flag_of(self._collate)] = 1
        return batch


def _flag_of(collate: Any) -> int:
    return id(collate) // 16 % len(_seen)


def _fields(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors, arrays, numbers and lists of numbers. None of the program's code runs."""
    is_numbers = type(value) is list and value and type(value[0]) in (int, float)
    if is_numbers or isinstance(value, torch.Tensor | np.ndarray | np.number | int | float):
        yield value
    elif isinstance(value, UserDict):
        yield from _fields(value.data, depth)
    elif isinstance(value, dict | list | tuple) and depth < _MAX_DEPTH:
        for item in dict.values(value) if isinstance(value, dict) else value:
            yield from _fields(item, depth + 1)


def _floats(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach().tolist()
    return np.asarray(value).astype(np.float32, casting="same_kind")


def _head(field: Any) -> bytes:
    while getattr(field, "ndim", 0) > 1:
        field = field[0]
    is_scalar = type(field) is not list and getattr(field, "ndim", 0) == 0
    return _floats(field if is_scalar else field[:_ELEMENTS]).tobytes()


def _rows(batch: Any, size: int) -> Iterator[list[bytes]]:
    """The heads of the rows of each tensor that has one for each sample, on axis 0 or 1."""
    for field in itertools.islice(_fields(batch), 2 * _FIELDS):
        for axis in range(min(getattr(field, "ndim", 0), 2)):
            if field.shape[axis] == size:
                rows = field.swapaxes(0, axis)
                while rows.ndim > 2:
                    rows = rows[:, 0]
                yield [x.tobytes() for x in _floats(rows[:, :_ELEMENTS] if rows.ndim > 1 else rows)]


def _has_moved(fields: list[list[bytes]], tensors: list[list[bytes]]) -> bool:
    """Whether some field is found in other rows, and none in its own. Rows may be padded."""
    # A few labels may be found anywhere.
    telling = [x for x in fields if len(set(x)) == len(x) > 1 and sum(map(len, x)) > 8]
    pairs = [(heads, rows) for heads in telling for rows in tensors]
    if any(all(map(bytes.startswith, rows, heads)) for heads, rows in pairs):
        return False
    return any(all(any(x.startswith(y) for x in rows) for y in heads) for heads, rows in pairs)


def _names_a_sort(collate: Any, depth: int = 0) -> bool:
    """For what no comparison shows: samples of text, or workers that were not forked."""
    if isinstance(collate, functools.partial):
        return _names_a_sort(collate.func, depth)
    if inspect.isroutine(collate):
        return hasattr(collate, "__code__") and _calls_sort(collate.__code__, collate.__module__)
    # Trainers wrap the program's function in an object of their own.
    parts = [type(collate).__call__, *getattr(collate, "__dict__", {}).values()]
    return depth < 2 and any(_names_a_sort(part, depth + 1) for part in filter(callable, parts))


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


@functools.lru_cache(maxsize=16)
def _calls_sort(code: CodeType, module: str) -> bool:
    """Also through the program's own functions that it calls."""
    waiting = [(code, getattr(sys.modules.get(module), "__dict__", {}))]
    seen = {code}
    for code, variables in waiting:
        names = _names_in(code)
        if not _REORDERING.isdisjoint(names):
            return True
        for helper in filter(inspect.isfunction, map(variables.get, names)):
            if helper.__code__ not in seen and is_user_file(helper.__code__.co_filename):
                seen.add(helper.__code__)
                waiting.append((helper.__code__, helper.__globals__))
    return False
