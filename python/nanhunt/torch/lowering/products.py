"""Matrix products and convolutions."""

from collections.abc import Callable, Sequence
from typing import Any

from nanhunt.torch.lowering.rules import Op, Rules, per_axis
from nanhunt.trace import composites as c
from nanhunt.trace import primitives as p
from nanhunt.trace.body import Scalar, Sym

rules = Rules()


@rules("mm", "bmm")
def matmul(op: Op, left: Sym, right: Sym) -> Sym:
    return p.dot(left, right)


@rules("mv")
def mv(op: Op, matrix: Sym, vector: Sym) -> Sym:
    return p.dot(matrix, vector.unsqueeze(1)).squeeze(1)


@rules("dot")
def dot(op: Op, left: Sym, right: Sym) -> Sym:
    return p.dot(left.unsqueeze(0), right.unsqueeze(1)).reshape([])


@rules("vdot")
def vdot(op: Op, left: Sym, right: Sym) -> Sym:
    return dot(op, c.conjugate(left), right)


def _plus_bias(product: Callable[[Op, Sym, Sym], Sym]) -> Callable[..., Sym]:
    def rule(op: Op, bias: Sym, left: Sym, right: Sym, beta: Scalar = 1, alpha: Scalar = 1) -> Sym:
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
    """Takes it out of the geometry's padding. Gives the rest, which no input reaches."""
    amounts = per_axis(output_padding, len(geometry["high"]))
    left = [high - amount for high, amount in zip(geometry["high"], amounts, strict=True)]
    geometry["high"] = [max(amount, 0) for amount in left]
    return [max(-amount, 0) for amount in left]


@rules("convolution", "_convolution")
def convolution(
    op: Op,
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
    op: Op,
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
