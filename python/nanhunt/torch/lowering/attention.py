"""The fused attention kernels of the CPU and of CUDA, which share their arithmetic."""

import math
from collections.abc import Sequence
from typing import Any

from nanhunt.lowering import primitives as p
from nanhunt.lowering.attention import attend, gradients
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.indexing import positions
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context

rules = Rules()


@rules("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    op: Context,
    query: Sym,
    key: Sym,
    value: Sym,
    dropout: float = 0,
    is_causal: bool = False,
    attn_mask: Sym | None = None,
    scale: float | None = None,
) -> tuple[Sym, Sym]:
    if dropout:
        raise BodyError("the kernel's random draws are unknown")
    return attend(query, key, value, is_causal, attn_mask, scale)


@rules("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    op: Context,
    grad: Sym,
    query: Sym,
    key: Sym,
    value: Sym,
    output: Sym,
    logsumexp: Sym,
    dropout: float,
    is_causal: bool,
    attn_mask: Sym | None = None,
    scale: float | None = None,
) -> tuple[Sym, Sym, Sym]:
    inputs = grad, query, key, value, output, logsumexp
    return gradients(*inputs, is_causal, attn_mask, scale, query.dtype.compute_type)[:3]


def _attention_results(op: Context, output: Sym, logsumexp: Sym) -> list[Sym | None]:
    """The kernel's other results, such as seeds, are zeros here: no gradient's body reads them."""
    results: list[Sym | None] = [
        None if result is None else op.body.constant(0, *result) for result in op.results
    ]
    results[0] = output
    wanted = op.results[1]
    if wanted is not None and math.prod(wanted.shape) > 0:
        # The efficient kernel pads its rows, and cuDNN adds an axis.
        padding = wanted.shape[2] - logsumexp.shape[2]
        if padding:
            logsumexp = p.pad(logsumexp, 0, [0, 0, 0], [0, 0, padding])
        results[1] = logsumexp.reshape(wanted.shape)
    return results


def _attention_gradients(
    op: Context, grad: Sym, inputs: Sequence[Sym], output: Sym, logsumexp: Sym, **options: Any
) -> tuple[Sym, Sym, Sym, Sym]:
    query, key, value = inputs
    if options.pop("dropout"):
        raise BodyError("the kernel's random draws are unknown")
    logsumexp = logsumexp.slice(2, 0, query.shape[2]).reshape(query.shape[:3])
    return gradients(grad, query, key, value, output, logsumexp, factor_type=query.dtype, **options)


def _flash_mask(query: Sym, key: Sym, is_causal: bool) -> dict[str, Any]:
    """Unlike the other kernels, flash attention lines the last query up with the last key."""
    queries, keys = query.shape[2], key.shape[2]
    if not is_causal or queries == keys:
        return {"is_causal": is_causal, "attn_mask": None}
    zeros = query.widen().full(0, [queries, keys])
    visible = positions(zeros, 1) <= positions(zeros, 0) + (keys - queries)
    return {"is_causal": False, "attn_mask": p.select(visible, zeros, -math.inf)}


@rules("_scaled_dot_product_flash_attention")
def cuda_flash_attention(
    op: Context,
    query: Sym,
    key: Sym,
    value: Sym,
    dropout: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Sym | None]:
    if return_debug_mask:
        raise BodyError("the layout of the debug mask is unknown")
    mask = _flash_mask(query, key, is_causal)
    results = flash_attention(op, query, key, value, dropout, scale=scale, **mask)
    return _attention_results(op, *results)


@rules("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def attention_with_bias(
    op: Context,
    query: Sym,
    key: Sym,
    value: Sym,
    bias: Sym | None,
    with_logsumexp: bool,
    dropout: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Sym | None]:
    if return_debug_mask:
        raise BodyError("the layout of the debug mask is unknown")
    results = flash_attention(op, query, key, value, dropout, is_causal, bias, scale)
    return _attention_results(op, *results)


@rules("_scaled_dot_product_flash_attention_backward")
def cuda_flash_attention_backward(
    op: Context, grad: Sym, *args: Any, scale: float | None = None
) -> Sequence[Sym]:
    query, key, _, output, logsumexp, _, _, _, _, dropout, is_causal, _, _ = args
    options = {"dropout": dropout, "scale": scale, **_flash_mask(query, key, is_causal)}
    return _attention_gradients(op, grad, args[:3], output, logsumexp, **options)[:3]


@rules("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(
    op: Context, grad: Sym, *args: Any, scale: float | None = None
) -> Sequence[Sym]:
    bias, output, logsumexp, _, _, dropout, _, *is_causal = args[3:]
    options = {"dropout": dropout, "scale": scale, "attn_mask": bias, "is_causal": any(is_causal)}
    return _attention_gradients(op, grad, args[:3], output, logsumexp, **options)


@rules("_scaled_dot_product_cudnn_attention_backward")
def cudnn_attention_backward(
    op: Context, grad: Sym, *args: Any, scale: float | None = None
) -> Sequence[Sym]:
    output, logsumexp, _, _, bias, _, _, _, _, dropout, is_causal = args[3:]
    options = {"dropout": dropout, "scale": scale, "attn_mask": bias, "is_causal": is_causal}
    return _attention_gradients(op, grad, args[:3], output, logsumexp, **options)[:3]
