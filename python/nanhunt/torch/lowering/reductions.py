"""Sums, extremes, norms, moments and running totals."""

import math
from functools import partial
from typing import Any

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym, elementwise
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context, Dims, at_least_1d, axes_of, promote
from nanhunt.trace.dtypes import DType

rules = Rules()


def _shaped(op: Context, reduced: Sym) -> Sym:
    """Drops the reduced axes unless the real result kept them."""
    return reduced.reshape(op.result.shape)


def _accumulated(op: Context, x: Sym) -> Sym:
    return x.to(op.result.dtype).widen()


def _total(
    combine: str, op: Context, x: Sym, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Sym:
    return _shaped(op, p.reduce(_accumulated(op, x), combine, axes_of(x, dim)))


def _extreme(combine: str, op: Context, x: Sym, dim: Dims = None, keepdim: bool = False) -> Sym:
    return _shaped(op, p.reduce(x, combine, axes_of(x, dim)))


def _position(
    combine: str, op: Context, x: Sym, dim: int | None = None, keepdim: bool = False
) -> Sym:
    x = x.flatten() if dim is None else at_least_1d(x)
    return _shaped(op, p.arg_reduce(x, combine, dim or 0))


def _max_or_min(
    combine: str, op: Context, x: Sym, dim: Sym | int | None = None, keepdim: bool = False
) -> Sym | tuple[Sym, Sym]:
    if isinstance(dim, Sym):
        return elementwise(combine, *promote(op, x, dim))
    values = _extreme(combine, op, x, dim)
    return values if dim is None else (values, _position(combine, op, x, dim))


def _any_or_all(combine: str, op: Context, x: Sym, dim: Dims = None, keepdim: bool = False) -> Sym:
    axes = [] if dim == [] else axes_of(x, dim)
    return _shaped(op, p.reduce(c.truth(x), combine, axes)).to(op.result.dtype)


def _running(combine: str, op: Context, x: Sym, dim: int, dtype: Any = None) -> Sym:
    return _shaped(op, p.scan(at_least_1d(_accumulated(op, x)), combine, dim))


rules.update(
    sum=partial(_total, "sum"),
    prod=partial(_total, "prod"),
    amax=partial(_extreme, "max"),
    amin=partial(_extreme, "min"),
    argmax=partial(_position, "max"),
    argmin=partial(_position, "min"),
    max=partial(_max_or_min, "max"),
    min=partial(_max_or_min, "min"),
    any=partial(_any_or_all, "max"),
    all=partial(_any_or_all, "min"),
    _is_any_true=partial(_any_or_all, "max"),
    _is_all_true=partial(_any_or_all, "min"),
    cumsum=partial(_running, "sum"),
    cumprod=partial(_running, "prod"),
    logcumsumexp=partial(_running, "logsumexp"),
    _logcumsumexp=partial(_running, "logsumexp"),
)


@rules("nansum")
def nansum(op: Context, x: Sym, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Sym:
    return _total("sum", op, p.select(c.is_nan(x), 0, x), dim)


@rules("mean")
def mean(op: Context, x: Sym, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Sym:
    return _shaped(op, c.mean(_accumulated(op, x), axes_of(x, dim)))


@rules("logsumexp")
def logsumexp(op: Context, x: Sym, dim: Dims, keepdim: bool = False) -> Sym:
    return _shaped(op, c.logsumexp(_accumulated(op, x), axes_of(x, dim)))


def _wide_moments(op: Context, x: Sym) -> Sym:
    # On the CPU, float32 moments are accumulated in float64, and so overflow later.
    wide = op.on_cpu and x.dtype.is_float
    return x.to(DType.FLOAT64) if wide else x.widen()


@rules("var")
def var(
    op: Context, x: Sym, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> Sym:
    return _shaped(op, _variance(op, x, dim, correction)).to(op.result.dtype)


@rules("std")
def std(
    op: Context, x: Sym, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> Sym:
    return _shaped(op, p.sqrt(_variance(op, x, dim, correction))).to(op.result.dtype)


def _variance(op: Context, x: Sym, dim: Dims, correction: float | None) -> Sym:
    return c.variance(
        _wide_moments(op, x), axes_of(x, dim), 1 if correction is None else correction
    )


def _with_mean(
    spread: Any, op: Context, x: Sym, dim: Dims = None, **options: Any
) -> tuple[Sym, Sym]:
    average = c.mean(_wide_moments(op, x), axes_of(x, dim))
    return spread(op, x, dim, **options), _shaped(op, average).to(x.dtype)


rules.update(var_mean=partial(_with_mean, var), std_mean=partial(_with_mean, std))


def _real(op: Context, x: Sym) -> Sym:
    return _accumulated(op, abs(x) if x.dtype.is_complex else x)


def _power_sum(x: Sym, order: float, axes: list[int]) -> Sym:
    if order == 2:
        return c.total(x * x, axes)
    return c.total(abs(x) if order == 1 else p.power(abs(x), order), axes)


def norm_along(x: Sym, order: float, axes: list[int]) -> Sym:
    if order == 0:
        return c.total(p.ne(x, 0).to(x.dtype), axes)
    if math.isinf(order):
        return p.reduce(abs(x), "max" if order > 0 else "min", axes)
    total = _power_sum(x, order, axes)
    return total if order == 1 else p.sqrt(total) if order == 2 else p.power(total, 1 / order)


@rules("linalg__powsum", "_foreach_powsum")
def power_sum(
    op: Context,
    x: Sym,
    order: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Sym:
    axes = axes_of(x, dim if isinstance(dim, list) else None)
    return _shaped(op, _power_sum(_real(op, x), order, axes))


@rules("linalg_vector_norm")
def vector_norm(
    op: Context,
    x: Sym,
    order: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Sym:
    axes = axes_of(x, dim)
    # For a single element the kernel takes the absolute value, so no square overflows.
    is_single = order != 0 and c.count(x, axes) == 1 and (x.ndim > 0 or not dim)
    return _shaped(op, norm_along(_real(op, x), math.inf if is_single else order, axes))


@rules("_foreach_norm")
def foreach_norm(op: Context, x: Sym, order: float = 2, dtype: Any = None) -> Sym:
    return vector_norm(op, x, order)
