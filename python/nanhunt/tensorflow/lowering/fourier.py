"""Fourier transforms over the last one, two or three axes."""

import functools
from collections.abc import Sequence

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.fourier import inverse_real_transform, real_transform, transform
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow.lowering.context import Context

rules = Rules()


def _resized(x: Sym, lengths: Sequence[int]) -> Sym:
    sizes = zip(lengths, x.shape[-len(lengths) :], strict=True)
    return p.pad(x, 0, [0] * len(lengths), [length - size for length, size in sizes])


def _fft(rank: int, inverse: bool, op: Context, x: Sym) -> Sym:
    return transform(x, range(-rank, 0), inverse, divides=inverse)


def _rfft(op: Context, x: Sym, length: Sym) -> Sym:
    lengths = op.integers(length)
    return real_transform(_resized(x, lengths), range(-len(lengths), 0))


def _irfft(op: Context, x: Sym, length: Sym) -> Sym:
    *outer, last = op.integers(length)
    half = _resized(x, [*outer, last // 2 + 1])
    return inverse_real_transform(half, range(-len(outer) - 1, 0), last, divides=True)


for _rank, _suffix in enumerate(("", "2D", "3D"), start=1):
    rules[f"FFT{_suffix}"] = functools.partial(_fft, _rank, False)
    rules[f"IFFT{_suffix}"] = functools.partial(_fft, _rank, True)
    rules[f"RFFT{_suffix}"] = _rfft
    rules[f"IRFFT{_suffix}"] = _irfft
