"""The Fourier transforms that all of `torch.fft`, and `stft`, come down to."""

import math
from collections.abc import Sequence

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context

rules = Rules()


def _transform(x: Sym, axes: Sequence[int], inverse: bool) -> Sym:
    for axis in axes:
        lines = x.move_axis(axis, -1)
        lines = x.body.node("fft", [lines], x.dtype, lines.shape, {"inverse": inverse or None})
        x = lines.move_axis(-1, axis)
    return x


def _normalised(x: Sym, count: int, normalization: int) -> Sym:
    """0 leaves the result alone, 1 divides it by the root of the count, and 2 by the count."""
    return c.scaled(x, 1 / (1, math.sqrt(count), count)[normalization])


@rules("_fft_c2c")
def complex_to_complex(
    op: Context, x: Sym, dim: list[int], normalization: int, forward: bool
) -> Sym:
    return _normalised(_transform(x, dim, not forward), c.count(x, dim), normalization)


@rules("_fft_r2c")
def real_to_complex(op: Context, x: Sym, dim: list[int], normalization: int, onesided: bool) -> Sym:
    spectrum = _transform(x.to(x.dtype.complex_type), dim[-1:], inverse=False)
    if onesided:
        spectrum = spectrum.slice(dim[-1], 0, x.shape[dim[-1]] // 2 + 1)
    return _normalised(
        _transform(spectrum, dim[:-1], inverse=False), c.count(x, dim), normalization
    )


@rules("_fft_c2r")
def complex_to_real(
    op: Context, x: Sym, dim: list[int], normalization: int, last_dim_size: int
) -> Sym:
    axis = dim[-1]
    half = _transform(x.slice(axis, 0, last_dim_size // 2 + 1), dim[:-1], inverse=True)
    mirrored = c.conjugate(half.slice(axis, 1, (last_dim_size + 1) // 2)).reverse(axis)
    signal = p.real(_transform(p.concat([half, mirrored], axis), [axis], inverse=True))
    return _normalised(signal, c.count(signal, dim), normalization)
