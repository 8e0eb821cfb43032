"""Finds the operands that a CUDA kernel would assert on, before it is launched.

After a device-side assert the process can never read the GPU again, so there would be no trace.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from nanhunt.torch import internals
from nanhunt.torch.core import tensors
from nanhunt.torch.core.operators import OperatorInfo

# Each takes an op's arguments by name, and says what is wrong with their values.
Check = Callable[..., str | None]


class DeviceAssertError(RuntimeError):
    """Raised in place of a launch that would have ended in a device-side assert."""


def error_for(
    info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any]
) -> DeviceAssertError | None:
    """The error to raise in place of an op of `CHECKS`, or None. It waits for the device."""
    first = args[0]
    if not (tensors.is_on_gpu(first) and tensors.is_plain(first) and first.numel()):
        return None
    if internals.in_backward_pass():
        # A backward op uses indexes that were checked in the forward pass.
        return None
    arguments = info.bind(args, kwargs)
    if info.base_name == "bernoulli" and "p" not in info.argument_names:
        arguments["p"] = first
    # If the shapes or types are wrong, the op says so itself.
    with suppress(Exception), torch.no_grad():
        if problem := CHECKS[info.base_name](**arguments):
            reason = "nanhunt stopped the launch, which would have ended in a device-side assert"
            return DeviceAssertError(f"{info.name}: {problem}; {reason}")
    return None


def _outside(values: torch.Tensor, lowest: float, highest: float) -> float | None:
    extremes = tensors.extremes(values) if values.numel() else ()
    return next((x for x in extremes if not lowest <= x <= highest), None)


def _index(index: torch.Tensor, size: int, wraps: bool = False, what: str = "index") -> str | None:
    found = _outside(index, -size * wraps, size - 1)
    return None if found is None else f"{what} {found} is out of bounds for size {size}"


def _probability(values: Any) -> str | None:
    found = _outside(values, 0, 1) if isinstance(values, torch.Tensor) else None
    return None if found is None else f"{found} is not between 0 and 1"


def _along(self: torch.Tensor, dim: int, index: torch.Tensor, **rest: Any) -> str | None:
    return _index(index, self.shape[dim])


def _written(self: torch.Tensor, dim: int, index: torch.Tensor, **rest: Any) -> str | None:
    # The deterministic kernels are those of `index_put`, which takes negative indexes.
    return _index(index, self.shape[dim], wraps=torch.are_deterministic_algorithms_enabled())


def _scattered(self: torch.Tensor, dim: int, index: torch.Tensor, **rest: Any) -> str | None:
    if "value" not in rest:
        return _written(self, dim, index)
    # The kernel that writes a number tests only the upper bound.
    return _index(index.clamp(min=0), self.shape[dim])


def _filled(self: torch.Tensor, dim: int, index: torch.Tensor, **rest: Any) -> str | None:
    return _index(index, self.shape[dim], wraps=True)


def _flat(self: torch.Tensor, index: torch.Tensor, **rest: Any) -> str | None:
    return _index(index, self.numel(), wraps=True)


def _rows(weight: torch.Tensor, indices: torch.Tensor, **rest: Any) -> str | None:
    return _index(indices, weight.shape[0])


def _indexes(self: torch.Tensor, indices: Sequence[torch.Tensor | None], **rest: Any) -> str | None:
    given = [(x, size) for x, size in zip(indices, self.shape, strict=False) if x is not None]
    # Next to a mask or an empty index, the other indexes may never be read.
    may_be_unread = any(x.dtype in (torch.bool, torch.uint8) or not x.numel() for x, _ in given)
    if may_be_unread or rest.get("unsafe"):
        return None
    return next(filter(None, (_index(x, size, wraps=True) for x, size in given)), None)


def _labels(self: torch.Tensor, target: torch.Tensor, ignore_index: int, **rest: Any) -> str | None:
    labels, classes = target.long(), self.shape[min(1, self.ndim - 1)]
    return _index(labels.masked_fill(labels == ignore_index, 0), classes, what="target")


def _classes(self: torch.Tensor, num_classes: int = -1) -> str | None:
    found = _outside(self, 0, math.inf if num_classes == -1 else num_classes - 1)
    return None if found is None else f"class {found} is out of bounds"


def _rates(self: torch.Tensor, **rest: Any) -> str | None:
    found = _outside(self, 0, math.inf)
    return None if found is None else f"{found} is no rate"


def _weights(self: torch.Tensor, **rest: Any) -> str | None:
    if (found := _outside(self, 0, torch.finfo(self.dtype).max)) is not None:
        return f"the probabilities hold {found}"
    return None if self.amax(-1).all() else "a row of probabilities is all 0"


LOSSES: dict[str, Check] = {
    "nll_loss_forward": _labels,
    "nll_loss2d_forward": _labels,
    "binary_cross_entropy": lambda self, target, **rest: _probability(self) or _probability(target),
}
CHECKS: dict[str, Check] = {
    **LOSSES,
    **dict.fromkeys(("embedding", "_embedding_bag", "_embedding_bag_forward_only"), _rows),
    **dict.fromkeys(("gather", "index_select"), _along),
    **dict.fromkeys(("scatter_add", "scatter_reduce"), _written),
    **dict.fromkeys(("index_add", "index_copy", "index_reduce"), _written),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), _indexes),
    **dict.fromkeys(("take", "put"), _flat),
    "scatter": _scattered,
    "index_fill": _filled,
    "one_hot": _classes,
    "multinomial": _weights,
    "poisson": _rates,
    "bernoulli": lambda self, p=None, **rest: _probability(p),
}
