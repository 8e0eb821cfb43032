"""Names the modules, parameters, buffers and optimizer state of a finished step."""

import sys
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

from nanhunt.torch import internals
from nanhunt.torch.capture.state import State
from nanhunt.torch.core import tensors
from nanhunt.torch.core.keras_state import KerasState, layer_path, role_in_keras, without_prefix
from nanhunt.torch.core.model_state import (
    live_instances,
    module_tensor_key,
    optimized_by,
    optimizer_tensors,
)
from nanhunt.trace.names import UniqueNames
from nanhunt.trace.source import user_variables


class StateTensor(NamedTuple):
    name: str
    role: str
    key: Hashable
    tensor: torch.Tensor


def _join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


class Names:
    def __init__(self, state: State, variables: list[tuple[str, Any]]) -> None:
        self.variables = variables + user_variables(sys._getframe())
        self.state: list[StateTensor] = []
        self.inputs = UniqueNames()
        self._paths: dict[int, str] = {}
        self._keys: set[Hashable] = set()

        # Containers such as ModuleDict are never called, so only a search finds them.
        modules = [] if state.knows_containers else live_instances(torch.nn.Module)
        self._name_modules(state, modules)
        self._name_loose_parameters(state)
        for optimizer in state.optimizers.values():
            for key, parameter, name, tensor in optimizer_tensors(optimizer):
                self._add(_join(self.of(parameter) or "optimizer", name), "optimizer", key, tensor)
        for scaler in state.scalers.values():
            for name, tensor in internals.scaler_state(scaler).items():
                self._add(f"scaler.{name}", "optimizer", (id(scaler), name), tensor)

    def of(self, item: Any) -> str:
        """The path of a module or parameter. It is empty for the model itself."""
        return self._paths.get(id(item), "")

    def _variable(self, item: Any) -> str | None:
        names = (name for name, value in self.variables if value is item and name != "self")
        return next(names, None)

    def _name_modules(self, state: State, alive: list[torch.nn.Module]) -> None:
        roots = _used_roots(state, alive)
        tensor_names = [name for root in roots for name in _tensor_names(root)]
        collide = len(set(tensor_names)) < len(tensor_names)
        prefixes = UniqueNames()
        for root in roots:
            label = self._variable(root) or type(root).__name__
            # Keras variables have full paths already.
            prefix = prefixes.take(label) if collide and type(root) is not KerasState else ""
            for path, module in root.named_modules(prefix=prefix):
                # Only the main model has the empty name. Another model or a loss module needs its
                # own.
                is_model = root is roots[0] and bool(tensor_names)
                self._paths.setdefault(
                    id(module), layer_path(module) or path or ("" if is_model else label)
                )
                for name, tensor in internals.own_tensors(module):
                    role = "parameter" if isinstance(tensor, torch.nn.Parameter) else "buffer"
                    role = role_in_keras(module, _join(path, name), tensor) or role
                    key = module_tensor_key(module, name, tensor)
                    self._add(_join(path, name), role, key, tensor)

    def _name_loose_parameters(self, state: State) -> None:
        trained = {
            id(p) for optimizer in state.optimizers.values() for p in optimized_by(optimizer)
        }
        for key, tensor in state.parameters.items():
            if key in self._paths:
                continue
            name = self._variable(tensor) or self._item_name(tensor) or "tensor"
            if key in trained or isinstance(tensor, torch.nn.Parameter) or _was_updated(state, key):
                self._add(name, "parameter", key, tensor)
            else:
                # An input that requires a gradient is no state.
                self._paths[key] = name

    def _item_name(self, tensor: torch.Tensor) -> str | None:
        for name, value in self.variables:
            if type(value) in (list, tuple, dict) and len(value) <= 1000:
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if item is tensor:
                        return f"{name}.{key}"
        return None

    def _add(self, name: str, role: str, key: Hashable, tensor: torch.Tensor) -> None:
        name = without_prefix(name)
        if key not in self._keys and tensors.is_storable(tensor):
            self._keys.add(key)
            self.state.append(StateTensor(self.inputs.take(name), role, key, tensor))
            self._paths.setdefault(id(tensor), self.state[-1].name)


def _was_updated(state: State, key: int) -> bool:
    """Whether the step found the tensor there, and changed it."""
    view = state.initial_views.get(key)
    before = None if view is None else state.memory.initial(view)
    if before is None or not tensors.is_storable(state.parameters[key]):
        return False
    return state.memory.read(state.parameters[key]).value is not before.value


def _tensor_names(root: torch.nn.Module) -> list[str]:
    return [name for name, _ in (*root.named_parameters(), *root.named_buffers())]


def _used_roots(state: State, alive: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """The outermost modules that hold all that the step used. The one with the most comes first."""
    modules = {id(module): module for module in (*state.modules.values(), *alive)}
    modules = {key: module for key, module in modules.items() if internals.is_initialised(module)}
    children = {id(child) for module in modules.values() for child in module.children()}
    covers: list[tuple[torch.nn.Module, set[int]]] = []
    for key, root in modules.items():
        if key in children:
            continue
        used: set[int] = set()
        for module in root.modules():
            if id(module) in state.modules:
                used.add(id(module))
            for _, tensor in internals.own_tensors(module):
                if id(tensor) in state.parameters or state.memory.was_used(tensor):
                    used.add(id(tensor))
        covers.append((root, used))
    roots = []
    covered: set[int] = set()
    for root, used in sorted(covers, key=lambda cover: -len(cover[1])):
        if not used <= covered:
            roots.append(root)
            covered |= used
    return roots
