"""Checks that a collate function has kept the order of a batch's samples.

A collate function may sort, filter or replace its samples. So a batch gets sample ids only if the
values of each sample are found in that sample's own rows.
"""

import contextlib
import itertools
import mmap
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate, default_convert

from nanhunt.torch import internals
from nanhunt.torch.core import tensors

Array = NDArray[Any]

_MAX_DEPTH = 4
_MAX_ITEMS = 64
# A larger field is compared by evenly spaced elements.
_COMPARED_ELEMENTS = 1024
# A larger tensor on a GPU is not worth its transfer.
_MAX_TRANSFERRED_BYTES = 1 << 20
_NUMBERS = (int, float, np.number)

# A hash table of the batches that were found in order. Forked workers share its memory.
_in_order = memoryview(mmap.mmap(-1, 1 << 19)).cast("q")


def is_default(collate: Any) -> bool:
    return collate is default_collate or collate is default_convert


def is_in_order(collate: Any, indexes: Sequence[Any]) -> bool:
    key = _key(collate, indexes)
    return is_default(collate) or _in_order[key % len(_in_order)] == key


def collate_and_check(collate: Any, indexes: Sequence[Any], samples: Any) -> Any:
    """Calls `collate`, and stores the answer for `is_in_order`."""
    fields: list[list[Any]] = []
    with contextlib.suppress(Exception):
        # Before the call, which may sort the list or take fields out of the samples.
        if type(samples) is list and len(samples) == len(indexes):
            fields = [[value for _, value in leaves_in("", sample)] for sample in samples]
    batch = collate(samples)
    with contextlib.suppress(Exception), internals.unrecorded(), np.errstate(all="ignore"):
        key = _key(collate, indexes)
        _in_order[key % len(_in_order)] = 0
        if fields and _shows_order(fields, batch):
            _in_order[key % len(_in_order)] = key
    return batch


def leaves_in(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The contents of a sample or a batch. It reads `vars`, so none of the program's code runs."""
    items: Any = None
    if isinstance(value, dict):
        items = list(dict.items(value))
    elif isinstance(value, list | tuple) and not _is_list_of_numbers(value):
        items = [(f"{name}.{at}", item) for at, item in enumerate(value[: _MAX_ITEMS + 1])]
    elif type(value).__dictoffset__ and not isinstance(
        value, (torch.Tensor, torch.nn.Module, type)
    ):
        items = list(vars(value).items())
    if not items or len(items) > _MAX_ITEMS or depth == _MAX_DEPTH:
        yield name, value
    for key, item in items[:_MAX_ITEMS] if items and depth < _MAX_DEPTH else ():
        yield from leaves_in(str(key), item, depth + 1)


def _key(collate: Any, indexes: Sequence[Any]) -> int:
    return hash((id(collate), *map(operator.index, indexes)))


def _shows_order(samples: list[list[Any]], batch: Any) -> bool:
    """Whether the fields that are found in their own rows tell all different samples apart.

    Samples ("ab", 0), ("c", 1), ("de", 1) may give token ids and the labels [0, 1, 1]. The labels
    are in place, but would be so too if the last two samples had been swapped. So the answer is no.
    With the labels [0, 1, 2] it is yes.
    """
    leaves = (leaf for _, leaf in leaves_in("", batch) if isinstance(leaf, torch.Tensor))
    arrays = [array for array in map(_as_array, leaves) if array is not None]
    evidence: list[tuple[bytes, ...]] = [()] * len(samples)
    for column in zip(*samples, strict=False):
        field = list(itertools.takewhile(lambda x: x is not None, map(_as_array, column)))
        if len(field) == len(samples) and (rows := _own_rows(field, arrays)):
            evidence = [(*earlier, row) for earlier, row in zip(evidence, rows, strict=True)]
            if len(set(evidence)) == len(samples):
                return True
    # Samples that are equal in every field may change places freely.
    first: dict[Any, Any] = {}
    contents = (list(map(_contents, sample)) for sample in samples)
    return all(first.setdefault(key, x) == x for key, x in zip(evidence, contents, strict=True))


def _own_rows(field: list[Any], arrays: list[Array]) -> list[bytes]:
    """If an array of the batch has each sample's value in its own rows: what it holds there."""
    for array in arrays:
        for axis in range(min(array.ndim, 2)):
            if array.shape[axis] == len(field):
                stacked = array.swapaxes(0, axis)
                stacked = stacked[:, None] if stacked.ndim == 1 else stacked
                # The padding may be at either end.
                for side in (1, -1):
                    pairs = zip(field, stacked, strict=True)
                    if all(_begin_alike(x[::side], row[::side]) for x, row in pairs):
                        return list(map(_excerpt, stacked))
        lengths = list(map(len, field))
        joined = array[0] if len(array) == 1 and array.ndim > field[0].ndim else array
        if len(joined) == sum(lengths):
            parts = np.split(joined, np.cumsum(lengths[:-1], dtype=int))
            if all(map(_begin_alike, field, parts)):
                # Runs of zeros match in any order, so their lengths are no evidence.
                return [_excerpt(part[: min(lengths)]) for part in parts]
    return []


def _begin_alike(a: Array, b: Array) -> bool:
    """Whether one is the other, padded or truncated."""
    if a.ndim != b.ndim:
        return False
    common = tuple(map(slice, map(min, a.shape, b.shape)))
    return _excerpt(a[common]) == _excerpt(b[common])


def _excerpt(array: Array) -> bytes:
    if array.size > _COMPARED_ELEMENTS:
        array = array.flat[:: array.size // _COMPARED_ELEMENTS + 1]
    return array.astype(np.float32).tobytes()


def _contents(value: Any) -> Any:
    """Equal for two fields only if they are equal."""
    if isinstance(value, str | bytes):
        return value
    array = _as_array(value)
    return id(value) if array is None else (array.shape, array.tobytes())


def _is_list_of_numbers(value: Any) -> bool:
    ends = value[:1] + value[-1:] if type(value) is list else ()
    return bool(ends) and all(isinstance(x, _NUMBERS) for x in ends)


def _as_array(value: Any) -> Array | None:
    """With at least one axis. None unless the value is made of real numbers."""
    if isinstance(value, torch.Tensor):
        if not tensors.is_plain(value) or value.is_complex():
            return None
        if not value.is_cpu and value.nbytes > _MAX_TRANSFERRED_BYTES:
            return None
        value = value.detach().cpu()
        # `Tensor.numpy` would forbid the program to resize the storage.
        value = np.from_dlpack(value.float() if value.dtype is torch.bfloat16 else value)
    elif not (isinstance(value, (np.ndarray, *_NUMBERS)) or _is_list_of_numbers(value)):
        return None
    array = np.atleast_1d(value)
    return array if array.dtype.kind in "biuf" else None
