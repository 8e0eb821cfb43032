"""`cdist` and `pdist`. For the Euclidean distance of many points PyTorch uses a product instead."""

import math

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.indexing import positions
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.arithmetic import sign
from nanhunt.torch.lowering.context import Context
from nanhunt.torch.lowering.reductions import norm_along

rules = Rules()

# A body holds all pairwise differences at once, which the kernels do not.
_MAX_DIFFERENCES = 1 << 26


def _differences(first: Sym, second: Sym) -> Sym:
    """With shape `[..., first's points, second's points, coordinates]`."""
    differences = first.widen().unsqueeze(-2) - second.widen().unsqueeze(-3)
    if differences.size > _MAX_DIFFERENCES:
        raise BodyError("the differences would take too much memory")
    return differences


def _shares(op: Context, grad: Sym, differences: Sym, order: float, distances: Sym) -> Sym:
    """What each pair adds to the gradient of its first point."""
    grad, distances = grad.widen().unsqueeze(-1), distances.widen().unsqueeze(-1)
    if order == 0:
        return differences.full(0, differences.shape)
    if order == 1:
        return grad * sign(op, differences)
    if math.isinf(order):
        return grad * sign(op, differences) * p.eq(abs(differences), distances).to(grad.dtype)
    if order == 2:
        return p.select(p.eq(distances, 0), 0, grad * differences / distances)
    slopes = sign(op, differences) * p.power(abs(differences), order - 1)
    is_flat = p.eq(distances, 0) | p.eq(differences, 0) if order < 1 else p.eq(distances, 0)
    return p.select(is_flat, 0, slopes * grad / p.power(distances, order - 1))


@rules("_cdist_forward")
def cdist(op: Context, first: Sym, second: Sym, order: float, mode: int | None) -> Sym:
    return norm_along(_differences(first, second), order, [-1]).squeeze(-1)


@rules("_cdist_backward")
def cdist_backward(
    op: Context, grad: Sym, first: Sym, second: Sym, order: float, distances: Sym
) -> Sym:
    shares = _shares(op, grad, _differences(first, second), order, distances)
    return c.total(shares, [-2]).squeeze(-2) if shares.size else first.full(0, op.result.shape)


@rules("_pdist_forward")
def pdist(op: Context, x: Sym, order: float = 2) -> Sym:
    distances = cdist(op, x, x, order, None)
    pairs = p.nonzero(positions(distances, 0) < positions(distances, 1), op.result.shape[0])
    return p.gather(distances.flatten(), [pairs])


@rules("_pdist_backward")
def pdist_backward(op: Context, grad: Sym, x: Sym, order: float, distances: Sym) -> Sym:
    if grad.size == 0:
        return x.full(0, x.shape)
    count = x.shape[0]
    row, column = op.body.iota(count).unsqueeze(1), op.body.iota(count)
    low, high = p.minimum(row, column), p.maximum(row, column)
    is_pair = low < high
    pairs = [p.select(is_pair, low * (2 * count - 3 - low) / 2 + high - 1, 0)]
    shares = _shares(
        op, p.gather(grad, pairs), _differences(x, x), order, p.gather(distances, pairs)
    )
    return c.total(p.select(is_pair.unsqueeze(-1), shares, 0), [1]).squeeze(1)
