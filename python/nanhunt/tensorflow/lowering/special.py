"""Special functions that are not primitives."""

import functools
from collections.abc import Callable

from nanhunt.lowering import special_functions as special
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow.lowering.context import Context
from nanhunt.trace.dtypes import DType

rules = Rules()


_IN_FLOAT64: dict[str, Callable[..., Sym]] = {
    "Ndtri": special.normal_quantile,
    "Zeta": special.zeta,
    "Polygamma": special.polygamma,
    "BesselI0e": functools.partial(special.scaled_bessel, 0),
    "BesselI1e": functools.partial(special.scaled_bessel, 1),
}


def _in_float64(function: Callable[..., Sym], op: Context, *operands: Sym) -> Sym:
    return function(*(x.to(DType.FLOAT64) for x in operands))


rules.update((name, functools.partial(_in_float64, f)) for name, f in _IN_FLOAT64.items())
