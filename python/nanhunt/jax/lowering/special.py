"""Special functions that are not among nanhunt's primitives."""

from nanhunt.jax.lowering.context import Context
from nanhunt.lowering import special_functions
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.trace.dtypes import DType

rules = Rules()


@rules("zeta")
def zeta(eqn: Context, s: Sym, q: Sym) -> Sym:
    return special_functions.zeta(s.to(DType.FLOAT64), q.to(DType.FLOAT64)).to(eqn.dtype)


@rules("polygamma")
def polygamma(eqn: Context, order: Sym, x: Sym) -> Sym:
    return special_functions.polygamma(order.to(DType.FLOAT64), x.to(DType.FLOAT64)).to(eqn.dtype)


@rules("bessel_i0e", "bessel_i1e")
def scaled_bessel(eqn: Context, x: Sym) -> Sym:
    order = int(eqn.name == "bessel_i1e")
    return special_functions.scaled_bessel(order, x.to(DType.FLOAT64)).to(eqn.dtype)
