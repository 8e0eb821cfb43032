"""Tells which of a step's leaves a DataLoader made, and of which samples."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from nanhunt.torch.core import loaders, tensors
from nanhunt.torch.core.loaders import Field, LoadedBatch
from nanhunt.torch.core.log import Ref
from nanhunt.trace.graph import Samples

# A shorter or constant excerpt could match a tensor that no loader made.
_MIN_DISTINCTIVE_ELEMENTS = 4


class BatchTensor(NamedTuple):
    name: str
    ref: Ref
    axis: int = 0
    is_guess: bool = False
    samples: Samples | None = None


def with_samples(found: list[BatchTensor], others: Iterable[Ref]) -> list[BatchTensor]:
    """Adds sample ids to the batch tensors that match a recently loaded batch.

    `found` is the batch as far as it is known. Of the leaves in `others`, those that match are
    added to it.
    """
    known = {entry.ref: entry for entry in found}
    recent = list(loaders.recent)
    matches = {ref: _matches(ref, recent) for ref in dict.fromkeys((*known, *others))}
    used = {
        each[0][0].ids: each[0][0]
        for each in matches.values()
        if len({loaded.ids for loaded, _ in each}) == 1 and _is_distinctive(each[0][1])
    }
    loaded_leaves: dict[Ref, BatchTensor] = {}
    source_of: dict[Ref, LoadedBatch] = {}
    for ref, each in matches.items():
        sources = {loaded.ids: (loaded, field) for loaded, field in each if loaded.ids in used}
        if len(sources) != 1:
            continue
        ((loaded, field),) = sources.values()
        entry, division = known.get(ref), _divide(loaded, field.name, field.shape)
        if division is not None and (entry or _is_distinctive(field) or _is_bad(field)):
            name = entry.name if entry and entry.name != "batch" else field.name
            loaded_leaves[ref] = BatchTensor(name, ref, division[0], False, division[1])
            source_of[ref] = used[loaded.ids]
    values = {ref.value for ref in loaded_leaves}
    rest = []
    for call in _by_call(found):
        # A tensor that matches nothing may be computed from the batch that was passed with it.
        beside = {source_of[x.ref] for x in call if x.ref in source_of}
        beside = beside or {x for x in source_of.values() if call[0].is_guess}
        for entry in call:
            if not (entry.ref in loaded_leaves or (entry.is_guess and entry.ref.value in values)):
                rest.append(_as_derived(entry, *beside) if len(beside) == 1 else entry)
    return [*loaded_leaves.values(), *rest]


def _by_call(found: list[BatchTensor]) -> list[list[BatchTensor]]:
    """Groups the tensors by call. In an accumulated step, a name repeats with each batch."""
    calls: list[list[BatchTensor]] = []
    for entry in found:
        if not calls or any(entry.name == other.name for other in calls[-1]):
            calls.append([])
        calls[-1].append(entry)
    return calls


def _as_derived(entry: BatchTensor, loaded: LoadedBatch) -> BatchTensor:
    division = _divide(loaded, entry.name, entry.ref.layout.shape)
    if division is None or not (division[1].rows or _is_rescaled_field(entry, loaded)):
        return entry
    return entry._replace(axis=division[0], samples=division[1])


def _is_rescaled_field(entry: BatchTensor, loaded: LoadedBatch) -> bool:
    """Whether it rises and falls with a field of the batch, element by element.

    That holds after `x / 255`, a reshape, or a normalisation of each channel, and not after a
    permutation of the rows.
    """
    layout, contents = entry.ref.layout, entry.ref.value.contents
    if contents is None or layout.shape[entry.axis] != len(loaded.ids) or layout.dtype.is_complex:
        return False
    derived = loaders.excerpt_of(tensors.view_of(contents, layout)).tolist()
    positions = loaders.excerpt_positions(layout.size, torch.device("cpu")).tolist()
    for field in loaded.fields:
        if math.prod(field.shape) == layout.size and not field.excerpt.is_complex():
            count, size = (*field.shape, 1)[1], math.prod(field.shape[2:])
            for channels in ([0] * len(positions), [at // size % count for at in positions]):
                if _is_monotonic(channels, field.excerpt.tolist(), derived):
                    return True
    return False


def _is_monotonic(channels: list[int], xs: list[float], ys: list[float]) -> bool:
    """Whether y is a rising function of x in each channel, with enough points to show it."""
    points = sorted(p for p in zip(channels, xs, ys, strict=True) if math.isfinite(p[1] + p[2]))
    steps = [(b[1] - a[1], b[2] - a[2]) for a, b in itertools.pairwise(points) if a[0] == b[0]]
    is_enough = 2 * len(steps) >= len(xs) and any(dy > 0 for _, dy in steps)
    return is_enough and all(dy >= 0 if dx else dy == 0 for dx, dy in steps)


def _matches(ref: Ref, recent: list[LoadedBatch]) -> list[tuple[LoadedBatch, Field]]:
    shape, contents = ref.layout.shape, ref.value.contents
    alike = [(x, field) for x in recent for field in x.fields if field.shape == shape]
    if not alike or contents is None:
        return []
    excerpt = loaders.excerpt_of(tensors.view_of(contents, ref.layout)).cpu()
    return [
        (loaded, field)
        for loaded, field in alike
        if torch.allclose(excerpt, field.excerpt.to(excerpt), rtol=0, atol=0, equal_nan=True)
        and (excerpt.is_floating_point() or not field.excerpt.is_floating_point())
    ]


def _is_distinctive(field: Field) -> bool:
    return len(field.excerpt) >= _MIN_DISTINCTIVE_ELEMENTS and bool(
        (field.excerpt != field.excerpt[0]).any()
    )


def _is_bad(field: Field) -> bool:
    return not bool(field.excerpt.isfinite().all())


def _divide(loaded: LoadedBatch, name: str, shape: tuple[int, ...]) -> tuple[int, Samples] | None:
    """The axis along which the samples were joined, and the rows that each takes there.

    For 3 samples, the shape (3, 8) gives axis 0 and one row each. The shape (9, 8), in a batch that
    also has the offsets [0, 2, 5, 9], gives axis 0 and the rows (2, 3, 4).
    """
    size, dense = len(loaded.ids), Samples(loaded.ids)
    divisions = _divisions(loaded, shape)
    # A batch of graphs keeps each tensor's offsets under that tensor's name.
    own = {
        (axis, rows)
        for table, axis, rows in divisions
        if table == name and len(rows) != shape[axis]
    }
    if not own and shape[:1] == (size,):
        return 0, dense
    fitting = own or {(axis, rows) for _, axis, rows in divisions if shape[1:2] != (size,)}
    if len(fitting) == 1:
        ((axis, rows),) = fitting
        return axis, Samples(loaded.ids, rows)
    if shape[1:2] == (size,):
        return 1, dense
    # No axis fits. If no other field has a row for each sample either, samples were dropped or
    # repeated.
    has_samples = shape and any(field.shape[0] == size for field in loaded.fields)
    return (0, dense) if has_samples else None


def _divisions(
    loaded: LoadedBatch, shape: tuple[int, ...]
) -> list[tuple[str, int, tuple[int, ...]]]:
    found = []
    for name, table in loaded.tables:
        is_offsets = len(table) > len(loaded.ids)
        rows = tuple((table.diff() if is_offsets else table).tolist())
        # Counts with a zero among them are more likely to be labels.
        if (table[0] == 0 and min(rows) >= 0) if is_offsets else min(rows) > 0:
            found += [
                (name, axis, rows) for axis in range(len(shape[:2])) if shape[axis] == sum(rows)
            ][:1]
    return found
