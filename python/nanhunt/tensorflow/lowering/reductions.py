"""Reductions and running totals."""

import functools
import math

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow.lowering.context import Context
from nanhunt.trace.dtypes import DType

rules = Rules()

_COMBINES = {"Sum": "sum", "Prod": "prod", "Max": "max", "Min": "min", "Any": "max", "All": "min"}
_SCANS = {
    "Cumsum": ("sum", 0),
    "Cumprod": ("prod", 1),
    "CumulativeLogsumexp": ("logsumexp", -math.inf),
}


def _reduce(combine: str, op: Context, x: Sym, axes: Sym) -> Sym:
    return p.reduce(x, combine, op.integers(axes))


def _scan(combine: str, neutral: float, op: Context, x: Sym, axis: Sym) -> Sym:
    along = x.axis(op.integer(axis))
    x = x.reverse(along) if op.flag("reverse") else x
    if op.flag("exclusive") and x.shape[along]:
        first = x.full(neutral, (*x.shape[:along], 1, *x.shape[along + 1 :]))
        x = p.concat([first, x.slice(along, 0, -1)], along)
    totals = p.scan(x, combine, along)
    return totals.reverse(along) if op.flag("reverse") else totals


def _arg_reduce(combine: str, op: Context, x: Sym, axis: Sym) -> Sym:
    return p.arg_reduce(x, combine, op.integer(axis), ignore_nan=x.dtype.is_float)


rules.update((name, functools.partial(_reduce, combine)) for name, combine in _COMBINES.items())
rules.update((name, functools.partial(_scan, *scan)) for name, scan in _SCANS.items())
rules["ArgMax"] = functools.partial(_arg_reduce, "max")
rules["ArgMin"] = functools.partial(_arg_reduce, "min")


@rules("Mean")
def mean(op: Context, x: Sym, axes: Sym) -> Sym:
    reduced = sorted({x.axis(axis) for axis in op.integers(axes)})
    # On the CPU the sum of a float16 mean is rounded, and may overflow, before it is divided.
    rounds_sum = op.kernels == "cpu" and x.dtype is DType.FLOAT16
    return c.total(x if rounds_sum else x.widen(), reduced).widen() / c.count(x, reduced)


@rules("EuclideanNorm")
def euclidean_norm(op: Context, x: Sym, axes: Sym) -> Sym:
    return p.sqrt(c.total(x * c.conjugate(x), op.integers(axes)))
