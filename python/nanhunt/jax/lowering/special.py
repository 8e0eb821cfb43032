"""Special functions that are no primitives."""

from nanhunt.jax.lowering.table import Context, rules
from nanhunt.lowering import special_functions
from nanhunt.lowering.body import Sym
from nanhunt.trace.dtypes import DType


@rules("zeta", broadcasts=True)
def zeta(eqn: Context, s: Sym, q: Sym) -> Sym:
    return special_functions.zeta(s.to(DType.FLOAT64), q.to(DType.FLOAT64)).to(eqn.dtype)


@rules("polygamma", broadcasts=True)
def polygamma(eqn: Context, order: Sym, x: Sym) -> Sym:
    return special_functions.polygamma(order.to(DType.FLOAT64), x.to(DType.FLOAT64)).to(eqn.dtype)


@rules("bessel_i0e", "bessel_i1e", broadcasts=True)
def scaled_bessel(eqn: Context, x: Sym) -> Sym:
    order = int(eqn.name == "bessel_i1e")
    return special_functions.scaled_bessel(order, x.to(DType.FLOAT64)).to(eqn.dtype)
