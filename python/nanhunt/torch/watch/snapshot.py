"""A copy of the training's state, which is put back into the very same objects."""

import copy
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from nanhunt.torch import internals, tensors
from nanhunt.torch.watch.objects import Objects

# Loose tensors are copied, smallest first, up to this. What is larger is taken for a dataset.
_LOOSE_BYTES = 8 << 20


class _Stored(NamedTuple):
    live: torch.UntypedStorage
    copy: torch.UntypedStorage


class Snapshot:
    """A light one leaves out what is as large as the model: parameters, gradients and moments."""

    def __init__(
        self,
        objects: Objects,
        named: Iterable[torch.Tensor],
        is_light: bool,
        recycled: "Snapshot | None" = None,
    ) -> None:
        self._is_light = is_light
        self._spare: dict[int, list[torch.UntypedStorage]] = {}
        for stored in recycled._storages.values() if recycled and not is_light else ():
            self._spare.setdefault(stored.copy.nbytes(), []).append(stored.copy)
        self._storages: dict[int, _Stored] = {}
        # Each tensor, with an alias that outlasts an assignment to its `.data`.
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # Each DTensor, with its shard. FSDP moves the shard when it first runs.
        self._shards: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._gradients: list[tuple[torch.Tensor, bool, Any]] = []

        self._seen: set[int] = set()
        # Each a role, a name and a tensor.
        self.state: list[tuple[str, str, torch.Tensor]] = []
        for tensor in named:
            self._save_tensor(tensor)
        self.extend(objects)
        self._spare.clear()

    def extend(self, objects: Objects) -> None:
        """Adds the objects that it does not hold yet, as they are now."""
        state = [("buffer", *entry) for entry in objects.buffers()]
        state += [("parameter", *entry) for entry in objects.named_parameters()]
        if not self._is_light:
            state += [("optimizer", *entry) for entry in objects.optimizer_state()]
        for role, name, tensor in state:
            if self._is_new(tensor):
                self.state.append((role, name, tensor))
                if role == "parameter":
                    self._save_gradient(tensor)
                if role != "parameter" or not self._is_light:
                    self._save_tensor(tensor)
        for tensor in _small(objects.loose):
            self._save_tensor(tensor)
        for module in filter(self._is_new, objects.modules):
            tables = (vars(module), *internals.module_tables(module))
            self._containers += [(table, table.copy()) for table in tables]
        for item in (*objects.schedulers, *objects.scalers, *objects.optimizers):
            if self._is_new(item):
                self._save_nested(vars(item), objects)

    def restore(self) -> None:
        for container, contents in self._containers:
            if isinstance(container, list):
                container[:] = contents
            else:
                container.clear()
                container.update(contents)
        for live, saved in self._storages.values():
            if live.nbytes() < saved.nbytes():
                live.resize_(saved.nbytes())
            now, before = tensors.flat_view(live)[: saved.nbytes()], tensors.flat_view(saved)
            # Data may lie in a file that is mapped read-only, where a write would crash.
            if not (now.is_cpu and now.numel() <= _LOOSE_BYTES and torch.equal(now, before)):
                now.copy_(before)
        for tensor, alias in self._tensors.values():
            if not (tensor.is_set_to(alias) and tensor.dtype == alias.dtype):
                tensor.data = alias
        for tensor, shard in self._shards.values():
            if not (present := internals.local_part(tensor)).is_set_to(shard):
                present.data.copy_(shard.data)
        for parameter, requires_grad, gradient in self._gradients:
            parameter.requires_grad_(requires_grad)
            parameter.grad = _light_gradient(parameter, gradient) if self._is_light else gradient

    def saved_version(self, tensor: torch.Tensor) -> torch.Tensor | None:
        _, tensor = self._shards.get(id(tensor), (None, tensor))
        if id(tensor) not in self._tensors:
            return None
        _, alias = self._tensors[id(tensor)]
        saved = self._storages[internals.storage_key(alias.untyped_storage())].copy
        return tensors.view_of(saved, tensors.layout_of(alias))

    def held_infinity(self, name: str, objects: Objects) -> bool:
        """Whether the infinities in this piece of state are no news, as those of a mask are."""
        buffer = dict(objects.buffers()).get(name)
        for _, known, tensor in self.state:
            saved = self.saved_version(tensor) if known == name else None
            now = internals.local_part(tensor if buffer is None else buffer)
            if saved is not None and (buffer is None or now.shape == saved.shape):
                before = int(saved.isinf().sum())
                return before > 0 and (not now.is_cpu or int(now.isinf().sum()) <= before)
        # A buffer that was built during the training was never finite.
        return buffer is not None

    def _is_new(self, item: Any) -> bool:
        is_new = id(item) not in self._seen
        self._seen.add(id(item))
        return is_new

    def _save_tensor(self, tensor: torch.Tensor) -> None:
        if (shard := internals.local_part(tensor)) is not tensor:
            tensor = self._shards.setdefault(id(tensor), (tensor, shard))[1]
        if id(tensor) in self._tensors or not tensors.is_plain(tensor) or tensor.is_inference():
            return
        self._tensors[id(tensor)] = tensor, tensor.data
        live = tensor.untyped_storage()
        key = internals.storage_key(live)
        if key not in self._storages:
            self._storages[key] = _Stored(live, self._copy_of(live))

    def _copy_of(self, live: torch.UntypedStorage) -> torch.UntypedStorage:
        if self._is_light:
            # It is taken at every step, and a copy to the host would wait for the device.
            return live.clone()
        spare = self._spare.get(live.nbytes())
        return spare.pop().copy_(live) if spare else tensors.host_copy(live)

    def _save_gradient(self, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        if gradient is not None:
            if self._is_light:
                gradient = weakref.ref(gradient)
            elif tensors.is_storable(gradient):
                self._save_tensor(gradient)
            else:
                gradient = gradient.clone()
        self._gradients.append((parameter, parameter.requires_grad, gradient))

    def _save_nested(self, value: Any, objects: Objects, depth: int = 0) -> None:
        if isinstance(value, torch.Tensor):
            is_large = id(value) in objects.parameter_ids or value.numel() > 1
            if not (self._is_light and is_large):
                self._save_tensor(value)
        elif isinstance(value, dict | list) and depth < 5:
            self._containers.append((value, copy.copy(value)))
            # No update runs between a light snapshot and its restoring.
            if not (self._is_light and depth >= 1):
                for item in value.values() if isinstance(value, dict) else value:
                    self._save_nested(item, objects, depth + 1)


def _small(loose: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    sized = [(item.untyped_storage().nbytes(), item) for item in loose if tensors.is_plain(item)]
    total = 0
    for nbytes, tensor in sorted(sized, key=lambda entry: entry[0]):
        total += nbytes
        if total <= _LOOSE_BYTES:
            yield tensor


def _light_gradient(parameter: torch.Tensor, earlier: Any) -> torch.Tensor | None:
    """What had been accumulated is gone, but nothing of the undone step may stay."""
    if earlier is None or parameter.grad is None:
        return None
    return parameter.grad.detach().zero_() if parameter.grad is earlier() else None
