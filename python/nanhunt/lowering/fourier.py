"""Fourier transforms over several axes, built from the one-axis `fft` primitive."""

from collections.abc import Sequence

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.composites import conjugate


def transform(x: Sym, axes: Sequence[int], inverse: bool, *, divides: bool = False) -> Sym:
    """Transforms the axes in turn. With `divides`, each pass is divided by its axis's length.

    Dividing after each pass overflows later than dividing once at the end.
    """
    for axis in axes:
        lines = x.move_axis(axis, -1)
        lines = x.body.node("fft", [lines], x.dtype, lines.shape, {"inverse": inverse or None})
        if divides:
            lines = p.make_complex(*(part(lines) / lines.shape[-1] for part in (p.real, p.imag)))
        x = lines.move_axis(-1, axis)
    return x


def real_transform(x: Sym, axes: Sequence[int], *, onesided: bool = True) -> Sym:
    """With `onesided`, the last of the axes keeps only the frequencies from 0 up to Nyquist's."""
    *others, last = axes
    spectrum = transform(x.to(x.dtype.complex_type), [last], inverse=False)
    if onesided:
        spectrum = spectrum.slice(last, 0, x.shape[last] // 2 + 1)
    return transform(spectrum, others, inverse=False)


def inverse_real_transform(
    x: Sym, axes: Sequence[int], length: int, *, divides: bool = False
) -> Sym:
    """From a one-sided spectrum to a real signal with `length` elements along the last axis."""
    *others, last = axes
    half = transform(x.slice(last, 0, length // 2 + 1), others, inverse=True, divides=divides)
    mirrored = conjugate(half.slice(last, 1, (length + 1) // 2)).reverse(last)
    return p.real(
        transform(p.concat([half, mirrored], last), [last], inverse=True, divides=divides)
    )
