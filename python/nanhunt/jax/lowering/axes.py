"""Reductions, running totals, sorts and sliding windows."""

import math

from nanhunt.jax.lowering.moves import dilate
from nanhunt.jax.lowering.table import Context, rules
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym, elementwise
from nanhunt.lowering.composites import is_nan
from nanhunt.lowering.indexing import positions, take_along_axis
from nanhunt.lowering.windows import Windows
from nanhunt.trace.dtypes import DType


@rules("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")
def reduce(eqn: Context, x: Sym) -> Sym:
    return p.reduce(x, eqn.name.removeprefix("reduce_"), eqn.param("axes")).reshape(eqn.shape)


@rules("reduce_and", "reduce_or", "reduce_xor")
def reduce_bools(eqn: Context, x: Sym) -> Sym:
    if x.dtype is not DType.BOOL:
        raise BodyError(f"{eqn.name} of integers")
    if eqn.name == "reduce_xor":
        parity = p.reduce(x.to(DType.UINT8), "sum", eqn.param("axes")) & 1
        return p.ne(parity, 0).reshape(eqn.shape)
    combine = "min" if eqn.name == "reduce_and" else "max"
    return p.reduce(x, combine, eqn.param("axes")).reshape(eqn.shape)


@rules("argmax", "argmin")
def arg_reduce(eqn: Context, x: Sym) -> Sym:
    (axis,) = eqn.param("axes")
    return p.arg_reduce(x, eqn.name.removeprefix("arg"), axis).to(eqn.dtype).reshape(eqn.shape)


@rules("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def running(eqn: Context, x: Sym) -> Sym:
    combine, axis = eqn.name.removeprefix("cum"), eqn.param("axis")
    if eqn.param("reverse"):
        return p.scan(x.reverse(axis), combine, axis).reverse(axis)
    return p.scan(x, combine, axis)


@rules("sort")
def sort(eqn: Context, *operands: Sym) -> list[Sym]:
    axis, rows = eqn.param("dimension"), list(operands)
    if len(rows) > eqn.param("num_keys") and not eqn.param("is_stable"):
        raise BodyError("the order of equal keys is the kernel's own choice")
    # Stable sorts, from the last key to the first.
    for key in reversed(range(eqn.param("num_keys"))):
        if rows[key].dtype.is_complex:
            raise BodyError("a sort of complex numbers")
        order = p.argsort(rows[key], axis)
        rows = [take_along_axis(row, axis, order) for row in rows]
    return rows


@rules("top_k")
def top_k(eqn: Context, x: Sym) -> list[Sym]:
    axis = eqn.param("axis", -1)
    order = p.argsort(x, axis, descending=True)
    if x.dtype.is_float:
        # XLA puts a NaN with its sign bit set below every number.
        is_lowest = take_along_axis(is_nan(x) & elementwise("signbit", x), axis, order)
        order = take_along_axis(order, axis, p.argsort(is_lowest.to(DType.UINT8), axis))
    order = order.slice(axis, 0, eqn.param("k"))
    return [take_along_axis(x, axis, order), order.to(DType.INT32)]


def _identity(combine: str, dtype: DType) -> float:
    if combine == "sum":
        return 0
    if dtype.is_inexact:
        return -math.inf if combine == "max" else math.inf
    bits = 8 * dtype.itemsize
    lowest = 0 if dtype.value.startswith("u") or dtype is DType.BOOL else -(2 ** (bits - 1))
    return lowest if combine == "max" else lowest + 2**bits - 1


class _Pooling:
    """The windows of an equation, over the axes along which they are more than one element."""

    def __init__(self, eqn: Context, counts: tuple[int, ...]) -> None:
        ones = (1,) * len(counts)
        sizes, steps = eqn.param("window_dimensions"), eqn.param("window_strides")
        padding, self._spacing = eqn.param("padding"), eqn.param("base_dilation", ones)
        pooled = [
            axis
            for axis in range(len(counts))
            if (sizes[axis], steps[axis], self._spacing[axis], *padding[axis]) != (1, 1, 1, 0, 0)
        ] or [len(counts) - 1]
        self.order = [axis for axis in range(len(counts)) if axis not in pooled] + pooled
        low = [before for before, _ in padding]
        fields = (sizes, steps, eqn.param("window_dilation", ones), low, counts)
        self.windows = Windows(*(tuple(field[axis] for axis in pooled) for field in fields))

    def cells(self, x: Sym, padding: float) -> Sym:
        spacing = [self._spacing[axis] for axis in self.order]
        return self.windows.of(dilate(x.permute(self.order), padding, spacing), padding)

    def flat_cells(self, x: Sym, padding: float) -> Sym:
        return self.cells(x, padding).reshape(
            (*(x.shape[axis] for axis in self.order[: -self.windows.rank]), *self.windows.counts)
            + (math.prod(self.windows.sizes),)
        )

    def restored(self, x: Sym) -> Sym:
        return x.permute([self.order.index(axis) for axis in range(x.ndim)])


@rules("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def pool(eqn: Context, x: Sym) -> Sym:
    combine, pooling = eqn.name.removeprefix("reduce_window_"), _Pooling(eqn, eqn.shape)
    axes = range(-pooling.windows.rank, 0)
    cells = pooling.cells(x, _identity(combine, x.dtype))
    return pooling.restored(p.reduce(cells, combine, axes).squeeze(*axes))


def _winners(eqn: Context, pooling: _Pooling, x: Sym) -> Sym:
    """For each cell of each window, whether it is the first extreme one.

    The kernel moves on from its best cell whenever a comparison is false, so a NaN makes it forget
    the cells before.
    """
    combine = "max" if eqn.param("select_prim").name == "ge" else "min"
    worst = _identity(combine, x.dtype)
    cells = pooling.flat_cells(x, worst)
    places = positions(cells, -1)
    start = p.reduce(p.select(is_nan(cells), places + 1, 0), "max", [-1])
    best = p.arg_reduce(p.select(places < start, worst, cells), combine, -1)
    return p.eq(places, p.maximum(best, p.minimum(start, cells.shape[-1] - 1)))


@rules("select_and_scatter_add")
def pool_gradient(eqn: Context, gradient: Sym, x: Sym) -> Sym:
    pooling = _Pooling(eqn, gradient.shape)
    gradient = gradient.permute(pooling.order)
    shares = p.select(_winners(eqn, pooling, x), gradient.unsqueeze(-1), 0)
    shares = shares.reshape(gradient.shape + pooling.windows.sizes)
    return pooling.restored(pooling.windows.add_up(shares, x.permute(pooling.order).shape))


@rules("select_and_gather_add")
def pool_tangent(eqn: Context, tangent: Sym, x: Sym) -> Sym:
    pooling = _Pooling(eqn, eqn.shape)
    chosen = p.select(_winners(eqn, pooling, x), pooling.flat_cells(tangent, 0), 0)
    return pooling.restored(p.reduce(chosen, "sum", [-1]).squeeze(-1))
