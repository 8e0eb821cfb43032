"""Fourier transforms over the last one, two or three axes."""

import functools
from collections.abc import Sequence

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow.lowering.context import Context

rules = Rules()


def _transform(x: Sym, axes: Sequence[int], inverse: bool) -> Sym:
    for axis in axes:
        lines = x.move_axis(axis, -1)
        lines = x.body.node("fft", [lines], x.dtype, lines.shape, {"inverse": inverse or None})
        if inverse:
            lines = p.make_complex(*(part(lines) / lines.shape[-1] for part in (p.real, p.imag)))
        x = lines.move_axis(-1, axis)
    return x


def _resized(x: Sym, lengths: Sequence[int]) -> Sym:
    sizes = zip(lengths, x.shape[-len(lengths) :], strict=True)
    return p.pad(x, 0, [0] * len(lengths), [length - size for length, size in sizes])


def _complex_transform(rank: int, inverse: bool, op: Context, x: Sym) -> Sym:
    return _transform(x, range(-rank, 0), inverse)


def _real_transform(op: Context, x: Sym, length: Sym) -> Sym:
    lengths = op.integers(length)
    x = _resized(x, lengths).to(x.dtype.complex_type)
    half = _transform(x, [-1], inverse=False).slice(-1, 0, lengths[-1] // 2 + 1)
    return _transform(half, range(-len(lengths), -1), inverse=False)


def _inverse_real_transform(op: Context, x: Sym, length: Sym) -> Sym:
    *outer, last = op.integers(length)
    half = _transform(
        _resized(x, [*outer, last // 2 + 1]), range(-len(outer) - 1, -1), inverse=True
    )
    mirrored = c.conjugate(half.slice(-1, 1, (last + 1) // 2)).reverse(-1)
    return p.real(_transform(p.concat([half, mirrored], -1), [-1], inverse=True))


for _rank, _suffix in enumerate(("", "2D", "3D"), start=1):
    rules[f"FFT{_suffix}"] = functools.partial(_complex_transform, _rank, False)
    rules[f"IFFT{_suffix}"] = functools.partial(_complex_transform, _rank, True)
    rules[f"RFFT{_suffix}"] = _real_transform
    rules[f"IRFFT{_suffix}"] = _inverse_real_transform
