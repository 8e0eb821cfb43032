"""Ops that PyTorch emits only on CUDA, so that a trace from a GPU replays anywhere.

cuDNN's batch norm, `native_dropout` and the fused optimizers share the rules of their families.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.attention import gradients
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.indexing import positions
from nanhunt.torch.core.operators import OperatorInfo
from nanhunt.torch.lowering import attention, products
from nanhunt.torch.lowering.rules import Op, Rules

rules = Rules()


def is_product(info: OperatorInfo) -> bool:
    return info.base_name in products.rules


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


def _attention_results(op: Op, output: Sym, logsumexp: Sym) -> list[Sym | None]:
    """The results after these two are seeds and the like, which no gradient's body reads."""
    results: list[Sym | None] = [
        None if result is None else op.body.constant(0, *result) for result in op.results
    ]
    results[0] = output
    wanted = op.results[1]
    if wanted is not None and math.prod(wanted.shape) > 0:
        # The efficient kernel pads its rows (see `without_padding`), and cuDNN adds an axis.
        padding = wanted.shape[2] - logsumexp.shape[2]
        if padding:
            logsumexp = p.pad(logsumexp, 0, [0, 0, 0], [0, 0, padding])
        results[1] = logsumexp.reshape(wanted.shape)
    return results


def _attention_gradients(
    op: Op, grad: Sym, inputs: Sequence[Sym], output: Sym, logsumexp: Sym, **options: Any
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
def flash_attention(
    op: Op,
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
    results = attention.flash_attention(op, query, key, value, dropout, scale=scale, **mask)
    return _attention_results(op, *results)


@rules("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def attention_with_bias(
    op: Op,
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
    results = attention.flash_attention(op, query, key, value, dropout, is_causal, bias, scale)
    return _attention_results(op, *results)


@rules("_scaled_dot_product_flash_attention_backward")
def flash_attention_backward(
    op: Op, grad: Sym, *args: Any, scale: float | None = None
) -> Sequence[Sym]:
    query, key, _, output, logsumexp, _, _, _, _, dropout, is_causal, _, _ = args
    options = {"dropout": dropout, "scale": scale, **_flash_mask(query, key, is_causal)}
    return _attention_gradients(op, grad, args[:3], output, logsumexp, **options)[:3]


@rules("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(
    op: Op, grad: Sym, *args: Any, scale: float | None = None
) -> Sequence[Sym]:
    bias, output, logsumexp, _, _, dropout, _, *is_causal = args[3:]
    options = {"dropout": dropout, "scale": scale, "attn_mask": bias, "is_causal": any(is_causal)}
    return _attention_gradients(op, grad, args[:3], output, logsumexp, **options)


@rules("_scaled_dot_product_cudnn_attention_backward")
def cudnn_attention_backward(
    op: Op, grad: Sym, *args: Any, scale: float | None = None
) -> Sequence[Sym]:
    output, logsumexp, _, _, bias, _, _, _, _, dropout, is_causal = args[3:]
    options = {"dropout": dropout, "scale": scale, "attn_mask": bias, "is_causal": is_causal}
    return _attention_gradients(op, grad, args[:3], output, logsumexp, **options)[:3]


def _gates(gates: Sym, bias: Sym | None, count: int) -> list[Sym]:
    gates = gates.widen() if bias is None else gates.widen() + bias.widen()
    size = gates.shape[1] // count
    return [gates.slice(1, part * size, (part + 1) * size) for part in range(count)]


@rules("_thnn_fused_lstm_cell")
def lstm_cell(
    op: Op,
    from_input: Sym,
    from_hidden: Sym,
    memory: Sym,
    input_bias: Sym | None = None,
    hidden_bias: Sym | None = None,
) -> tuple[Sym, Sym, Sym]:
    pairs = zip(_gates(from_input, input_bias, 4), _gates(from_hidden, hidden_bias, 4), strict=True)
    drives = [first + second for first, second in pairs]
    admit, keep, emit = (p.logistic(drives[part]) for part in (0, 1, 3))
    candidate = p.tanh(drives[2])
    new_memory = keep * memory.widen() + admit * candidate
    return emit * p.tanh(new_memory), new_memory, p.concat([admit, keep, candidate, emit], 1)


@rules("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    op: Op,
    grad_hidden: Sym | None,
    grad_memory: Sym | None,
    old_memory: Sym,
    memory: Sym,
    workspace: Sym,
    has_bias: bool,
) -> tuple[Sym, Sym, Sym]:
    admit, keep, candidate, emit = _gates(workspace, None, 4)
    squashed = p.tanh(memory.widen())
    outer, inner = (
        squashed.full(0) if grad is None else grad.widen() for grad in (grad_hidden, grad_memory)
    )
    inner = inner + outer * emit * (1 - squashed * squashed)
    parts = [
        inner * candidate * (1 - admit) * admit,
        inner * old_memory.widen() * (1 - keep) * keep,
        inner * admit * (1 - candidate * candidate),
        outer * squashed * (1 - emit) * emit,
    ]
    grad_gates = p.concat(parts, 1).to(workspace.dtype)
    return grad_gates, inner * keep, c.total(grad_gates, [0]).flatten()


@rules("_thnn_fused_gru_cell")
def gru_cell(
    op: Op,
    from_input: Sym,
    from_hidden: Sym,
    hidden: Sym,
    input_bias: Sym | None = None,
    hidden_bias: Sym | None = None,
) -> tuple[Sym, Sym]:
    inputs, recurrent = _gates(from_input, input_bias, 3), _gates(from_hidden, hidden_bias, 3)
    reset, keep = (p.logistic(inputs[part] + recurrent[part]) for part in (0, 1))
    candidate = p.tanh(inputs[2] + reset * recurrent[2])
    workspace = p.concat([reset, keep, candidate, hidden.widen(), recurrent[2]], 1)
    return candidate + keep * (hidden.widen() - candidate), workspace


@rules("_thnn_fused_gru_cell_backward")
def gru_cell_backward(op: Op, grad: Sym, workspace: Sym, has_bias: bool) -> list[Sym]:
    reset, keep, candidate, hidden, recurrent = _gates(workspace, None, 5)
    grad = grad.widen()
    grad_keep = grad * (hidden - candidate) * (1 - keep) * keep
    grad_candidate = grad * (1 - keep) * (1 - candidate * candidate)
    grad_reset = grad_candidate * recurrent * (1 - reset) * reset
    grad_gates = [
        p.concat([grad_reset, grad_keep, last], 1).to(workspace.dtype)
        for last in (grad_candidate, grad_candidate * reset)
    ]
    return [*grad_gates, grad * keep, *(c.total(gates, [0]).flatten() for gates in grad_gates)]
