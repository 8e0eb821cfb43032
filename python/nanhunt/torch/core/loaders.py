"""Remembers which samples a DataLoader has put into its last batches.

A batch is known again by a few of its elements, so it may be copied to a device, and is not held.
"""

import contextlib
import functools
import itertools
import operator
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset, default_collate

from nanhunt.torch import internals
from nanhunt.torch.core import collation, tensors

_EXCERPT_ELEMENTS = 256
_MAX_DEPTH = 4
_MAX_ITEMS = 64


class Field(NamedTuple):
    """One tensor of a batch."""

    name: str
    shape: tuple[int, ...]
    excerpt: torch.Tensor


@dataclass(eq=False)
class LoadedBatch:
    ids: tuple[int, ...]
    fields: list[Field] = field(default_factory=list)
    # The integers that may say how many rows each sample takes: offsets, or counts.
    tables: list[tuple[str, torch.Tensor]] = field(default_factory=list)


# A trainer loads all the batches of an accumulated update before it runs the first.
recent: deque[LoadedBatch] = deque(maxlen=256)
# For each iterator, the indexes of the batches that it has asked for, by their numbers.
_requested: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def excerpt_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.take(_spread(tensor.numel(), tensor.device))


@functools.lru_cache(maxsize=64)
def _spread(size: int, device: torch.device) -> torch.Tensor:
    count = min(size, _EXCERPT_ELEMENTS)
    return torch.arange(count, device=device) * (size - 1) // max(count - 1, 1)


@functools.cache
def follow_loaders() -> None:
    """The wrappers stay in place."""
    if not internals.names.has(internals.SAMPLES):
        return
    assert internals.NEXT_INDEX is not None
    owner, name = internals.NEXT_INDEX
    next_index, next_batch = getattr(owner, name), owner.__next__
    make_fetcher = internals.Fetcher.__init__

    @functools.wraps(next_index)
    def request(iterator: Any) -> Any:
        index = next_index(iterator)
        with contextlib.suppress(Exception):
            _requested.setdefault(iterator, {})[internals.batches_sent(iterator)] = index
        return index

    @functools.wraps(next_batch)
    def deliver(iterator: Any) -> Any:
        batch = next_batch(iterator)
        # Samples that have no integer indexes, as a stream's, go without ids.
        with contextlib.suppress(Exception), internals.unrecorded():
            _note(iterator, batch)
        return batch

    @functools.wraps(make_fetcher)
    def compare(fetcher: Any, *args: Any, **kwargs: Any) -> None:
        make_fetcher(fetcher, *args, **kwargs)
        with contextlib.suppress(AttributeError):
            if fetcher.auto_collation and fetcher.collate_fn is not default_collate:
                fetcher.collate_fn = collation.Compared(fetcher.collate_fn)

    for attribute, wrapper in ((name, request), ("__next__", deliver)):
        internals.never_compile(wrapper)
        setattr(owner, attribute, wrapper)
    internals.Fetcher.__init__ = compare


def _note(iterator: Any, batch: Any) -> None:
    if not internals.loads_in_order(iterator):
        _requested.pop(iterator)
        return
    index = _requested[iterator].pop(internals.batches_received(iterator) - 1)
    if collation.may_reorder(internals.collate_of(iterator)):
        return
    ids, dataset = tuple(map(operator.index, index)), internals.dataset_of(iterator)
    while isinstance(dataset, Subset):
        ids, dataset = tuple(int(dataset.indices[x]) for x in ids), dataset.dataset
    loaded, size = LoadedBatch(ids), len(ids)
    for name, tensor in _tensors_in("batch", batch, 0):
        loaded.fields.append(Field(name, tuple(tensor.shape), excerpt_of(tensor)))
        if tensor.ndim != 1 or tensor.dtype not in (torch.int64, torch.int32) or not tensor.is_cpu:
            continue
        if len(tensor) in (size, size + 1):
            loaded.tables.append((name, tensor.clone()))
        elif tensor[0] == 0 and tensor[-1] == size - 1 and (tensor.diff() >= 0).all():
            # It gives each row's sample.
            loaded.tables.append((name, tensor.bincount()))
    recent.append(loaded)


def _tensors_in(name: str, value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    """It goes by `vars`, so that none of the program's code runs."""
    items: Any = ()
    if isinstance(value, torch.Tensor):
        if value.ndim and value.numel() and tensors.is_plain(value):
            yield name, value
    elif isinstance(value, dict):
        items = dict.items(value)
    elif isinstance(value, list | tuple):
        items = ((f"{name}.{position}", item) for position, item in enumerate(value))
    elif type(value).__dictoffset__ and not isinstance(value, torch.nn.Module | type):
        items = vars(value).items()
    for key, item in itertools.islice(items, _MAX_ITEMS if depth < _MAX_DEPTH else 0):
        yield from _tensors_in(str(key), item, depth + 1)
