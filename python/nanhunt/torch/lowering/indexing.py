"""Gathers, scatters, masks and embeddings."""

from collections.abc import Sequence
from typing import Any

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Operand, Scalar, Sym
from nanhunt.lowering.indexing import put, put_along_axis, take, take_along_axis, unravel
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context, as_type, at_least_1d
from nanhunt.trace.dtypes import DType

rules = Rules()

_COMBINE = {
    None: "set",
    "add": "sum",
    "sum": "sum",
    "mean": "sum",
    "multiply": "prod",
    "prod": "prod",
    "amax": "max",
    "amin": "min",
}


@rules("embedding")
def embedding(op: Context, weight: Sym, indices: Sym, *options: Any) -> Sym:
    return p.gather(weight, [indices])


@rules("embedding_dense_backward")
def embedding_backward(
    op: Context, grad: Sym, indices: Sym, rows: int, padding_index: int, by_frequency: bool
) -> Sym:
    grad = grad.widen()
    if by_frequency:
        frequency = p.scatter(grad.full(0, [rows]), 1, [indices], "sum")
        grad = grad / p.gather(frequency, [indices]).unsqueeze(-1)
    if padding_index >= 0:
        grad = p.select(p.eq(indices, padding_index).unsqueeze(-1), 0, grad)
    return p.scatter(grad.full(0, [rows, grad.shape[-1]]), grad, [indices], "sum")


@rules("index_select")
def index_select(op: Context, x: Sym, dim: int, index: Sym) -> Sym:
    taken = take(at_least_1d(x), dim, index.flatten())
    return taken if x.ndim else taken.reshape([])


@rules("gather")
def gather(op: Context, x: Sym, dim: int, index: Sym, sparse_grad: bool = False) -> Sym:
    if index.size == 0:
        return x.full(0, index.shape)
    return take_along_axis(at_least_1d(x), dim, at_least_1d(index)).reshape(index.shape)


@rules("take")
def take_flat(op: Context, x: Sym, index: Sym) -> Sym:
    return p.gather(x.flatten(), [index], wrap=True)


@rules("put")
def put_flat(op: Context, x: Sym, index: Sym, source: Sym, accumulate: bool = False) -> Sym:
    combine = "sum" if accumulate else "set"
    return _put_slices(x.flatten(), 0, index, source.flatten(), combine, wrap=True).reshape(x.shape)


@rules("scatter")
def scatter(
    op: Context, x: Sym, dim: int, index: Sym, source: Operand, reduce: str | None = None
) -> Sym:
    if index.size == 0:
        return x
    index = at_least_1d(index)
    updates = as_type(op, source, x.dtype)
    for axis in range(updates.ndim):
        updates = updates.slice(axis, 0, index.shape[axis])
    return put_along_axis(at_least_1d(x), dim, index, updates, _COMBINE[reduce]).reshape(x.shape)


@rules("scatter_add")
def scatter_add(op: Context, x: Sym, dim: int, index: Sym, source: Sym) -> Sym:
    return scatter(op, x, dim, index, source, "sum")


@rules("scatter_reduce")
def scatter_reduce(
    op: Context, x: Sym, dim: int, index: Sym, source: Sym, reduce: str, include_self: bool = True
) -> Sym:
    if not include_self:
        # A maximum or minimum can start from any one of the new values.
        neutral = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, source)
        x = scatter(op, x, dim, index, neutral)
    combined = scatter(op, x, dim, index, source, reduce)
    if reduce != "mean":
        return combined
    if not x.dtype.is_inexact:
        raise BodyError("the mean of integers is not lowered")
    counts = scatter(op, x.full(int(include_self), x.shape), dim, index, 1, "sum")
    return combined / p.maximum(counts, 1)


def _put_slices(x: Sym, dim: int, index: Sym, source: Sym, combine: str, **policy: Any) -> Sym:
    return put(at_least_1d(x), dim, index.flatten(), source, combine, **policy).reshape(x.shape)


@rules("index_add")
def index_add(op: Context, x: Sym, dim: int, index: Sym, source: Sym, alpha: Scalar = 1) -> Sym:
    return _put_slices(x, dim, index, c.scaled(source, alpha), "sum")


@rules("index_reduce")
def index_reduce(
    op: Context, x: Sym, dim: int, index: Sym, source: Sym, reduce: str, include_self: bool = True
) -> Sym:
    source = at_least_1d(source)
    spread = index.flatten().along(dim, source.ndim).broadcast(source.shape)
    return scatter_reduce(op, x, dim, spread, source, reduce, include_self)


@rules("index_copy")
def index_copy(op: Context, x: Sym, dim: int, index: Sym, source: Sym) -> Sym:
    return _put_slices(x, dim, index, source, "set")


@rules("index_fill")
def index_fill(op: Context, x: Sym, dim: int, index: Sym, value: Operand) -> Sym:
    return _put_slices(x, dim, index, as_type(op, value, x.dtype), "set", wrap=True)


def _is_mask(index: Sym) -> bool:
    return index.dtype in (DType.BOOL, DType.UINT8)


class _Indexing:
    """`x[indices]` as a gather on leading axes, by NumPy's rules for where the axes go."""

    def __init__(self, op: Context, x: Sym, indices: Sequence[Sym | None]) -> None:
        expanded: list[Sym | None] = []
        for index in indices:
            if index is not None and _is_mask(index):
                expanded += unravel(p.nonzero(c.truth(index), op.true_counts[index]), index.shape)
            else:
                expanded.append(index)
        axes = [axis for axis, index in enumerate(expanded) if index is not None]
        self.indexes = [index for index in expanded if index is not None]
        self.order = axes + [axis for axis in range(x.ndim) if axis not in axes]
        self.gathered = p.gather(x.permute(self.order), self.indexes, wrap=True)
        # The axes of the indexes stay in place if the indexed axes are adjacent, and else go first.
        index_rank = self.gathered.ndim - (x.ndim - len(axes))
        place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        self.result_order = list(range(index_rank, self.gathered.ndim))
        self.result_order[place:place] = range(index_rank)


@rules("index", "_unsafe_index")
def index(op: Context, x: Sym, indices: Sequence[Sym | None]) -> Sym:
    indexing = _Indexing(op, x, indices)
    return indexing.gathered.permute(indexing.result_order)


@rules("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(
    op: Context,
    x: Sym,
    indices: Sequence[Sym | None],
    values: Sym,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Sym:
    values = values.to(x.dtype)
    *skipped, last = indices
    if last is not None and _is_mask(last) and values.size == 1 and not any(skipped):
        trailing = x.ndim - len(skipped) - last.ndim
        mask, value = c.truth(last).reshape(last.shape + (1,) * trailing), values.reshape([])
        return p.select(mask, x + value if accumulate else value, x)
    indexing = _Indexing(op, x, indices)
    shape = indexing.gathered.permute(indexing.result_order).shape
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :])
    updates = values.broadcast(shape).unpermute(indexing.result_order)
    combine = "sum" if accumulate else "set"
    scattered = p.scatter(x.permute(indexing.order), updates, indexing.indexes, combine, wrap=True)
    return scattered.unpermute(indexing.order)


@rules("nonzero")
def nonzero(op: Context, x: Sym) -> Sym:
    flat = p.nonzero(c.truth(x), op.result.shape[0])
    return p.concat([coordinate.unsqueeze(1) for coordinate in unravel(flat, x.shape)], 1)


@rules("nonzero_static")
def nonzero_static(op: Context, x: Sym, size: int, fill_value: int = -1) -> Sym:
    flat = op.body.constant(-1, DType.INT64, [size])
    if size == 0 or x.size == 0 or x.ndim == 0:
        return flat.full(fill_value, op.result.shape)
    chosen = c.truth(x).flatten()
    ranks = p.select(chosen, p.scan(chosen.to(DType.INT64), "sum", 0) - 1, size)
    flat = p.scatter(flat, op.body.iota(x.size), [ranks], "set", out_of_range="drop").unsqueeze(1)
    return p.select(flat < 0, fill_value, p.concat(unravel(flat, x.shape), 1))


@rules("masked_select")
def masked_select(op: Context, x: Sym, mask: Sym) -> Sym:
    shape = p.select(mask, x, x).shape
    places = p.nonzero(mask.broadcast(shape), op.result.shape[0])
    return p.gather(x.broadcast(shape).flatten(), [places])


@rules("masked_scatter")
def masked_scatter(op: Context, x: Sym, mask: Sym, source: Sym) -> Sym:
    if source.size == 0:
        return x
    shape = p.select(mask, x, x).shape
    rank = p.scan(mask.broadcast(shape).flatten().to(DType.INT64), "sum", 0) - 1
    return p.select(mask, p.gather(source.flatten(), [p.maximum(rank, 0)]).reshape(shape), x)


@rules("masked_scatter_backward")
def masked_scatter_backward(op: Context, grad: Sym, mask: Sym, sizes: Sequence[int]) -> Sym:
    zeros, mask = grad.full(0, sizes).flatten(), mask.broadcast(grad.shape).flatten()
    places = p.select(mask, p.scan(mask.to(DType.INT64), "sum", 0) - 1, zeros.size)
    return p.scatter(zeros, grad.flatten(), [places], "set", out_of_range="drop").reshape(sizes)


@rules("bincount")
def bincount(op: Context, x: Sym, weights: Sym | None = None, minlength: int = 0) -> Sym:
    dtype, shape = op.result
    updates = as_type(op, 1 if weights is None else weights, dtype)
    return p.scatter(op.body.constant(0, dtype, shape), updates, [x], "sum")


@rules("repeat_interleave")
def repeat_interleave(op: Context, repeats: Sym, output_size: int | None = None) -> Sym:
    dtype, (size,) = op.result
    ends = p.scan(repeats, "sum", 0)
    marks = p.scatter(repeats.full(0, [size]), 1, [ends], "sum", out_of_range="drop")
    return p.scan(marks, "sum", 0).to(dtype)


@rules("histc")
def histc(op: Context, x: Sym, bins: int = 100, min: float = 0, max: float = 0) -> Sym:
    if not min < max:
        raise BodyError("a range that comes from the data is not lowered")
    x = x.flatten().widen() if x.dtype.is_float else x.flatten().to(DType.FLOAT64)
    is_counted = (x >= min) & (x <= max)
    places = p.select(is_counted, (x - min) * bins / (max - min), 0).to(DType.INT64)
    counts = op.body.constant(0, op.result.dtype, [bins])
    return p.scatter(counts, is_counted.to(counts.dtype), [c.clamp(places, 0, bins - 1)], "sum")
