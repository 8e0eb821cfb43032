"""Ops that depend on the order of the values."""

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.indexing import bisect, take_along_axis
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow.lowering.context import Context
from nanhunt.trace.dtypes import DType

rules = Rules()


@rules("TopKV2")
def top_k(op: Context, x: Sym, k: Sym) -> tuple[Sym, Sym]:
    order = p.argsort(x, -1, descending=True).slice(-1, 0, op.integer(k))
    return take_along_axis(x, -1, order), order


@rules("NthElement")
def nth_element(op: Context, x: Sym, n: Sym) -> Sym:
    position = op.integer(n)
    order = p.argsort(x, -1, descending=op.flag("reverse")).slice(-1, position, position + 1)
    return take_along_axis(x, -1, order)


@rules("InTopKV2")
def in_top_k(op: Context, scores: Sym, targets: Sym, k: Sym) -> Sym:
    """False for a bad target, and in a row that is not finite."""
    targets = targets.unsqueeze(1)
    inside = c.clamp(targets, 0, scores.shape[1] - 1)
    better = c.total((scores > take_along_axis(scores, 1, inside)).to(k.dtype), [1])
    return (better < k) & p.eq(inside, targets) & p.reduce(p.is_finite(scores), "min", [1])


@rules("LowerBound")
def lower_bound(op: Context, ordered: Sym, values: Sym) -> Sym:
    return bisect(ordered, values.shape, lambda probe: probe < values)


@rules("UpperBound")
def upper_bound(op: Context, ordered: Sym, values: Sym) -> Sym:
    return bisect(ordered, values.shape, lambda probe: ~(values < probe))


@rules("Bucketize")
def bucketize(op: Context, x: Sym) -> Sym:
    buckets = op.body.constant(0, DType.INT32, x.shape)
    x = x if x.dtype.is_float else x.to(DType.FLOAT32)
    for boundary in op.attrs["boundaries"]:
        buckets = buckets + (~(x < boundary)).to(DType.INT32)
    return buckets
