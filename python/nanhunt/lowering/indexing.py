"""Gathers, scatters and rearrangements along any axis.

`policy` is passed on to the `gather` or `scatter` primitive, and says what a bad index does.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Operand, Sym
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import row_major_strides


def positions(x: Sym, axis: int) -> Sym:
    """0, 1, 2, ... along one axis of `x`, shaped to broadcast against it."""
    return x.body.iota(x.shape[axis]).along(axis, x.ndim)


def unravel(flat: Sym, shape: Sequence[int]) -> list[Sym]:
    """The coordinates, one tensor for each axis, of row-major positions."""
    if len(shape) == 1:
        return [flat]
    axes = zip(shape, row_major_strides(shape), strict=True)
    return [p.rem(flat / stride, size) for size, stride in axes]


def take(x: Sym, axis: int, index: Sym, **policy: Any) -> Sym:
    """`x` with one axis replaced by the axes of `index`."""
    axis = x.axis(axis)
    taken = p.gather(x.move_axis(axis, 0), [index], **policy)
    order = list(range(index.ndim, taken.ndim))
    order[axis:axis] = range(index.ndim)
    return taken.permute(order)


def put(x: Sym, axis: int, index: Sym, updates: Operand, combine: str, **policy: Any) -> Sym:
    """The counterpart of `take`: `updates` is a scalar, or has the shape that `take` gives."""
    axis = x.axis(axis)
    if isinstance(updates, Sym) and updates.ndim > 0:
        indexed = range(axis, axis + index.ndim)
        others = [other for other in range(updates.ndim) if other not in indexed]
        updates = updates.permute([*indexed, *others])
    return p.scatter(x.move_axis(axis, 0), updates, [index], combine, **policy).move_axis(0, axis)


def _coordinates(index: Sym, axis: int) -> list[Sym]:
    axis = index.axis(axis)
    return [index if other == axis else positions(index, other) for other in range(index.ndim)]


def take_along_axis(x: Sym, axis: int, index: Sym, **policy: Any) -> Sym:
    return p.gather(x, _coordinates(index, axis), **policy)


def put_along_axis(
    x: Sym, axis: int, index: Sym, updates: Operand, combine: str, **policy: Any
) -> Sym:
    return p.scatter(x, updates, _coordinates(index, axis), combine, **policy)


def stack(parts: Sequence[Sym], axis: int) -> Sym:
    return p.concat([part.unsqueeze(axis) for part in parts], axis)


def unstack(x: Sym, axis: int) -> list[Sym]:
    return [x.at(axis, position) for position in range(x.shape[axis])]


def split(x: Sym, axis: int, sizes: Iterable[int]) -> list[Sym]:
    return [x.slice(axis, start, end) for start, end in pairwise([0, *accumulate(sizes)])]


def roll(x: Sym, shift: int, axis: int) -> Sym:
    cut = -shift % max(x.shape[axis], 1)
    return p.concat([x.slice(axis, cut, None), x.slice(axis, 0, cut)], axis) if cut else x


def tile(x: Sym, repeats: Sequence[int]) -> Sym:
    """`repeats` has an entry for each axis."""
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = x.reshape([size for length in x.shape for size in (1, length)])
    tiled = spaced.broadcast([size for pair in pairs for size in pair])
    return tiled.reshape([times * length for times, length in pairs])


def bisect(ordered: Sym, shape: Sequence[int], goes_right: Callable[[Sym], Sym]) -> Sym:
    """Binary searches along the last axis, one for each element of `shape`.

    It makes the same comparisons as a kernel, and so agrees with it on NaN and on unsorted values.
    """
    size = ordered.shape[-1]
    low, high = (ordered.body.constant(bound, DType.INT64, shape) for bound in (0, size))
    for _ in range(size.bit_length()):
        middle = (low + high) / 2
        probe = take_along_axis(ordered, -1, p.minimum(middle, size - 1))
        moves = goes_right(probe) & (low < high)
        low, high = p.select(moves, middle + 1, low), p.select(moves, high, middle)
    return low
