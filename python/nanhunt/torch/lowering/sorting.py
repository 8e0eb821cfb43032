"""Ops that depend on the order of the values.

A kernel orders equal values as it likes, and that order decides where their gradients go. So the
recorder stores the real positions, and the body uses them wherever they still give sorted values.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial

import torch

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Operand, Sym
from nanhunt.lowering.indexing import bisect, positions, take_along_axis
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context, at_least_1d, promote
from nanhunt.trace.dtypes import DType

rules = Rules()

BREAKING_TIES = frozenset({"sort", "topk", "kthvalue", "median", "nanmedian"})


def chosen_positions(name: str, results: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
    """The positions that the kernel gave. Empty for other operators."""
    if name not in BREAKING_TIES or len(results) != 2 or results[1] is None:
        return []
    return [results[1].to(torch.int32, memory_format=torch.contiguous_format)]


def _values_and_positions(op: Context, x: Sym, dim: int, chosen: Sym) -> tuple[Sym, Sym]:
    values = take_along_axis(x, dim, chosen)
    if op.draws and chosen.size:
        recorded = op.draws[0].reshape(chosen.shape).to(DType.INT64)
        held = take_along_axis(x, dim, recorded)
        is_right = p.eq(held, values) | (c.is_nan(held) & c.is_nan(values))
        chosen = p.select(p.reduce(is_right, "min", [dim]), recorded, chosen)
    return values.reshape(op.result.shape), chosen.reshape(op.result.shape)


@rules("sort")
def sort(
    op: Context, x: Sym, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Sym, Sym]:
    return topk(op, x, at_least_1d(x).shape[dim], dim, descending)


@rules("topk")
def topk(
    op: Context, x: Sym, k: int, dim: int = -1, largest: bool = True, in_order: bool = True
) -> tuple[Sym, Sym]:
    x = at_least_1d(x)
    return _values_and_positions(op, x, dim, p.argsort(x, dim, descending=largest).slice(dim, 0, k))


@rules("kthvalue")
def kthvalue(op: Context, x: Sym, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Sym, Sym]:
    x = at_least_1d(x)
    return _values_and_positions(op, x, dim, p.argsort(x, dim).slice(dim, k - 1, k))


def _median(
    skips_nan: bool, op: Context, x: Sym, dim: int | None = None, keepdim: bool = False
) -> Sym | tuple[Sym, Sym]:
    """The lower of the two middle values."""
    if dim is None:
        return _median_along(skips_nan, op, x.flatten(), 0)[0] if x.size else x.full(math.nan)
    return _median_along(skips_nan, op, at_least_1d(x), dim)


def _median_along(skips_nan: bool, op: Context, x: Sym, dim: int) -> tuple[Sym, Sym]:
    numbers = c.total((~c.is_nan(x)).to(DType.INT64), [dim])
    rank = p.select(numbers > 0, (numbers - 1) / 2, x.shape[dim] // 2 if skips_nan else 0)
    if not skips_nan:
        # NaN sorts last, so the first of them follows the numbers.
        rank = p.select(numbers < x.shape[dim], numbers, rank)
    return _values_and_positions(op, x, dim, take_along_axis(p.argsort(x, dim), dim, rank))


def _running_extreme(combine: str, op: Context, x: Sym, dim: int) -> tuple[Sym, Sym]:
    x = at_least_1d(x)
    values = p.scan(x, combine, dim)
    leaders = p.select(p.eq(x, values) | c.is_nan(x), positions(x, dim), 0)
    return values.reshape(op.result.shape), p.scan(leaders, "max", dim).reshape(op.result.shape)


rules.update(
    median=partial(_median, False),
    nanmedian=partial(_median, True),
    cummax=partial(_running_extreme, "max"),
    cummin=partial(_running_extreme, "min"),
)


@rules("searchsorted")
def searchsorted(
    op: Context,
    ordered: Sym,
    values: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Sym | None = None,
) -> Sym:
    ordered, values = promote(op, ordered, values)
    ordered = ordered if sorter is None else take_along_axis(ordered, -1, sorter)
    values = values.flatten() if ordered.ndim == 1 else values
    follows = operator.gt if right or side == "right" else operator.ge
    places = bisect(ordered, values.shape, lambda probe: ~follows(probe, values))
    return places.reshape(op.result.shape).to(op.result.dtype)


@rules("bucketize")
def bucketize(
    op: Context, values: Operand, boundaries: Sym, out_int32: bool = False, right: bool = False
) -> Sym:
    return searchsorted(op, boundaries, values, out_int32, right)
