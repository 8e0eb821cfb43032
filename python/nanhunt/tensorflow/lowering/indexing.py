"""Gathers, scatters, and other ops that place elements by the values of a tensor."""

import functools

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.indexing import positions, take, unravel
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow.lowering.context import Context
from nanhunt.trace.dtypes import DType

rules = Rules()

_COMBINES = {"Update": "set", "Add": "sum", "Sub": "sum", "Mul": "prod", "Max": "max", "Min": "min"}


@rules("Gather", "GatherV2", "ResourceGather")
def gather(op: Context, x: Sym, index: Sym, axis: Sym | None = None) -> Sym:
    shared = op.attrs.get("batch_dims") or 0
    shared += index.ndim if shared < 0 else 0
    along = shared if axis is None else x.axis(op.integer(axis))
    if shared == 0:
        return take(x, along, index, **op.gather_policy)
    indexes = [*(positions(index, batch_axis) for batch_axis in range(shared)), index]
    taken = p.gather(x.move_axis(along, shared), indexes, **op.gather_policy)
    between = range(index.ndim, index.ndim + along - shared)
    order = [*range(shared), *between, *range(shared, index.ndim), *range(between.stop, taken.ndim)]
    return taken.permute(order)


def _coordinates(index: Sym) -> list[Sym]:
    return [index.at(-1, axis) for axis in range(index.shape[-1])]


@rules("GatherNd", "ResourceGatherNd")
def gather_nd(op: Context, x: Sym, index: Sym) -> Sym:
    if index.shape[-1] == 0:
        return x.broadcast(op.shape)
    ignores = op.text("bad_indices_policy") == "IGNORE"
    policy = {"out_of_range": "fill", "value": 0} if ignores else op.gather_policy
    return p.gather(x, _coordinates(index), **policy)


def _scatter(name: str, op: Context, x: Sym, indexes: list[Sym], updates: Sym) -> Sym:
    ignores = op.text("bad_indices_policy") == "IGNORE"
    policy = {"out_of_range": "drop"} if ignores else op.scatter_policy
    return p.scatter(x, -updates if name == "Sub" else updates, indexes, _COMBINES[name], **policy)


def _scatter_rows(name: str, op: Context, x: Sym, index: Sym, updates: Sym) -> Sym:
    return _scatter(name, op, x, [index], updates)


def _scatter_nd(name: str, op: Context, x: Sym, index: Sym, updates: Sym) -> Sym:
    return _scatter(
        name, op, x, _coordinates(index.unsqueeze(1) if index.ndim == 1 else index), updates
    )


for _name in _COMBINES:
    rules[f"ResourceScatter{_name}"] = functools.partial(_scatter_rows, _name)
    if _name != "Mul":
        rules(f"TensorScatter{_name}", f"ResourceScatterNd{_name}")(
            functools.partial(_scatter_nd, _name)
        )


@rules("ScatterNd")
def scatter_nd(op: Context, index: Sym, updates: Sym, shape: Sym) -> Sym:
    zeros = updates.full(0, op.integers(shape))
    if updates.dtype is DType.BOOL:
        return _scatter_nd("Max", op, zeros, index, updates)
    return _scatter_nd("Add", op, zeros, index, updates)


@rules("SparseToDense")
def sparse_to_dense(op: Context, index: Sym, shape: Sym, values: Sym, rest: Sym) -> Sym:
    index = index if index.ndim == 2 else index.reshape([index.size, 1])
    return _scatter_nd("Update", op, rest.broadcast(op.integers(shape)), index, values)


@rules("SparseTensorDenseAdd")
def sparse_dense_add(op: Context, index: Sym, values: Sym, _shape: Sym, dense: Sym) -> Sym:
    return _scatter_nd("Add", op, dense, index, values)


@rules("Where")
def where(op: Context, mask: Sym) -> Sym:
    count, rank = op.shape
    if count == 0 or rank == 0:
        if rank:
            # The result has no room for an element, so a what-if that selects one must stop.
            p.check(p.eq(mask, 0), "the recording selected no element")
        return op.body.constant(0, *op.result)
    found = p.nonzero(c.truth(mask), count)
    return p.concat([axis.unsqueeze(1) for axis in unravel(found, mask.shape)], 1)


@rules("DynamicPartition")
def dynamic_partition(op: Context, x: Sym, partitions: Sym) -> list[Sym]:
    rows = x.reshape((partitions.size, *x.shape[partitions.ndim :]))
    return [
        p.gather(rows, [p.nonzero(p.eq(partitions, number), result.shape[0])])
        for number, result in enumerate(op.results)
    ]


@rules("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(op: Context, *inputs: Sym) -> Sym:
    half = len(inputs) // 2
    merged = op.body.constant(0, *op.result)
    for index, part in zip(inputs[:half], inputs[half:], strict=True):
        merged = p.scatter(merged, part, [index], "set")
    return merged


@rules("InvertPermutation")
def invert_permutation(op: Context, order: Sym) -> Sym:
    return p.argsort(order, 0)


@rules("Unique", "UniqueWithCounts")
def unique(op: Context, x: Sym) -> list[Sym]:
    """The values in the order of their first appearance, and which of them each element is."""
    own = op.body.iota(x.size)
    order = p.argsort(x, 0)
    ordered = p.gather(x, [order])
    starts_run = p.pad(
        p.ne(ordered.slice(0, 1, None), ordered.slice(0, 0, -1)), True, [min(x.size, 1)], [0]
    )
    # The sort is stable, so each run of equal values starts with its first appearance.
    run_starts = p.scan(p.select(starts_run, own, 0), "max", 0)
    first = p.scatter(own, p.gather(order, [run_starts]), [order], "set")
    is_first = p.eq(first, own)
    numbers = p.gather(p.scan(is_first.to(DType.INT64), "sum", 0) - 1, [first])
    results = [p.gather(x, [p.nonzero(is_first, op.shape[0])]), numbers]
    counts = p.scatter(numbers.full(0, op.shape[:1]), 1, [numbers], "sum")
    return [*results, counts][: len(op.results)]


@rules("ListDiff")
def list_difference(op: Context, x: Sym, removed: Sym) -> tuple[Sym, Sym]:
    kept = p.nonzero(p.reduce(p.ne(x.unsqueeze(1), removed), "min", [1]), op.shape[0])
    return p.gather(x, [kept]), kept


@rules("Bincount", "DenseBincount")
def bincount(op: Context, x: Sym, size: Sym, weights: Sym) -> Sym:
    """Values beyond the size are left out by design, so they go to a bin that is cut off."""
    bins = op.integer(size)
    indexes = [p.minimum(x, bins)]
    if "binary_output" in op.attrs and x.ndim == 2:
        indexes.insert(0, positions(x, 0))
    counts = weights.full(0, (*x.shape[: len(indexes) - 1], bins + 1))
    combine = "set" if op.flag("binary_output") else "sum"
    amounts = weights if weights.size and combine == "sum" else 1
    return p.scatter(counts, amounts, indexes, combine).slice(-1, 0, bins)
