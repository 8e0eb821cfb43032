"""The Fourier transforms that all of `torch.fft`, and `stft`, come down to."""

import math

from nanhunt.lowering import composites as c
from nanhunt.lowering.body import Sym
from nanhunt.lowering.fourier import inverse_real_transform, real_transform, transform
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context

rules = Rules()


def _normalised(x: Sym, count: int, normalization: int) -> Sym:
    """0 leaves the result alone, 1 divides it by the root of the count, and 2 by the count."""
    return c.scaled(x, 1 / (1, math.sqrt(count), count)[normalization])


@rules("_fft_c2c")
def complex_to_complex(
    op: Context, x: Sym, dim: list[int], normalization: int, forward: bool
) -> Sym:
    return _normalised(transform(x, dim, not forward), c.count(x, dim), normalization)


@rules("_fft_r2c")
def real_to_complex(op: Context, x: Sym, dim: list[int], normalization: int, onesided: bool) -> Sym:
    return _normalised(real_transform(x, dim, onesided=onesided), c.count(x, dim), normalization)


@rules("_fft_c2r")
def complex_to_real(
    op: Context, x: Sym, dim: list[int], normalization: int, last_dim_size: int
) -> Sym:
    signal = inverse_real_transform(x, dim, last_dim_size)
    return _normalised(signal, c.count(signal, dim), normalization)
