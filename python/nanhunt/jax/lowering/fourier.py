"""Fourier transforms over the last axes."""

import math

from nanhunt.jax.lowering.context import Context
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.composites import conjugate
from nanhunt.lowering.rules import Rules

rules = Rules()


def _transform(z: Sym, axis: int, inverse: bool) -> Sym:
    lines = z.move_axis(axis, -1)
    done = z.body.node("fft", [lines], z.dtype, lines.shape, {"inverse": inverse or None})
    return done.move_axis(-1, axis)


@rules("fft")
def fft(eqn: Context, x: Sym) -> Sym:
    kind, lengths = eqn.param("fft_type").name, eqn.param("fft_lengths")
    inverse, z = kind.startswith("I"), x.to(x.dtype.complex_type)
    if not inverse:
        z = _transform(z, -1, inverse).slice(-1, 0, eqn.shape[-1])
    for axis in range(-len(lengths), -1):
        z = _transform(z, axis, inverse)
    if not inverse:
        return z
    if kind == "IRFFT":
        mirrored = z.slice(-1, 1, (lengths[-1] + 1) // 2).reverse(-1)
        z = p.concat([z, conjugate(mirrored)], -1)
    z, size = _transform(z, -1, inverse), math.prod(lengths)
    return p.real(z) / size if kind == "IRFFT" else z / size
