"""Copies a step's arguments to the host, and makes fresh ones from the copy for each re-run."""

import copy
import dataclasses
import inspect
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from nanhunt.catch.adapter import StepCall
from nanhunt.catch.reachable import SCALARS
from nanhunt.torch import internals
from nanhunt.torch.core import tensors

# A larger tensor that is passed again unchanged, such as a whole graph, is copied once.
_REUSED_BYTES = 1 << 20
_MAX_DEPTH = 8


@dataclasses.dataclass(slots=True, eq=False)
class HostCopy:
    copy: torch.Tensor
    device: torch.device
    requires_grad: bool


class _Large(NamedTuple):
    source: weakref.ref[torch.Tensor]
    version: int
    held: HostCopy


def map_leaves(change: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    """Applies `change` to each tensor or array, and rebuilds the containers around them."""
    kind = type(value)
    if kind in SCALARS or depth > _MAX_DEPTH:
        return value
    if kind is HostCopy or isinstance(value, torch.Tensor | np.ndarray):
        return change(value)
    if kind is list or kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        items = [map_leaves(change, item, depth + 1) for item in value]
        return getattr(kind, "_make", kind)(items)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_leaves(change, item, depth + 1)
        return changed
    if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__") and not callable(value):
        changed = copy.copy(value)
        vars(changed).update(map_leaves(change, vars(value), depth + 1))
        return changed
    return value


class ArgumentCopier:
    def __init__(self) -> None:
        # The size of the last call's arguments.
        self.nbytes = 0
        self._large: dict[int, _Large] = {}

    def copy_to_host(self, call: StepCall, parameter_ids: set[int]) -> StepCall:
        earlier, self._large, self.nbytes = self._large, {}, 0
        copies: dict[int, Any] = {}

        def copy_one(item: Any) -> Any:
            if id(item) in parameter_ids or id(item) in copies:
                return copies.get(id(item), item)
            if isinstance(item, np.ndarray):
                self.nbytes += item.nbytes
                return item.copy()
            size = item.nbytes if item.layout is torch.strided else 0
            self.nbytes += size
            large = earlier.get(id(item)) if size > _REUSED_BYTES else None
            if (
                large is not None
                and large.version == internals.version_of(item)
                and large.source() is item
            ):
                held = large.held
            else:
                # From CUDA, this goes to pinned memory and waits for nothing.
                on_host = item.detach().to("cpu", non_blocking=item.is_cuda, copy=True)
                held = HostCopy(on_host, item.device, item.requires_grad)
            if size > _REUSED_BYTES and not item.is_inference():
                self._large[id(item)] = _Large(weakref.ref(item), internals.version_of(item), held)
            copies[id(item)] = held
            return held

        return _map_call(copy_one, call)


def rebuild_call(call: StepCall, on_host: bool = False) -> StepCall:
    """Makes fresh arguments from the host copies."""
    rebuilt: dict[int, torch.Tensor] = {}

    def rebuild(item: Any) -> Any:
        if not isinstance(item, HostCopy):
            return item.copy() if isinstance(item, np.ndarray) else item
        if id(item) not in rebuilt:
            fresh = item.copy.to("cpu" if on_host else item.device, copy=True)
            rebuilt[id(item)] = fresh.requires_grad_(item.requires_grad)
        return rebuilt[id(item)]

    return _map_call(rebuild, call)


def _map_call(change: Callable[[Any], Any], call: StepCall) -> StepCall:
    kwargs = map_leaves(change, dict(call.kwargs)) if call.kwargs else {}
    return StepCall(call.function, map_leaves(change, call.args), kwargs)


def batch_of(call: StepCall, parameter_ids: set[int]) -> list[tuple[str, torch.Tensor]]:
    """The tensors among the arguments, by the names of the function's parameters."""
    try:
        named = dict(inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments)
    except (TypeError, ValueError):
        named = {"batch": call.args, **call.kwargs}
    found = tensors.named_tensors("", named)
    return [(name, tensor) for name, tensor in found if id(tensor) not in parameter_ids]
