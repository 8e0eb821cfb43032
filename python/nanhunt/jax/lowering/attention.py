"""cuDNN's fused attention, behind `jax.nn.dot_product_attention(implementation="cudnn")`."""

import math
from collections.abc import Sequence
from typing import Any

from nanhunt.jax.lowering.context import Context
from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.attention import attend, gradients
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.indexing import positions
from nanhunt.lowering.rules import Rules

rules = Rules()

# JAX's `AttentionLayout.BNTH`.
_HEADS_FIRST = 1


def _swapped(eqn: Context, x: Sym) -> Sym:
    """Converts between the kernel's layout and `[batch, head, row, feature]`, either way."""
    return x if eqn.param("layout") == _HEADS_FIRST else x.permute([0, 2, 1, 3])


def _options(eqn: Context, query: Sym, key: Sym, bias: Sym, others: Sequence[Sym]) -> Any:
    kind, window = eqn.param("mask_type").name, eqn.param("sliding_window_length")
    if eqn.param("dropout_rate"):
        raise BodyError("the kernel's random draws are unknown")
    if kind not in ("NO_MASK", "CAUSAL") or any(math.prod(x.shape) for x in others):
        raise BodyError("what the kernel leaves in padded, packed or paged rows is unknown")
    if query.ndim != 4:
        raise BodyError("the kernel has further batch axes")
    mask = bias.widen() if eqn.param("variadic_args")[0] else None
    if window is not None:
        zeros = query.widen().full(0, [_swapped(eqn, x).shape[2] for x in (query, key)])
        is_near = positions(zeros, 1) > positions(zeros, 0) - window
        mask = p.select(is_near, zeros if mask is None else mask, -math.inf)
    is_causal = kind == "CAUSAL" or window is not None
    return {"is_causal": is_causal, "attn_mask": mask, "scale": eqn.param("scale")}


@rules("dot_product_attention_fwd_wrapper")
def forward(eqn: Context, query: Sym, key: Sym, value: Sym, bias: Sym, *others: Sym) -> list[Sym]:
    options = _options(eqn, query, key, bias, others)
    query, key, value = (_swapped(eqn, x) for x in (query, key, value))
    output, logsumexp = attend(query, key, value, **options)
    return [_swapped(eqn, output).to(eqn.dtype), logsumexp][: 1 + eqn.param("is_training")]


@rules("dot_product_attention_bwd_wrapper")
def backward(eqn: Context, query: Sym, key: Sym, value: Sym, bias: Sym, *rest: Sym) -> list[Sym]:
    *others, logsumexp, output, grad = rest
    options = _options(eqn, query, key, bias, others)
    grad, query, key, value, output = (_swapped(eqn, x) for x in (grad, query, key, value, output))
    *grads, of_scores = gradients(
        grad, query, key, value, output, logsumexp, factor_type=eqn.dtype, **options
    )
    results = [_swapped(eqn, x).to(eqn.dtype) for x in grads]
    if eqn.param("variadic_args")[1]:
        shared = [axis for axis, size in enumerate(bias.shape) if size != of_scores.shape[axis]]
        results.append((c.total(of_scores, shared) if shared else of_scores).to(bias.dtype))
    return results
