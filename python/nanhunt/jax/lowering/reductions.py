"""Reductions and running totals."""

from nanhunt.jax.lowering.context import Context
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.rules import Rules
from nanhunt.trace.dtypes import DType

rules = Rules()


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
