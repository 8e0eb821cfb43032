"""The fused attention kernel of the CPU, whose arithmetic those of CUDA share."""

from nanhunt.lowering.attention import attend, gradients
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.torch.lowering.rules import Op, Rules

rules = Rules()


@rules("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    op: Op,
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
    op: Op,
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
