"""The functions of `torch.special` that distributions and their gradients use."""

import math
from collections.abc import Callable
from functools import partial

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering import special_functions as special
from nanhunt.lowering.body import Operand, Sym, elementwise
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context, as_type
from nanhunt.trace.dtypes import DType

rules = Rules()


def _in_float64(function: Callable[..., Sym], op: Context, *args: Operand) -> Sym:
    result = function(*(as_type(op, arg, DType.FLOAT64) for arg in args))
    return result.to(op.result.dtype.compute_type)


def _scaled_bessel(order: int, op: Context, x: Sym) -> Sym:
    return _in_float64(partial(special.scaled_bessel, order), op, x)


def _bessel(order: int, op: Context, x: Sym) -> Sym:
    # As in the kernel, the exponential overflows a little before the function does.
    scaled = _scaled_bessel(order, op, x)
    return p.exp(abs(x.to(scaled.dtype))) * scaled


rules.update(
    special_zeta=partial(_in_float64, special.zeta),
    special_erfcx=partial(_in_float64, special.erfcx),
    special_log_ndtr=partial(_in_float64, special.log_normal_cdf),
    special_ndtri=partial(_in_float64, special.normal_quantile),
    special_i0e=partial(_scaled_bessel, 0),
    special_i1e=partial(_scaled_bessel, 1),
    i0=partial(_bessel, 0),
    special_i1=partial(_bessel, 1),
    special_modified_bessel_i0=partial(_bessel, 0),
    special_modified_bessel_i1=partial(_bessel, 1),
)


@rules("polygamma")
def polygamma(op: Context, order: int, x: Sym) -> Sym:
    x = x.to(op.result.dtype.compute_type)
    if order == 0:
        return elementwise("digamma", x)
    if order > 1:
        return _in_float64(special.polygamma, op, order, x)
    # The kernel's reflection formula rounds pi, so its result is finite at the negative integers.
    value = _in_float64(special.polygamma, op, 1, p.select(x < 0.5, 1 - x, x))
    sine = elementwise("sin", x * math.pi)
    return p.select(x < 0.5, math.pi**2 / (sine * sine) - value, value)


@rules("mvlgamma")
def mvlgamma(op: Context, x: Sym, order: int) -> Sym:
    # The shifted arguments are rounded, and so may land on a pole.
    x = x.to(op.result.dtype)
    shifted = x.unsqueeze(-1) - op.body.iota(order, x.dtype) / 2
    terms = c.total(elementwise("lgamma", shifted), [-1]).squeeze(-1)
    return terms + order * (order - 1) * math.log(math.pi) / 4
