"""Reductions, running totals and searches along an axis."""

import functools
import math

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.indexing import bisect, take_along_axis
from nanhunt.tensorflow.lowering.rules import Op, Rules
from nanhunt.trace.dtypes import DType

rules = Rules()

_COMBINES = {"Sum": "sum", "Prod": "prod", "Max": "max", "Min": "min", "Any": "max", "All": "min"}
_SCANS = {
    "Cumsum": ("sum", 0),
    "Cumprod": ("prod", 1),
    "CumulativeLogsumexp": ("logsumexp", -math.inf),
}


def _reduce(combine: str, op: Op, x: Sym, axes: Sym) -> Sym:
    return p.reduce(x, combine, op.integers(axes))


def _scan(combine: str, neutral: float, op: Op, x: Sym, axis: Sym) -> Sym:
    along = x.axis(op.integer(axis))
    x = x.reverse(along) if op.flag("reverse") else x
    if op.flag("exclusive") and x.shape[along]:
        first = x.full(neutral, (*x.shape[:along], 1, *x.shape[along + 1 :]))
        x = p.concat([first, x.slice(along, 0, -1)], along)
    totals = p.scan(x, combine, along)
    return totals.reverse(along) if op.flag("reverse") else totals


def _arg_reduce(combine: str, op: Op, x: Sym, axis: Sym) -> Sym:
    return p.arg_reduce(x, combine, op.integer(axis), ignore_nan=x.dtype.is_float)


rules.update((name, functools.partial(_reduce, combine)) for name, combine in _COMBINES.items())
rules.update((name, functools.partial(_scan, *scan)) for name, scan in _SCANS.items())
rules["ArgMax"] = functools.partial(_arg_reduce, "max")
rules["ArgMin"] = functools.partial(_arg_reduce, "min")


@rules("Mean")
def mean(op: Op, x: Sym, axes: Sym) -> Sym:
    reduced = sorted({x.axis(axis) for axis in op.integers(axes)})
    # On the CPU the sum of a float16 mean is rounded, and may overflow, before it is divided.
    rounds_sum = op.kernels == "cpu" and x.dtype is DType.FLOAT16
    return c.total(x if rounds_sum else x.widen(), reduced).widen() / c.count(x, reduced)


@rules("EuclideanNorm")
def euclidean_norm(op: Op, x: Sym, axes: Sym) -> Sym:
    return p.sqrt(c.total(x * c.conjugate(x), op.integers(axes)))


@rules("TopKV2")
def top_k(op: Op, x: Sym, k: Sym) -> tuple[Sym, Sym]:
    order = p.argsort(x, -1, descending=True).slice(-1, 0, op.integer(k))
    return take_along_axis(x, -1, order), order


@rules("NthElement")
def nth_element(op: Op, x: Sym, n: Sym) -> Sym:
    position = op.integer(n)
    order = p.argsort(x, -1, descending=op.flag("reverse")).slice(-1, position, position + 1)
    return take_along_axis(x, -1, order)


@rules("InTopKV2")
def in_top_k(op: Op, scores: Sym, targets: Sym, k: Sym) -> Sym:
    """False for a bad target, and in a row that is not finite."""
    targets = targets.unsqueeze(1)
    inside = c.clamp(targets, 0, scores.shape[1] - 1)
    better = c.total((scores > take_along_axis(scores, 1, inside)).to(k.dtype), [1])
    return (better < k) & p.eq(inside, targets) & p.reduce(p.is_finite(scores), "min", [1])


@rules("LowerBound")
def lower_bound(op: Op, ordered: Sym, values: Sym) -> Sym:
    return bisect(ordered, values.shape, lambda probe: probe < values)


@rules("UpperBound")
def upper_bound(op: Op, ordered: Sym, values: Sym) -> Sym:
    return bisect(ordered, values.shape, lambda probe: ~(values < probe))


@rules("Bucketize")
def bucketize(op: Op, x: Sym) -> Sym:
    buckets = op.body.constant(0, DType.INT32, x.shape)
    x = x if x.dtype.is_float else x.to(DType.FLOAT32)
    for boundary in op.attrs["boundaries"]:
        buckets = buckets + (~(x < boundary)).to(DType.INT32)
    return buckets
