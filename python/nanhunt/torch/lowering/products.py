"""Matrix products and convolutions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Scalar, Sym
from nanhunt.lowering.rules import Rules
from nanhunt.torch.core.operators import OperatorInfo
from nanhunt.torch.lowering.context import Context, per_axis
from nanhunt.trace.dtypes import DType

rules = Rules()


@rules("mm", "bmm")
def matmul(op: Context, left: Sym, right: Sym, out_dtype: Any = None) -> Sym:
    return p.dot(left, right) if out_dtype is None else p.dot(left.widen(), right.widen())


@rules("mv")
def mv(op: Context, matrix: Sym, vector: Sym) -> Sym:
    return p.dot(matrix, vector.unsqueeze(1)).squeeze(1)


@rules("dot")
def dot(op: Context, left: Sym, right: Sym) -> Sym:
    return p.dot(left.unsqueeze(0), right.unsqueeze(1)).reshape([])


@rules("vdot")
def vdot(op: Context, left: Sym, right: Sym) -> Sym:
    return dot(op, c.conjugate(left), right)


def _plus_bias(product: Callable[[Context, Sym, Sym], Sym]) -> Callable[..., Sym]:
    def rule(
        op: Context,
        bias: Sym,
        left: Sym,
        right: Sym,
        out_dtype: Any = None,
        *,
        beta: Scalar = 1,
        alpha: Scalar = 1,
    ) -> Sym:
        # The kernel adds the bias before it rounds.
        result = c.scaled(product(op, left.widen(), right.widen()), alpha)
        # With beta=0 it does not read the bias, so NaN there goes nowhere.
        return result if beta == 0 else result + c.scaled(bias.widen(), beta)

    return rule


rules.update(addmm=_plus_bias(matmul), baddbmm=_plus_bias(matmul), addmv=_plus_bias(mv))
rules["addbmm"] = _plus_bias(lambda op, left, right: c.total(p.dot(left, right), [0]).squeeze(0))


def _geometry(
    weight: Sym, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> dict[str, Any]:
    rank = weight.ndim - 2
    return {
        "strides": per_axis(stride, rank),
        "dilations": per_axis(dilation, rank),
        "low": per_axis(padding, rank),
        "high": per_axis(padding, rank),
        "groups": groups,
    }


def _trim_output_padding(geometry: dict[str, Any], output_padding: Sequence[int]) -> list[int]:
    """Subtracts `output_padding` from `geometry["high"]`. Returns the excess, a border of 0."""
    amounts = per_axis(output_padding, len(geometry["high"]))
    left = [high - amount for high, amount in zip(geometry["high"], amounts, strict=True)]
    geometry["high"] = [max(amount, 0) for amount in left]
    return [max(-amount, 0) for amount in left]


@rules("convolution", "_convolution")
def convolution(
    op: Context,
    x: Sym,
    weight: Sym,
    bias: Sym | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *backend_options: bool,
) -> Sym:
    geometry = _geometry(weight, stride, padding, dilation, groups)
    if bias is not None:
        x, weight = x.widen(), weight.widen()
    if transposed:
        unreached = _trim_output_padding(geometry, output_padding)
        shape = [
            size - rest for size, rest in zip(op.result.shape, [0, 0, *unreached], strict=True)
        ]
        y = p.conv_input_grad(x, weight, shape, **geometry)
        y = p.pad(y, 0, [0] * len(unreached), unreached)
    else:
        y = p.conv(x, weight, **geometry)
    return y if bias is None else y + bias.widen().along(1, y.ndim)


@rules("convolution_backward")
def convolution_backward(
    op: Context,
    grad: Sym,
    x: Sym,
    weight: Sym,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Sym, Sym, Sym]:
    geometry = _geometry(weight, stride, padding, dilation, groups)
    if transposed:
        unreached = _trim_output_padding(geometry, output_padding)
        reached = p.pad(grad, 0, [0] * len(unreached), [-amount for amount in unreached])
        grad_x = p.conv(reached, weight, **geometry)
        grad_weight = p.conv_weight_grad(x, reached, weight.shape, **geometry)
    else:
        grad_x = p.conv_input_grad(grad, weight, x.shape, **geometry)
        grad_weight = p.conv_weight_grad(grad, x, weight.shape, **geometry)
    return grad_x, grad_weight, c.total(grad, [0, *range(2, grad.ndim)]).flatten()


@rules("_grouped_mm")
def grouped_mm(
    op: Context,
    left: Sym,
    right: Sym,
    offs: Sym | None = None,
    bias: Sym | None = None,
    out_dtype: Any = None,
) -> Sym:
    """`offs` is an operand and not a constant, since a what-if may route rows to other experts."""
    if bias is not None:
        raise BodyError("no kernel takes a bias yet")
    left, right = left.widen(), right.widen()
    if offs is None:
        return p.dot(left, right)
    if left.ndim == 3:
        return _rows_by_group(right.transposed(), left.transposed(), offs).transposed()
    if right.ndim == 3:
        return _rows_by_group(left, right, offs)
    groups, rows = _tiles(offs, right.shape[0])
    parts = p.dot(_rows_of(left.transposed(), rows).transposed(), _rows_of(right, rows))
    return p.scatter(parts.full(0, [offs.size, *parts.shape[1:]]), parts, [groups], "sum")


def _rows_by_group(left: Sym, right: Sym, ends: Sym) -> Sym:
    """Rows after the last group are 0, where the kernel leaves them unwritten."""
    groups, rows = _tiles(ends, left.shape[0])
    parts = p.dot(_rows_of(left, rows), p.gather(right, [groups]))
    blank = parts.full(0, [left.shape[0] + 1, right.shape[2]])
    return p.scatter(blank, parts, [rows], "set").slice(0, 0, left.shape[0])


def _rows_of(x: Sym, rows: Sym) -> Sym:
    return p.gather(p.pad(x, 0, [0, 0], [1, 0]), [rows])


def _tiles(ends: Sym, size: int) -> tuple[Sym, Sym]:
    """Cuts the groups into tiles of one height, of which there are at most twice as many.

    Returns each tile's group and rows. A group's last tile is padded with the row number `size`.
    This gives fixed shapes whatever the groups' sizes. With `ends` [1, 6] the height is 3:

        groups  [0,         1,         1,         1        ]
        rows    [[0, 6, 6], [1, 2, 3], [4, 5, 6], [6, 6, 6]]
    """
    body, count = ends.body, ends.size
    height = max(-(-size // count), 1)
    ends = c.clamp(ends.to(DType.INT64), 0, size)
    starts = p.pad(ends, 0, [1], [-1])
    needed = (ends - starts + (height - 1)) / height
    after = p.scan(needed, "sum", 0)
    tiles = body.iota(count + size // height)
    passed = (after.slice(0, 0, count - 1).unsqueeze(0) <= tiles.unsqueeze(1)).to(DType.INT64)
    groups = c.total(passed, [1]).squeeze(1)
    first = p.gather(starts - (after - needed) * height, [groups]) + tiles * height
    rows = first.unsqueeze(1) + body.iota(height)
    return groups, p.select(rows < p.gather(ends, [groups]).unsqueeze(1), rows, size)


def is_product(info: OperatorInfo) -> bool:
    return info.base_name in rules


def may_use_tf32(info: OperatorInfo, args: Sequence[Any]) -> bool:
    """Whether PyTorch's settings let this call's kernel round its float32 factors."""
    if not is_product(info) or not args[0].is_cuda:
        return False
    if args[0].dtype is not torch.float32:
        return False
    older = newer = torch.backends.cuda.matmul
    if "convolution" in info.base_name:
        older, newer = torch.backends.cudnn, getattr(torch.backends.cudnn, "conv", None)
    # From PyTorch 2.9 on, reading the older flag raises once the newer one has been set.
    precision = getattr(newer, "fp32_precision", None)
    return bool(older.allow_tf32) if precision is None else precision == "tf32"
