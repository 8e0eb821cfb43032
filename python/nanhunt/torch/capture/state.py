"""Notes the modules and optimizers that a step uses, and where their tensors were at first."""

import gc
from collections.abc import Hashable, Iterator
from itertools import compress
from typing import Any

import torch

from nanhunt.torch import internals
from nanhunt.torch.capture.memory import Memory, Place
from nanhunt.torch.core import tensors

STATISTICS = ("running_mean", "running_var")
_SETTINGS = {
    "lr": "learning_rate",
    "eps": "epsilon",
    "momentum": "momentum",
    "weight_decay": "weight_decay",
}


def module_tensor_key(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> Hashable:
    """A parameter keeps its identity through a step. A buffer may be replaced."""
    return id(tensor) if isinstance(tensor, torch.nn.Parameter) else (id(module), name)


def has_statistics(module: Any) -> bool:
    """Whether it is a normalisation layer that computes from its `STATISTICS` when evaluated."""
    return vars(module).get("track_running_stats") is True


def live_instances(kinds: Any) -> list[Any]:
    """Searches the heap, which takes a good part of a second."""
    items = gc.get_objects()
    wanted = {kind for kind in set(map(type, items)) if issubclass(kind, kinds)}
    found = compress(items, map(wanted.__contains__, map(type, items)))
    # A graph of Dynamo's may hold a model's parameters, under names of its own.
    return [item for item in found if "compile_subgraph_reason" not in vars(item)]


def optimized_by(item: Any) -> list[torch.Tensor]:
    """The parameters of an optimizer. Nothing for a trainer's wrapper of one, or anything else."""
    groups = vars(item).get("param_groups", ()) if isinstance(item, torch.optim.Optimizer) else ()
    return [parameter for group in groups for parameter in group["params"]]


def settings_of(optimizer: Any) -> list[tuple[str, Any]]:
    """The hyperparameters of each group, under the names that all frameworks share."""
    found = []
    for group in optimizer.param_groups:
        found += [(name, group[key]) for key, name in _SETTINGS.items() if key in group]
        if isinstance(betas := group.get("betas"), tuple | list):
            found += zip(("beta_1", "beta_2"), betas, strict=False)
    return found


def optimizer_tensors(optimizer: Any) -> Iterator[tuple[Hashable, Any, str, torch.Tensor]]:
    """Each tensor of the optimizer's state, with its key, its parameter and its own name."""
    for parameter, entry in optimizer.state.items():
        for name, tensor in tensors.named_tensors("", entry):
            yield (id(optimizer), id(parameter), name), parameter, name, tensor


class State:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.modules: dict[int, torch.nn.Module] = {}
        # Whether `modules` has the outermost ones, also those that are never called.
        self.knows_containers = False
        self.optimizers: dict[int, torch.optim.Optimizer] = {}
        self.settings: dict[int, list[tuple[str, Any]]] = {}
        self.scalers: dict[int, torch.amp.GradScaler] = {}
        # The tensors that got a gradient or belong to an optimizer, in a module or not.
        self.parameters: dict[int, torch.Tensor] = {}
        self.first_places: dict[Hashable, Place] = {}
        self.earlier_gradients: dict[int, Place] = {}

    def note_module(self, module: torch.nn.Module) -> None:
        if id(module) not in self.modules:
            self.modules[id(module)] = module
            for name, tensor in internals.own_tensors(module):
                self._note_place(module_tensor_key(module, name, tensor), tensor)

    def note_parameter(self, parameter: torch.Tensor) -> None:
        if id(parameter) not in self.parameters:
            self.parameters[id(parameter)] = parameter
            self._note_place(id(parameter), parameter)
            gradient = parameter.grad if parameter.is_leaf else None
            if gradient is not None and tensors.is_storable(gradient):
                self.earlier_gradients[id(parameter)] = Place.of(gradient)

    def note_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        # A scheduler changes them, and one that is a tensor in place.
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
                self._note_place(key, tensor)

    def note_scaler(self, scaler: torch.amp.GradScaler) -> None:
        self.scalers[id(scaler)] = scaler

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether a plain tensor is known to be state."""
        key = internals.storage_key(tensor.untyped_storage())
        places = self.first_places.values()
        return tensor.requires_grad or any(internals.storage_key(x.storage) == key for x in places)

    def _note_place(self, key: Hashable, tensor: torch.Tensor) -> None:
        if key not in self.first_places and tensors.is_storable(tensor):
            self.first_places[key] = Place.of(tensor)
