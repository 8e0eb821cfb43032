"""Whether an update is certain to turn finite state into finite state."""

from typing import Any

import torch
from torch import optim

from nanhunt.torch.core.model_state import optimized_by

_BOUNDED_OPTIMIZERS = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta),
)
_WIDE_TYPES = {torch.float32, torch.float64, torch.bfloat16}
# The square of this norm, summed over any number of steps, is still far from overflowing.
MAX_GRADIENT_NORM = 1e12
_MAX_SETTING = 1e3
_LEAST_EPSILON = 1e-20


def cannot_overflow(optimizer: Any, gradient_norm: float | None) -> bool:
    return type(optimizer) in _BOUNDED_OPTIMIZERS and not may_overflow(optimizer, gradient_norm)


def may_overflow(optimizer: Any, gradient_norm: float | None) -> bool:
    """Whether the gradients, types or settings could overflow, whatever the optimizer's class."""
    if not (gradient_norm or 0) < MAX_GRADIENT_NORM:
        return True
    if not {x.dtype for x in optimized_by(optimizer) if x.requires_grad} <= _WIDE_TYPES:
        return True
    return not all(map(_has_plain_settings, optimizer.param_groups))


def _has_plain_settings(group: dict[str, Any]) -> bool:
    def setting(name: str, default: float = 0) -> float:
        value = group.get(name)
        return float(value) if isinstance(value, int | float | torch.Tensor) else default

    sizes = [setting(name) for name in ("lr", "weight_decay", "lr_decay")]
    decays = [*group.get("betas", ()), *map(setting, ("momentum", "dampening", "alpha", "rho"))]
    return (
        all(0 <= size < _MAX_SETTING for size in sizes)
        and all(0 <= (decay or 0) < 1 for decay in decays)
        and sizes[0] * sizes[1] <= 1
        and setting("eps", 1) >= _LEAST_EPSILON
        # Centered RMSprop takes the root of a difference, which may be negative.
        and not group.get("centered")
    )
