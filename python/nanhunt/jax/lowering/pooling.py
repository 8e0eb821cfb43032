"""Pooling and its derivatives."""

import math

from nanhunt.jax.lowering.context import Context
from nanhunt.jax.lowering.shapes import dilate
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.composites import is_nan
from nanhunt.lowering.indexing import positions
from nanhunt.lowering.rules import Rules
from nanhunt.lowering.windows import Windows
from nanhunt.trace.dtypes import DType

rules = Rules()


def _identity(combine: str, dtype: DType) -> float:
    if combine == "sum":
        return 0
    if dtype.is_inexact:
        return -math.inf if combine == "max" else math.inf
    bits = 8 * dtype.itemsize
    lowest = 0 if dtype.value.startswith("u") or dtype is DType.BOOL else -(2 ** (bits - 1))
    return lowest if combine == "max" else lowest + 2**bits - 1


class _Pooling:
    """An equation's windows. `order` moves the axes that are really pooled to the end."""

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
        return x.unpermute(self.order)


@rules("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def pool(eqn: Context, x: Sym) -> Sym:
    combine, pooling = eqn.name.removeprefix("reduce_window_"), _Pooling(eqn, eqn.shape)
    axes = range(-pooling.windows.rank, 0)
    cells = pooling.cells(x, _identity(combine, x.dtype))
    return pooling.restored(p.reduce(cells, combine, axes).squeeze(*axes))


def _winners(eqn: Context, pooling: _Pooling, x: Sym) -> Sym:
    """For each cell of each window, whether it is the first extreme one.

    The kernel replaces its best cell whenever a comparison is false, so only the cells after the
    last NaN can win.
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
