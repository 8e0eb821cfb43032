"""A copy of the training's state, which is put back into the very same objects."""

import copy
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from nanhunt.torch import internals
from nanhunt.torch.checks.objects import TrainingObjects
from nanhunt.torch.core import tensors

# Tensors outside modules are copied, smallest first, up to this total. The rest count as data.
_LOOSE_BYTES = 8 << 20
# A copy to the host waits for the device, so copies up to this total stay on the device.
_ON_DEVICE_BYTES = 64 << 20


class _Stored(NamedTuple):
    live: torch.UntypedStorage
    copy: torch.UntypedStorage


class _Gradient:
    """A gradient's copy on the host. The gradient itself may be freed meanwhile."""

    def __init__(self, gradient: torch.Tensor) -> None:
        part = internals.local_part(gradient)
        self._live, self._device = weakref.ref(gradient), part.device
        self._copy = part.detach().to("cpu", copy=True)
        self._like = internals.sharded_like(gradient)

    def restored(self) -> torch.Tensor:
        # DDP's buckets, or the program, may hold the same tensor.
        live = self._live()
        if live is None or not tensors.is_storable(live):
            return self._like(self._copy.to(self._device, copy=True))
        internals.local_part(live).data.copy_(self._copy)
        return live


class Snapshot:
    """By default it saves only small state that a step has been seen to change.

    `is_full` adds all the rest: parameters, gradients and moments. `is_thorough`, for the state
    that a re-run must restore, adds the unchanged small state and the gradients.
    """

    def __init__(
        self,
        objects: TrainingObjects,
        named: Iterable[torch.Tensor],
        is_full: bool,
        is_thorough: bool,
    ) -> None:
        self.has_parameters = False
        self.has_gradients = is_full
        self._storages: dict[int, _Stored] = {}
        # Each tensor, with an alias that outlasts an assignment to its `.data`.
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # Each DTensor, with its shard. FSDP moves the shard when it first runs.
        self._shards: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._containers: list[tuple[Any, Any]] = [(x, x.copy()) for x in objects.tables]
        self._parameters = objects.parameters
        gradients = objects.gradients()
        self._had_gradient = [gradient is not None for gradient in gradients]
        self._gradients = list(
            map(self._saved_gradient, gradients if is_full or is_thorough else ())
        )
        self._bytes_on_device = 0

        buffers, loose = objects.changing_tensors(everything=is_full or is_thorough)
        # A model may have hundreds of these, which are only ever written in place.
        self._statistics = [x for x in objects.layer_buffers() if type(x) is torch.Tensor]
        self._saved_statistics = list(map(torch.clone, self._statistics))
        for tensor in (*named, *buffers, *_small(loose)):
            self._save_tensor(tensor)
        for item in (*objects.schedulers, *objects.scalers):
            self._save_nested(vars(item))
        if is_full:
            self.add_parameters(objects)

    def add_parameters(self, objects: TrainingObjects) -> None:
        """Copies the parameters and the optimizers' state, as they are now, to the host."""
        self.has_parameters = True
        for parameter in objects.parameters:
            self._save_tensor(parameter)
        for optimizer in objects.optimizers:
            self._save_nested(optimizer.state)

    def restore(self) -> None:
        for container, contents in reversed(self._containers):
            if isinstance(container, list):
                container[:] = contents
            else:
                container.clear()
                container.update(contents)
        for live, saved in self._storages.values():
            tensors.overwrite(live, saved)
        for tensor, statistics in zip(self._statistics, self._saved_statistics, strict=True):
            tensor.data.copy_(statistics)
        for tensor, alias in self._tensors.values():
            if not (tensor.is_set_to(alias) and tensor.dtype == alias.dtype):
                tensor.data = alias
        for tensor, shard in self._shards.values():
            if not (present := internals.local_part(tensor)).is_set_to(shard):
                present.data.copy_(shard.data)
        for parameter, gradient in zip(self._parameters, self._gradients, strict=False):
            parameter.grad = gradient.restored() if type(gradient) is _Gradient else gradient
        for parameter, had in zip(self._parameters, self._had_gradient, strict=True):
            if not self._gradients and parameter.grad is not None:
                # The earlier gradients were not saved, but the undone step's must not stay.
                parameter.grad = parameter.grad.detach().zero_() if had else None

    def saved_version(self, tensor: torch.Tensor) -> torch.Tensor | None:
        _, tensor = self._shards.get(id(tensor), (None, tensor))
        if id(tensor) not in self._tensors:
            return None
        _, alias = self._tensors[id(tensor)]
        saved = self._storages[internals.storage_key(alias.untyped_storage())].copy
        return tensors.view_of(saved, tensors.layout_of(alias))

    def _save_tensor(self, tensor: torch.Tensor) -> None:
        if (shard := internals.local_part(tensor)) is not tensor:
            tensor = self._shards.setdefault(id(tensor), (tensor, shard))[1]
        if id(tensor) in self._tensors or not tensors.is_plain(tensor) or tensor.is_inference():
            return
        self._tensors[id(tensor)] = tensor, tensor.data
        live = tensor.untyped_storage()
        key = internals.storage_key(live)
        if key not in self._storages:
            self._bytes_on_device += live.nbytes()
            is_large = (
                self.has_parameters
                or self.has_gradients
                or self._bytes_on_device > _ON_DEVICE_BYTES
            )
            self._storages[key] = _Stored(
                live, tensors.host_copy(live) if is_large else live.clone()
            )

    def _saved_gradient(self, gradient: torch.Tensor | None) -> Any:
        if gradient is None:
            return None
        if not tensors.is_storable(gradient):
            return gradient.clone() if self.has_gradients else gradient
        is_copied = self.has_gradients or tensors.is_on_gpu(gradient)
        return _Gradient(gradient) if is_copied else gradient

    def _save_nested(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, torch.Tensor):
            self._save_tensor(value)
        elif isinstance(value, dict | list) and depth < 5:
            self._containers.append((value, copy.copy(value)))
            for item in value.values() if isinstance(value, dict) else value:
                self._save_nested(item, depth + 1)


def _small(loose: list[torch.Tensor]) -> Iterable[torch.Tensor]:
    sized = [(item.untyped_storage().nbytes(), item) for item in loose if tensors.is_plain(item)]
    total = 0
    for nbytes, tensor in sorted(sized, key=lambda entry: entry[0]):
        total += nbytes
        if total <= _LOOSE_BYTES:
            yield tensor
