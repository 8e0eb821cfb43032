"""Remembers which samples a DataLoader has put into its last batches.

A batch is recognised by an excerpt of its elements. So the program may copy it to a device, and its
memory is not held.
"""

import contextlib
import functools
import operator
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset

from nanhunt.torch import internals
from nanhunt.torch.core import collation, tensors

_EXCERPT_ELEMENTS = 256


class Field(NamedTuple):
    """One tensor of a batch."""

    name: str
    shape: tuple[int, ...]
    excerpt: torch.Tensor


@dataclass(eq=False)
class LoadedBatch:
    """The data set's indexes of a batch's samples, and what it takes to recognise the batch."""

    ids: tuple[int, ...]
    fields: list[Field] = field(default_factory=list)
    # Integer fields that may give the number of rows of each sample, as offsets or counts.
    tables: list[tuple[str, torch.Tensor]] = field(default_factory=list)


# A trainer loads all the batches of an accumulated update before it runs the first.
recent: deque[LoadedBatch] = deque(maxlen=256)
# For each iterator, the indexes of the batches that it has asked for, by their numbers.
_requested: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def excerpt_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.take(excerpt_positions(tensor.numel(), tensor.device))


@functools.lru_cache(maxsize=64)
def excerpt_positions(size: int, device: torch.device) -> torch.Tensor:
    count = min(size, _EXCERPT_ELEMENTS)
    return torch.arange(count, device=device) * (size - 1) // max(count - 1, 1)


@functools.cache
def follow_loaders() -> None:
    """Wraps the DataLoader's iterator and fetcher, for the rest of the process."""
    if not internals.names.has(internals.SAMPLES):
        return
    assert internals.NEXT_INDEX is not None and internals.FETCH is not None
    owner, name = internals.NEXT_INDEX
    next_index, next_batch = getattr(owner, name), owner.__next__
    fetch = getattr(*internals.FETCH)

    @functools.wraps(next_index)
    def request(iterator: Any) -> Any:
        index = next_index(iterator)
        with contextlib.suppress(Exception):
            _requested.setdefault(iterator, {})[internals.batches_sent(iterator)] = index
        return index

    @functools.wraps(next_batch)
    def deliver(iterator: Any) -> Any:
        batch = next_batch(iterator)
        # Samples without integer indexes, as those of an IterableDataset, get no ids.
        with contextlib.suppress(Exception), internals.unrecorded():
            _note(iterator, batch)
        return batch

    @functools.wraps(fetch)
    def fetch_and_check(fetcher: Any, indexes: Any) -> Any:
        collate = getattr(fetcher, "collate_fn", None)
        if collate is None or collation.is_default(collate):
            return fetch(fetcher, indexes)
        fetcher.collate_fn = functools.partial(collation.collate_and_check, collate, indexes)
        try:
            return fetch(fetcher, indexes)
        finally:
            fetcher.collate_fn = collate

    for attribute, wrapper in (
        (internals.NEXT_INDEX, request),
        ((owner, "__next__"), deliver),
        (internals.FETCH, fetch_and_check),
    ):
        internals.never_compile(wrapper)
        setattr(*attribute, wrapper)


def _note(iterator: Any, batch: Any) -> None:
    if not internals.loads_in_order(iterator):
        _requested.pop(iterator)
        return
    index = _requested[iterator].pop(internals.batches_received(iterator) - 1)
    if not collation.is_in_order(internals.collate_of(iterator), index):
        return
    ids, dataset = tuple(map(operator.index, index)), internals.dataset_of(iterator)
    while isinstance(dataset, Subset):
        ids, dataset = tuple(int(dataset.indices[x]) for x in ids), dataset.dataset
    loaded, size = LoadedBatch(ids), len(ids)
    for name, tensor in _tensors_in(batch):
        loaded.fields.append(Field(name, tuple(tensor.shape), excerpt_of(tensor)))
        if tensor.ndim != 1 or tensor.dtype not in (torch.int64, torch.int32) or not tensor.is_cpu:
            continue
        if len(tensor) in (size, size + 1):
            loaded.tables.append((name, tensor.clone()))
        elif tensor[0] == 0 and tensor[-1] == size - 1 and (tensor.diff() >= 0).all():
            # It gives the sample of each row, as `batch` does in PyTorch Geometric.
            loaded.tables.append((name, tensor.bincount()))
    recent.append(loaded)


def _tensors_in(batch: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, x in collation.leaves_in("batch", batch):
        if isinstance(x, torch.Tensor) and x.ndim and x.numel() and tensors.is_plain(x):
            yield name, x
