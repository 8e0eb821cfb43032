"""Fourier transforms over the last axes."""

import math

from nanhunt.jax.lowering.context import Context
from nanhunt.lowering.body import Sym
from nanhunt.lowering.fourier import inverse_real_transform, real_transform, transform
from nanhunt.lowering.rules import Rules

rules = Rules()


@rules("fft")
def fft(eqn: Context, x: Sym) -> Sym:
    kind, lengths = eqn.param("fft_type").name, eqn.param("fft_lengths")
    axes, size = range(-len(lengths), 0), math.prod(lengths)
    if kind == "FFT":
        return transform(x.to(x.dtype.complex_type), [-1, *axes[:-1]], inverse=False)
    if kind == "IFFT":
        return transform(x.to(x.dtype.complex_type), axes, inverse=True) / size
    if kind == "RFFT":
        return real_transform(x, axes)
    return inverse_real_transform(x.to(x.dtype.complex_type), axes, lengths[-1]) / size
