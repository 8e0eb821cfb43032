"""Ops that depend on the order of the values."""

from nanhunt.jax.lowering.context import Context
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym, elementwise
from nanhunt.lowering.composites import is_nan
from nanhunt.lowering.indexing import take_along_axis
from nanhunt.lowering.rules import Rules
from nanhunt.trace.dtypes import DType

rules = Rules()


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
