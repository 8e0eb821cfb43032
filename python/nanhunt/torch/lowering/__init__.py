"""Expresses PyTorch's operators in primitives.

A hand-written rule comes first, then PyTorch's own decomposition. Failing both, the op is opaque.
"""

from nanhunt.torch.lowering.calls import (
    lower,
    lower_allocation,
    lower_reinterpretation,
    lower_resolution,
)
from nanhunt.torch.lowering.randomness import random_draws

__all__ = [
    "lower",
    "lower_allocation",
    "lower_reinterpretation",
    "lower_resolution",
    "random_draws",
]
