"""Random ops. What they drew is stored as a leaf, which the body passes on."""

from collections.abc import Sequence
from typing import Any

import torch

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Operand, Sym
from nanhunt.lowering.rules import Rules
from nanhunt.torch.core import tensors
from nanhunt.torch.core.operators import OperatorInfo
from nanhunt.torch.lowering.context import Context
from nanhunt.torch.lowering.linalg import SIGNED_RESULTS, chosen_signs
from nanhunt.torch.lowering.sorting import BREAKING_TIES, chosen_positions

rules = Rules()


def random_draws(info: OperatorInfo, results: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
    """The tensors to store for `Context.draws`. Masks are stored as bool, to save space."""
    drawn = results[-1] if info.base_name in _DRAWING and results else None
    if drawn is None or not tensors.is_plain(drawn):
        return chosen_signs(info.base_name, results) or chosen_positions(info.base_name, results)
    dtype = torch.bool if info.base_name == "bernoulli" else drawn.dtype
    return [drawn.to(dtype, copy=True, memory_format=torch.contiguous_format)]


def has_draws(info: OperatorInfo) -> bool:
    return any(info.base_name in names for names in (_DRAWING, SIGNED_RESULTS, BREAKING_TIES))


def _drawn(op: Context) -> list[Sym]:
    """The stored draws in the result's type. Empty if the op raised."""
    return [draw.to(op.result.dtype) for draw in op.draws]


@rules("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like")
@rules("uniform", "random", "exponential", "cauchy", "log_normal", "geometric")
def draw(op: Context, *args: Any, **options: Any) -> Sym:
    return op.draws[0]


@rules("normal")
def normal(op: Context, *args: Any, **options: Any) -> Sym | list[Sym]:
    if not op.draws and len(args) > 1 and isinstance(args[1], Sym):
        p.check(args[1] >= 0, "the standard deviation must not be negative")
        return []
    # `normal_` only overwrites its tensor. Otherwise tensors are the mean or the deviation.
    if not op.in_place and any(isinstance(arg, Sym) for arg in args):
        raise BodyError("the draw cannot be told apart from the mean and the deviation")
    return op.draws[0]


@rules("bernoulli")
def bernoulli(op: Context, x: Sym, probability: Operand | None = None, **options: Any) -> list[Sym]:
    probability = x if probability is None and not op.in_place else probability
    if isinstance(probability, Sym):
        p.check((probability >= 0) & (probability <= 1), "probabilities must be between 0 and 1")
    return _drawn(op)


@rules("poisson")
def poisson(op: Context, rate: Sym, *args: Any, **options: Any) -> list[Sym]:
    p.check(rate >= 0, "the rate must not be negative")
    return _drawn(op)


@rules("multinomial")
def multinomial(op: Context, weights: Sym, *args: Any, **options: Any) -> list[Sym]:
    p.check(p.is_finite(weights) & (weights >= 0), "probabilities must be finite and not negative")
    p.check(c.total(weights.widen(), [-1]) > 0, "probabilities must not all be 0")
    return _drawn(op)


@rules("native_dropout")
def dropout(op: Context, x: Sym, probability: float, training: bool | None) -> tuple[Sym, Sym]:
    (mask,) = op.draws
    if training is False:
        return x, mask
    return dropout_backward(op, x, mask, 0 if probability == 1 else 1 / (1 - probability)), mask


@rules("_fused_dropout")
def fused_dropout(op: Context, x: Sym, keep_probability: float, **options: Any) -> tuple[Sym, Sym]:
    return dropout(op, x, 1 - keep_probability, True)


# Every rule above this line reads `op.draws`.
_DRAWING = frozenset(rules)


@rules("native_dropout_backward", "_masked_scale")
def dropout_backward(op: Context, grad: Sym, mask: Sym, scale: float) -> Sym:
    grad = grad.widen()
    return grad * mask.to(grad.dtype) * scale
