"""Gathers and scatters. None raises: a bad index is clamped, filled in for, or dropped.

`jax.numpy` wraps negative indexes itself, with equations that come before these.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nanhunt.jax.lowering.context import Context
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.composites import clamp
from nanhunt.lowering.indexing import positions
from nanhunt.lowering.rules import Rules
from nanhunt.trace.dtypes import DType

rules = Rules()

_COMBINE = {"": "set", "-add": "sum", "-sub": "sum", "-mul": "prod", "-min": "min", "-max": "max"}


def _starts(indexes: Sym, axes: Sequence[int], batch_pairs: Any) -> dict[int, Sym]:
    """For each indexed axis of the operand, the positions at which the slices start."""
    starts = {axis: indexes.at(-1, number) for number, axis in enumerate(axes)}
    for axis, index_axis in batch_pairs:
        starts[axis] = positions(indexes, index_axis).squeeze(-1).broadcast(indexes.shape[:-1])
    return dict(sorted(starts.items()))


def _read_windows(x: Sym, starts: dict[int, Sym], sizes: Sequence[int], **policy: Any) -> Sym:
    """Reads a slice of `sizes` at each start. The result has the starts' axes, then `sizes`."""
    # A leading axis runs over the valid starts, so a bad index clamps or fills a whole slice.
    counts = [x.shape[axis] - sizes[axis] + 1 for axis in starts]
    windows = x.restride([*counts, *sizes], [*(x.strides[axis] for axis in starts), *x.strides])
    if not starts or all(sizes[axis] == 1 or x.shape[axis] == sizes[axis] for axis in starts):
        return p.gather(windows, list(starts.values()), **policy) if starts else windows
    return _read_elements(x, starts, sizes, **policy)


def _elements(
    x: Sym, starts: dict[int, Sym], sizes: Sequence[int], clamps: bool
) -> tuple[Sym, list[Sym], list[int]]:
    """`x` with the indexed axes first, an index for each element along them, and that order.

    Unless they are clamped, all the indexes of a window that does not fit are out of range.
    """
    indexes = []
    for number, (axis, start) in enumerate(starts.items()):
        index = start.reshape(start.shape + (1,) * len(starts))
        if sizes[axis] > 1:
            index, last = index.to(DType.INT64), x.shape[axis] - sizes[axis]
            within = x.body.iota(sizes[axis]).along(number, len(starts))
            fits = (index >= 0) & (index <= last)
            index = clamp(index, 0, last) + within if clamps else p.select(fits, index + within, -1)
        indexes.append(index)
    order = [*starts, *(axis for axis in range(x.ndim) if axis not in starts)]
    return x.permute(order), indexes, order


def _read_elements(x: Sym, starts: dict[int, Sym], sizes: Sequence[int], **policy: Any) -> Sym:
    """For slices that overlap. A view of all of them could take far more memory than `x`."""
    for axis in set(range(x.ndim)).difference(starts):
        x = x.slice(axis, 0, sizes[axis])
    moved, indexes, order = _elements(x, starts, sizes, policy["out_of_range"] == "clamp")
    read = p.gather(moved, indexes, **policy)
    batch = read.ndim - x.ndim
    return read.permute([*range(batch), *(batch + order.index(axis) for axis in range(x.ndim))])


def _write_windows(
    x: Sym, starts: dict[int, Sym], updates: Sym, combine: str, out_of_range: str
) -> Sym:
    """`updates` has the shape of the starts, followed by that of a window."""
    batch = updates.ndim - x.ndim
    sizes = updates.shape[batch:]
    zero = x.body.constant(0, DType.INT64, (1,) * batch)
    partial = {axis: zero for axis in range(x.ndim) if sizes[axis] != x.shape[axis]}
    moved, indexes, order = _elements(x, partial | starts, sizes, out_of_range == "clamp")
    if not indexes:
        # The window is all of `x`.
        moved, indexes = moved.unsqueeze(0), [zero.broadcast(updates.shape[:batch])]
    updates = updates.permute([*range(batch), *(batch + axis for axis in order)])
    written = p.scatter(moved, updates, indexes, combine, out_of_range=out_of_range)
    written = written.reshape([x.shape[axis] for axis in order])
    return written.unpermute(order)


@rules("gather")
def gather(eqn: Context, x: Sym, indexes: Sym) -> Sym:
    numbers, sizes = eqn.param("dimension_numbers"), eqn.param("slice_sizes")
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    policy: dict[str, Any] = {"out_of_range": "clamp", "labels": eqn.reads_labels or None}
    if eqn.param("mode").name == "FILL_OR_DROP":
        policy |= {"out_of_range": "fill", "value": np.asarray(eqn.param("fill_value")).item()}
    read = _read_windows(x, _starts(indexes, numbers.start_index_map, pairs), sizes, **policy)
    batch = indexes.shape[:-1]
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
    read = read.broadcast((*batch, *sizes)).reshape((*batch, *kept))
    places = [axis for axis in range(read.ndim) if axis not in numbers.offset_dims]
    places += numbers.offset_dims
    return read.unpermute(places)


@rules(*(f"scatter{suffix}" for suffix in _COMBINE))
def scatter(eqn: Context, x: Sym, indexes: Sym, updates: Sym) -> Sym:
    if eqn.name == "scatter" and eqn.param("update_jaxpr") is not None:
        raise BodyError("a scatter that applies a function")
    numbers = eqn.param("dimension_numbers")
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    starts = _starts(indexes, numbers.scatter_dims_to_operand_dims, pairs)
    within = list(numbers.update_window_dims)
    updates = updates.permute(
        [*(axis for axis in range(updates.ndim) if axis not in within), *within]
    )
    inserted = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    given = iter(updates.shape[indexes.ndim - 1 :])
    sizes = [1 if axis in inserted else next(given) for axis in range(x.ndim)]
    updates = updates.reshape((*indexes.shape[:-1], *sizes))
    combine = _COMBINE[eqn.name.removeprefix("scatter")]
    if x.dtype is DType.BOOL:
        combine = {"sum": "max", "prod": "min"}.get(combine, combine)
    out_of_range = "clamp" if eqn.param("mode").name == "CLIP" else "drop"
    updates = -updates if eqn.name == "scatter-sub" else updates
    return _write_windows(x, starts, updates, combine, out_of_range)


def _moving(x: Sym, starts: Sequence[Sym], sizes: Sequence[int]) -> dict[int, Sym]:
    return {axis: start for axis, start in enumerate(starts) if sizes[axis] != x.shape[axis]}


@rules("dynamic_slice")
def dynamic_slice(eqn: Context, x: Sym, *starts: Sym) -> Sym:
    return _read_windows(x, _moving(x, starts, eqn.shape), eqn.shape, out_of_range="clamp")


@rules("dynamic_update_slice")
def dynamic_update_slice(eqn: Context, x: Sym, update: Sym, *starts: Sym) -> Sym:
    moving = _moving(x, starts, update.shape)
    return _write_windows(x, moving, update, "set", "clamp") if moving else update
