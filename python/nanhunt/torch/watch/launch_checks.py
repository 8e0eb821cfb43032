"""Runs the checks of `device_asserts` before CUDA's kernels, in a step that is not recorded.

The overriding kernels are never removed, and check nothing outside a watched step.
"""

import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from nanhunt.torch import internals
from nanhunt.torch.core import device_asserts, operators, tensors
from nanhunt.torch.core.operators import OperatorInfo

# Each check waits for the GPU, so only this many are made in a forward pass. Losses are always
# checked.
_CHECKS_PER_PASS = 16


class _Thread(threading.local):
    # None outside a step.
    budget: int | None = None


_thread = _Thread()


def allow() -> None:
    """Renews the budget of checks, where a forward pass may begin."""
    _thread.budget = _CHECKS_PER_PASS


def stop() -> None:
    _thread.budget = None


@torch.compiler.disable
def _launch(info: OperatorInfo, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    budget = _thread.budget
    is_loss = info.base_name in device_asserts.LOSSES
    if budget is None or not (budget > 0 or is_loss) or tensors.is_capturing():
        return kernel.call_boxed(keys, *args, **kwargs)
    # The kernel may call others, which need no second check.
    _thread.budget = None
    try:
        if (error := device_asserts.error_for(info, args, kwargs)) is not None:
            raise error
        return kernel.call_boxed(keys, *args, **kwargs)
    finally:
        _thread.budget = budget - 1


def _checked_operators(key: str) -> Iterator[OperatorInfo]:
    """The checked ops that have a kernel of their own. Others, such as `embedding`, call these."""
    names = (name + ending for name in device_asserts.CHECKS for ending in ("", "_"))
    for packet in filter(None, (getattr(torch.ops.aten, name, None) for name in names)):
        for info in (operators.describe(getattr(packet, x)) for x in packet.overloads()):
            if not info.out_arguments and internals.has_kernel(info.operator, key):
                yield info


@functools.cache
def install() -> Any:
    """Returns the library, which the cache must keep alive for its kernels to last."""
    if not hasattr(torch.library, "get_kernel"):
        return None
    library, key = torch.library.Library("aten", "IMPL"), tensors.GPU.upper()
    with warnings.catch_warnings():
        # PyTorch warns of the first kernel that is overridden.
        warnings.simplefilter("ignore")
        for info in _checked_operators(key):
            launch = functools.partial(_launch, info, torch.library.get_kernel(info.operator, key))
            library.impl(info.operator, launch, key, with_keyset=True)
    return library
