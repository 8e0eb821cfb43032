"""Expresses PyTorch's operators in primitives.

A hand-written rule comes first, then PyTorch's own decomposition. Failing both, the op is opaque.
"""

from nanhunt.torch.lowering.lowerer import (
    can_wait,
    has_masks,
    lower,
    lower_allocation,
    lower_reinterpretation,
    lower_resolution,
    takes_masks,
)
from nanhunt.torch.lowering.products import is_product, may_use_tf32
from nanhunt.torch.lowering.randomness import has_draws, random_draws

__all__ = [
    "can_wait",
    "has_draws",
    "has_masks",
    "is_product",
    "lower",
    "lower_allocation",
    "lower_reinterpretation",
    "lower_resolution",
    "may_use_tf32",
    "random_draws",
    "takes_masks",
]
