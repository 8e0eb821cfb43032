"""Reductions over segments of the first axis."""

import functools

import numpy as np

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow.lowering.context import Context
from nanhunt.tensorflow.lowering.indexing import unique
from nanhunt.trace.dtypes import DType

rules = Rules()


def neutral_of(combine: str, dtype: DType) -> float:
    """What an empty segment gives. For a maximum it is the lowest finite number, not -Inf."""
    if combine in ("sum", "prod"):
        return int(combine == "prod")
    if dtype.is_integer:
        limits = np.iinfo(dtype.value)
        return limits.min if combine == "max" else limits.max
    largest = c.LARGEST_FINITE[dtype]
    return -largest if combine == "max" else largest


def _per_row(vector: Sym, rows: Sym) -> Sym:
    return vector.reshape(vector.shape + (1,) * (rows.ndim - vector.ndim))


def _sizes(ids: Sym, count: int, dtype: DType) -> Sym:
    return p.scatter(ids.body.constant(0, dtype, [count]), 1, [ids], "sum")


def _unsorted(combine: str, op: Context, x: Sym, ids: Sym, count: Sym) -> Sym:
    neutral = neutral_of(combine, x.dtype)
    start = x.full(neutral, (op.integer(count), *x.shape[ids.ndim :]))
    if start.size == 0:
        return start
    # A negative id is the documented way to leave a row out.
    kept = p.select(_per_row(ids < 0, x), neutral, x)
    return p.scatter(start, kept, [p.maximum(ids, 0)], combine, **op.scatter_policy)


def _sorted(combine: str, op: Context, x: Sym, ids: Sym, _count: Sym | None = None) -> Sym:
    if combine in ("sum", "prod"):
        return p.scatter(x.full(int(combine == "prod"), op.shape), x, [ids], combine)
    extremes = p.scatter(p.scatter(x.full(0, op.shape), x, [ids], "set"), x, [ids], combine)
    if _count is None:
        return extremes
    is_empty = _per_row(p.eq(_sizes(ids, op.shape[0], DType.INT64), 0), extremes)
    return p.select(is_empty, neutral_of(combine, x.dtype), extremes)


def _divided(name: str, rows: Sym, sizes: Sym) -> Sym:
    if name == "Sum":
        return rows
    sizes = _per_row(p.maximum(sizes, 1), rows)
    return rows / (sizes if name == "Mean" else p.sqrt(sizes))


@rules("SegmentMean")
def segment_mean(op: Context, x: Sym, ids: Sym) -> Sym:
    return _divided("Mean", _sorted("sum", op, x, ids), _sizes(ids, op.shape[0], x.dtype))


def _sparse(name: str, op: Context, x: Sym, index: Sym, ids: Sym, _count: Sym | None = None) -> Sym:
    rows = p.gather(x, [index], **op.gather_policy).widen()
    if not op.results:
        return rows
    return _divided(name, _sorted("sum", op, rows, ids), _sizes(ids, op.shape[0], rows.dtype))


def _sparse_grad(name: str, op: Context, grad: Sym, index: Sym, ids: Sym, _rows: Sym) -> list[Sym]:
    """With two results, only the rows that were read get a gradient, in ascending order."""
    shares = p.gather(_divided(name, grad, _sizes(ids, grad.shape[0], grad.dtype)), [ids])
    if len(op.results) == 1:
        return [p.scatter(grad.full(0, op.shape), shares, [index], "sum")]
    order = p.argsort(index, 0)
    read, numbers = unique(op, p.gather(index, [order]))
    return [p.scatter(grad.full(0, op.shape), p.gather(shares, [order]), [numbers], "sum"), read]


for _name in ("Sum", "Prod", "Max", "Min"):
    rules[f"UnsortedSegment{_name}"] = functools.partial(_unsorted, _name.lower())
    rules(f"Segment{_name}", f"Segment{_name}V2")(functools.partial(_sorted, _name.lower()))
for _name in ("Sum", "Mean", "SqrtN"):
    _kind = f"SparseSegment{_name}"
    rules(_kind, f"{_kind}WithNumSegments")(functools.partial(_sparse, _name))
    rules(f"{_kind}Grad", f"{_kind}GradV2")(functools.partial(_sparse_grad, _name))
