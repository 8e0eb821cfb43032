"""When an update may run unrecorded. Recording one copies the parameters and the moments."""

from typing import Any

import torch
from torch import optim

_WELL_BEHAVED = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)
_WIDE_TYPES = (torch.float32, torch.float64, torch.bfloat16)
# The update of a smaller model is recorded anyway.
_SMALL_BYTES = 8 << 20
# Its square, summed over any number of steps, is still far from overflowing.
_MAX_GRADIENT_NORM = 1e12
_MAX_SETTING = 1e3
_LEAST_EPSILON = 1e-20


def cannot_overflow(optimizer: Any, gradient_norm: float | None) -> bool:
    """Whether the update is large, and certain to turn finite state into finite state."""
    if type(optimizer) not in _WELL_BEHAVED or gradient_norm is None:
        return False
    nbytes = 0
    for group in optimizer.param_groups:
        if not _has_plain_settings(group):
            return False
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.dtype not in _WIDE_TYPES:
                return False
            nbytes += parameter.nbytes
    return nbytes > _SMALL_BYTES and gradient_norm < _MAX_GRADIENT_NORM


def _has_plain_settings(group: dict[str, Any]) -> bool:
    sizes = [float(group.get(name, 0)) for name in ("lr", "weight_decay", "lr_decay")]
    decays = [*group.get("betas", ()), group.get("momentum", 0), group.get("dampening", 0)]
    return (
        all(0 <= size < _MAX_SETTING for size in sizes)
        and all(0 <= decay < 1 for decay in decays)
        and sizes[0] * sizes[1] <= 1
        and group.get("eps", 1) >= _LEAST_EPSILON
    )
