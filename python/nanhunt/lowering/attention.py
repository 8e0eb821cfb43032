"""The arithmetic that fused attention kernels share. The axes are [batch, head, row, feature]."""

import math

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.indexing import positions
from nanhunt.trace.dtypes import DType


def _for_each_head(x: Sym, heads: int) -> Sym:
    """Repeats keys or values that several query heads share."""
    batch, own_heads, *rest = x.shape
    repeated = x.widen().unsqueeze(2).broadcast([batch, own_heads, heads // own_heads, *rest])
    return repeated.reshape([batch, heads, *rest])


def _for_shared_heads(grad: Sym, like: Sym) -> Sym:
    """The gradient of `_for_each_head`."""
    batch, own_heads, *rest = like.shape
    if grad.shape == like.shape:
        return grad
    grouped = grad.reshape([batch, own_heads, grad.shape[1] // own_heads, *rest])
    return c.total(grouped, [2]).squeeze(2)


def _scale(query: Sym, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _scores(query: Sym, key: Sym, is_causal: bool, mask: Sym | None, scale: float | None) -> Sym:
    keys = _for_each_head(key, query.shape[1])
    scores = c.scaled(p.dot(query.widen(), keys.transposed()), _scale(query, scale))
    if is_causal:
        scores = p.select(positions(scores, -1) <= positions(scores, -2), scores, -math.inf)
    return scores if mask is None else scores + mask.to(scores.dtype)


def attend(
    query: Sym, key: Sym, value: Sym, is_causal: bool, attn_mask: Sym | None, scale: float | None
) -> tuple[Sym, Sym]:
    """The output, and the logsumexp of each row's scores."""
    scores = _scores(query, key, is_causal, attn_mask, scale)
    peak = p.reduce(scores, "max", [-1])
    # Unlike softmax, the kernel gives zeros for a row that is masked throughout.
    all_masked = p.eq(peak, -math.inf)
    peak = p.select(all_masked, 0, peak)
    weights = p.exp(scores - peak)
    total = p.select(all_masked, 1, c.total(weights, [-1]))
    output = p.dot(weights, _for_each_head(value, query.shape[1])) / total
    return output, (peak + p.log(total)).squeeze(-1)


def gradients(
    grad: Sym,
    query: Sym,
    key: Sym,
    value: Sym,
    output: Sym,
    logsumexp: Sym,
    is_causal: bool,
    attn_mask: Sym | None,
    scale: float | None,
    factor_type: DType,
) -> tuple[Sym, Sym, Sym, Sym]:
    """The gradients of query, key, value and mask.

    Kernels round the gradient of the scores to `factor_type` for their products. It may overflow.
    """
    grad, heads = grad.widen(), query.shape[1]
    weights = p.exp(_scores(query, key, is_causal, attn_mask, scale) - logsumexp.unsqueeze(-1))
    grad_weights = p.dot(grad, _for_each_head(value, heads).transposed())
    grad_scores = weights * (grad_weights - c.total(grad * output.widen(), [-1]))
    grad_scores = grad_scores.to(factor_type).widen()
    grad_query = p.dot(grad_scores, _for_each_head(key, heads))
    grad_key = p.dot(grad_scores.transposed(), query.widen())
    return (
        c.scaled(grad_query, _scale(query, scale)),
        _for_shared_heads(c.scaled(grad_key, _scale(query, scale)), key),
        _for_shared_heads(p.dot(weights.transposed(), grad), value),
        grad_scores,
    )
