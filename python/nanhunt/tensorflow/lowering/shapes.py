"""Ops that create, copy or rearrange tensors."""

import itertools
import math
from collections.abc import Sequence

from nanhunt.lowering import composites as c
from nanhunt.lowering import indexing
from nanhunt.lowering import matrices as m
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.indexing import positions, put, take, take_along_axis
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow.lowering.context import Context, channels_back, channels_first
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Shape

rules = Rules()


@rules("Fill")
def fill(op: Context, _shape: Sym, value: Sym) -> Sym:
    return value.reshape([]).broadcast(op.shape)


@rules("ZerosLike", "Empty")
def zeros(op: Context, _like: Sym) -> Sym:
    return op.body.constant(0, *op.result)


@rules("OnesLike")
def ones(op: Context, _like: Sym) -> Sym:
    return op.body.constant(1, *op.result)


@rules("Range")
def arange(op: Context, start: Sym, _limit: Sym, step: Sym) -> Sym:
    return start + op.body.iota(op.shape[0]).to(start.dtype) * step


@rules("OneHot")
def one_hot(op: Context, labels: Sym, depth: Sym, on: Sym, off: Sym) -> Sym:
    axis = op.attrs["axis"]
    labels = labels.to(DType.INT64).unsqueeze(axis)
    return p.select(p.eq(op.body.iota(op.integer(depth)).along(axis, labels.ndim), labels), on, off)


@rules("BroadcastTo")
def broadcast_to(op: Context, x: Sym, _shape: Sym) -> Sym:
    return x.broadcast(op.shape)


@rules("Transpose")
def transpose(op: Context, x: Sym, order: Sym) -> Sym:
    return x.permute(op.integers(order))


@rules("ConjugateTranspose")
def conjugate_transpose(op: Context, x: Sym, order: Sym) -> Sym:
    return transpose(op, c.conjugate(x), order)


@rules("Tile")
def tile(op: Context, x: Sym, repeats: Sym) -> Sym:
    return indexing.tile(x, op.integers(repeats))


@rules("Pack")
def pack(op: Context, *parts: Sym) -> Sym:
    return indexing.stack(parts, op.attrs["axis"])


@rules("Unpack")
def unpack(op: Context, x: Sym) -> list[Sym]:
    return indexing.unstack(x, x.axis(op.attrs["axis"]))


@rules("ConcatV2")
def concat(op: Context, *inputs: Sym) -> Sym:
    parts = [part for part in inputs[:-1] if part.size]
    return p.concat(parts, op.integer(inputs[-1])) if parts else zeros(op, inputs[0])


@rules("JoinRows")
def join_rows(op: Context, *parts: Sym) -> Sym:
    """`JoinRows` and `SplitRows` are not TensorFlow's. The recorder uses them for tensor lists."""
    return p.concat(parts, 0)


@rules("SplitRows")
def split_rows(op: Context, x: Sym, axis: int = 0) -> list[Sym]:
    return indexing.split(x, axis, (result.shape[axis] for result in op.results))


@rules("Split")
def split(op: Context, axis: Sym, x: Sym) -> list[Sym]:
    return split_rows(op, x, op.integer(axis))


@rules("SplitV")
def split_unevenly(op: Context, x: Sym, _sizes: Sym, axis: Sym) -> list[Sym]:
    return split_rows(op, x, op.integer(axis))


@rules("Slice")
def slice_block(op: Context, x: Sym, begin: Sym, _size: Sym) -> Sym:
    for axis, (start, size) in enumerate(zip(op.integers(begin), op.shape, strict=True)):
        x = x.slice(axis, start, start + size)
    return x


def _strided(op: Context, x: Sym, begin: Sym, end: Sym, strides: Sym) -> Sym:
    """The sliced elements. Shrunk axes stay and new axes are not added, so callers must reshape."""

    def has(mask: str, entry: int) -> bool:
        return bool((op.attrs[f"{mask}_mask"] or 0) >> entry & 1)

    entries = list(zip(op.integers(begin), op.integers(end), op.integers(strides), strict=True))
    axis = 0
    for entry, (start, stop, step) in enumerate(entries):
        if has("ellipsis", entry):
            axis = x.ndim - sum(
                not has("new_axis", later) for later in range(entry + 1, len(entries))
            )
        elif has("new_axis", entry):
            continue
        elif has("shrink_axis", entry):
            if op.results:
                x = x.at(axis, start).unsqueeze(axis)
            else:
                # The op raised. A gather lets the diagnosis name the index that is out of range.
                x = take(x, axis, begin.slice(0, entry, entry + 1), wrap=True)
            axis += 1
        else:
            first, last = (
                None if has("begin", entry) else start,
                None if has("end", entry) else stop,
            )
            x, axis = x.slice(axis, first, last, step), axis + 1
    return x


rules["StridedSlice"] = _strided


@rules("StridedSliceGrad")
def strided_slice_grad(
    op: Context, _shape: Sym, begin: Sym, end: Sym, strides: Sym, grad: Sym
) -> Sym:
    if grad.size == 0:
        return zeros(op, grad)
    place = _strided(op, grad.full(0, op.shape), begin, end, strides)
    return p.fold(grad.reshape(place.shape), op.shape, place.strides, place.offset)


@rules("TensorStridedSliceUpdate", "ResourceStridedSliceAssign")
def strided_slice_update(
    op: Context, x: Sym, begin: Sym, end: Sym, strides: Sym, value: Sym
) -> Sym:
    places = _strided(op, op.body.iota(x.size).reshape(x.shape), begin, end, strides)
    value = value.reshape(places.shape) if value.size == places.size else value
    return p.scatter(x.flatten(), value, [places], "set")


def _amounts(op: Context, paddings: Sym) -> tuple[list[int], list[int]]:
    amounts = op.integers(paddings)
    return amounts[::2], amounts[1::2]


@rules("Pad", "PadV2")
def pad(op: Context, x: Sym, paddings: Sym, value: Sym | None = None) -> Sym:
    return p.pad(x, 0 if value is None else value, *_amounts(op, paddings))


def _mirrored(op: Context, length: int, low: int, high: int) -> Sym:
    """For each position of the padded axis, the position that it copies."""
    skip = int(op.text("mode") == "REFLECT")
    own = op.body.iota(length)
    before = own.slice(0, skip, skip + low).reverse(0)
    after = own.slice(0, length - skip - high, length - skip).reverse(0)
    return p.concat([before, own, after], 0)


@rules("MirrorPad")
def mirror_pad(op: Context, x: Sym, paddings: Sym) -> Sym:
    for axis, (low, high) in enumerate(zip(*_amounts(op, paddings), strict=True)):
        x = take(x, axis, _mirrored(op, x.shape[axis], low, high)) if low or high else x
    return x


@rules("MirrorPadGrad")
def mirror_pad_grad(op: Context, grad: Sym, paddings: Sym) -> Sym:
    for axis, (low, high) in enumerate(zip(*_amounts(op, paddings), strict=True)):
        if low or high:
            shape = (*grad.shape[:axis], op.shape[axis], *grad.shape[axis + 1 :])
            sources = _mirrored(op, op.shape[axis], low, high)
            grad = put(grad.full(0, shape), axis, sources, grad, "sum")
    return grad


@rules("ReverseV2")
def reverse(op: Context, x: Sym, axes: Sym) -> Sym:
    return x.reverse(*op.integers(axes))


@rules("ReverseSequence")
def reverse_sequence(op: Context, x: Sym, lengths: Sym) -> Sym:
    steps = positions(x, op.attrs["seq_dim"])
    ends = lengths.to(DType.INT64).along(op.attrs["batch_dim"], x.ndim)
    sources = p.select(steps < ends, ends - 1 - steps, steps)
    return take_along_axis(x, op.attrs["seq_dim"], sources.broadcast(x.shape))


@rules("Roll")
def roll(op: Context, x: Sym, shifts: Sym, axes: Sym) -> Sym:
    for shift, axis in zip(op.integers(shifts), op.integers(axes), strict=True):
        x = indexing.roll(x, shift, axis)
    return x


def _diagonal_offset(op: Context, k: Sym) -> int:
    offsets = set(op.integers(k))
    if len(offsets) > 1:
        raise BodyError("a band of diagonals is not lowered")
    return offsets.pop()


def _with_diagonal(op: Context, shape: Shape, diagonal: Sym, offset: int, rest: Sym) -> Sym:
    rows, columns = op.body.iota(shape[-2]).unsqueeze(1), op.body.iota(shape[-1])
    # Above the main diagonal the row tells the elements apart, and below it the column.
    spread = p.pad(diagonal, 0, [0], [shape[-2 if offset >= 0 else -1] - diagonal.shape[-1]])
    spread = spread.unsqueeze(-1 if offset >= 0 else -2)
    return p.select(p.eq(columns - rows, offset), spread, rest).broadcast(shape)


@rules("MatrixDiagV2", "MatrixDiagV3")
def matrix_diag(op: Context, diagonal: Sym, k: Sym, _rows: Sym, _columns: Sym, rest: Sym) -> Sym:
    return _with_diagonal(op, op.shape, diagonal, _diagonal_offset(op, k), rest)


@rules("MatrixSetDiagV2", "MatrixSetDiagV3")
def matrix_set_diag(op: Context, x: Sym, diagonal: Sym, k: Sym) -> Sym:
    return _with_diagonal(op, x.shape, diagonal, _diagonal_offset(op, k), x)


@rules("MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diag_part(op: Context, x: Sym, k: Sym, _padding: Sym) -> Sym:
    offset = _diagonal_offset(op, k)
    return m.diagonal(x.slice(-1 if offset >= 0 else -2, abs(offset), None))


@rules("Diag")
def diag(op: Context, x: Sym) -> Sym:
    return _with_diagonal(op, (x.size, x.size), x.flatten(), 0, x.full(0))


@rules("DiagPart")
def diag_part(op: Context, x: Sym) -> Sym:
    return m.diagonal(x.reshape([math.prod(op.shape)] * 2))


@rules("MatrixBandPart")
def band_part(op: Context, x: Sym, lower: Sym, upper: Sym) -> Sym:
    below, above = (x.size if each < 0 else each for each in map(op.integer, (lower, upper)))
    offsets = positions(x, -1) - positions(x, -2)
    return p.select((offsets >= -below) & (offsets <= above), x, 0)


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return list(itertools.chain(*zip(first, second, strict=True)))


@rules("SpaceToBatchND")
def space_to_batch(op: Context, x: Sym, block_shape: Sym, paddings: Sym) -> Sym:
    blocks, (low, high) = op.integers(block_shape), _amounts(op, paddings)
    rank, rest = len(blocks), x.shape[len(blocks) + 1 :]
    x = p.pad(x, 0, low + [0] * len(rest), high + [0] * len(rest))
    x = x.reshape([x.shape[0], *_interleaved(op.shape[1 : rank + 1], blocks), math.prod(rest)])
    return x.permute([*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2)])


@rules("BatchToSpaceND")
def batch_to_space(op: Context, x: Sym, block_shape: Sym, crops: Sym) -> Sym:
    blocks, (low, high) = op.integers(block_shape), _amounts(op, crops)
    rank, rest = len(blocks), math.prod(x.shape[len(blocks) + 1 :])
    sizes = x.shape[1 : rank + 1]
    x = x.reshape([*blocks, op.shape[0], *sizes, rest])
    x = x.permute([rank, *_interleaved(range(rank + 1, 2 * rank + 1), range(rank)), 2 * rank + 1])
    x = x.reshape(
        [op.shape[0], *(size * block for size, block in zip(sizes, blocks, strict=True)), rest]
    )
    return p.pad(x, 0, [-amount for amount in [*low, 0]], [-amount for amount in [*high, 0]])


@rules("SpaceToDepth")
def space_to_depth(op: Context, x: Sym) -> Sym:
    x, block = channels_first(op, x), op.attrs["block_size"]
    batch, channels, rows, columns = x.shape
    x = x.reshape([batch, channels, rows // block, block, columns // block, block])
    shape = [batch, channels * block**2, rows // block, columns // block]
    return channels_back(op, x.permute([0, 3, 5, 1, 2, 4]).reshape(shape))


@rules("DepthToSpace")
def depth_to_space(op: Context, x: Sym) -> Sym:
    x, block = channels_first(op, x), op.attrs["block_size"]
    batch, channels, rows, columns = x.shape
    x = x.reshape([batch, block, block, channels // block**2, rows, columns])
    shape = [batch, channels // block**2, rows * block, columns * block]
    return channels_back(op, x.permute([0, 3, 4, 1, 5, 2]).reshape(shape))
