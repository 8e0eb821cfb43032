"""Notes the modules and optimizers that a step uses, and where their tensors were at first."""

from collections.abc import Hashable
from typing import Any

import torch

from nanhunt.torch import internals
from nanhunt.torch.capture.memory import Memory, StorageView
from nanhunt.torch.core import tensors
from nanhunt.torch.core.model_state import module_tensor_key, optimizer_tensors, settings_of


class State:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.modules: dict[int, torch.nn.Module] = {}
        # Whether `modules` includes containers such as ModuleDict, which are never called.
        self.knows_containers = False
        self.optimizers: dict[int, torch.optim.Optimizer] = {}
        self.settings: dict[int, list[tuple[str, Any]]] = {}
        self.scalers: dict[int, torch.amp.GradScaler] = {}
        # The tensors that got a gradient or belong to an optimizer, in a module or not.
        self.parameters: dict[int, torch.Tensor] = {}
        self.initial_views: dict[Hashable, StorageView] = {}
        self.earlier_gradients: dict[int, StorageView] = {}

    def note_module(self, module: torch.nn.Module) -> None:
        if id(module) not in self.modules:
            self.modules[id(module)] = module
            for name, tensor in internals.own_tensors(module):
                self._note_view(module_tensor_key(module, name, tensor), tensor)

    def note_parameter(self, parameter: torch.Tensor) -> None:
        if id(parameter) not in self.parameters:
            self.parameters[id(parameter)] = parameter
            self._note_view(id(parameter), parameter)
            gradient = parameter.grad if parameter.is_leaf else None
            if gradient is not None and tensors.is_storable(gradient):
                self.earlier_gradients[id(parameter)] = StorageView.of(gradient)

    def note_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        # Copied now, since a scheduler changes them, and changes a tensor in place.
        self.settings[id(optimizer)] = [
            (name, value.clone() if isinstance(value, torch.Tensor) else value)
            for name, value in settings_of(optimizer)
        ]
        if id(optimizer) not in self.optimizers:
            self.optimizers[id(optimizer)] = optimizer
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    self.note_parameter(parameter)
            for key, _, _, tensor in optimizer_tensors(optimizer):
                self._note_view(key, tensor)

    def note_scaler(self, scaler: torch.amp.GradScaler) -> None:
        self.scalers[id(scaler)] = scaler

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether a plain tensor is known to be state."""
        key = internals.storage_key(tensor.untyped_storage())
        views = self.initial_views.values()
        return tensor.requires_grad or any(internals.storage_key(x.storage) == key for x in views)

    def _note_view(self, key: Hashable, tensor: torch.Tensor) -> None:
        if key not in self.initial_views and tensors.is_storable(tensor):
            self.initial_views[key] = StorageView.of(tensor)
