"""The modules, optimizers and other objects that hold a training's state."""

from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch.amp import GradScaler
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nanhunt.torch import internals, tensors
from nanhunt.torch.state import live_instances, optimized_by, optimizer_tensors

Signature = tuple[int, ...]

HOLDERS = (Module, Optimizer, GradScaler, LRScheduler)
_KINDS = (*HOLDERS, torch.Generator, torch.Tensor)

_gradient_of = attrgetter("grad")
_requires_grad = attrgetter("requires_grad")


class Objects:
    def __init__(self) -> None:
        self.found: dict[int, Any] = {}
        self.modules: list[Module] = []
        self.optimizers: list[Optimizer] = []
        self.scalers: list[GradScaler] = []
        self.schedulers: list[LRScheduler] = []
        self.generators: list[torch.Generator] = []
        # All that can get a gradient, now or once it is unfrozen.
        self.parameters: list[torch.Tensor] = []
        self.parameter_ids: set[int] = set()
        # Tensors that are not state by their place: hidden states and averages, but also data.
        self.loose: list[torch.Tensor] = []
        self.devices: set[torch.device] = set()
        self._paths: dict[int, str] = {}
        self._tables: list[Any] = []
        self._buffer_tables: list[tuple[str, dict[str, Any]]] = []
        self._versioned: list[torch.Tensor] = []

    def add(self, items: Iterable[Any]) -> None:
        """Call `refresh` afterwards."""
        for item in items:
            if issubclass(type(item), _KINDS) and id(item) not in self.found:
                self.found[id(item)] = item
                if isinstance(item, Optimizer | LRScheduler):
                    # Trainers wrap optimizers, and schedulers chain.
                    lists = (x if isinstance(x, list | tuple) else [x] for x in vars(item).values())
                    inner = list(chain.from_iterable(lists))
                    self.add(other for other in inner if issubclass(type(other), HOLDERS))

    def add_owners(self, parameters: Iterable[torch.Tensor]) -> None:
        """Searches the heap for the models and optimizers of parameters."""
        wanted = {id(parameter) for parameter in parameters}
        alive = live_instances((Module, Optimizer))
        modules = [item for item in alive if internals.is_initialised(item)]
        children = {id(child) for module in modules for child in module.children()}
        roots = [module for module in modules if id(module) not in children]
        self.add(root for root in roots if not wanted.isdisjoint(map(id, root.parameters())))
        self.add(item for item in alive if not wanted.isdisjoint(map(id, optimized_by(item))))
        self.refresh()

    def refresh(self) -> None:
        """Looks again at what the objects hold."""
        self._paths = {}
        named: dict[int, tuple[str, Module]] = {}
        for root in filter(internals.is_initialised, self._of(Module)):
            for path, module in root.named_modules():
                named.setdefault(id(module), (f"{path}." if path else "", module))
        self.modules = [module for _, module in named.values()]
        self.optimizers = [item for item in self._of(Optimizer) if "param_groups" in vars(item)]
        self.scalers = [scaler for scaler in self._of(GradScaler) if scaler.is_enabled()]
        self.schedulers = self._of(LRScheduler)

        parameters, attributes = [], []
        self._tables, self._buffer_tables = [], []
        for prefix, module in named.values():
            own, buffers, children = internals.module_tables(module)
            self._tables += [table.values() for table in (own, buffers, children) if table]
            self._buffer_tables += [(prefix, buffers)] if buffers else []
            attributes += vars(module).values()
            for name, parameter in own.items():
                if parameter is not None:
                    parameters.append(parameter)
                    self._paths.setdefault(id(parameter), prefix + name)
        others = [item for item in attributes if issubclass(type(item), torch.Tensor)]
        others += self._of(torch.Tensor)
        parameters += chain.from_iterable(map(optimized_by, self.optimizers))
        parameters += filter(_is_trainable, others)
        self.parameters = _distinct(filter(tensors.is_storable, parameters))
        self.parameter_ids = set(map(id, self.parameters))
        self.loose = _distinct(item for item in others if id(item) not in self.parameter_ids)
        generators = [item for item in attributes if type(item) is torch.Generator]
        self.devices = {item.device for item in (*self.parameters, *self.loose)}
        defaults = internals.default_generators(self.devices)
        self.generators = _distinct([*defaults, *self._of(torch.Generator), *generators])
        state = (*self.parameters, *(buffer for _, buffer in self.buffers()))
        self._versioned = [tensor for tensor in state if not tensor.is_inference()]

    def name_of(self, parameter: torch.Tensor) -> str:
        return self._paths.get(id(parameter), "tensor")

    def named_parameters(self) -> list[tuple[str, torch.Tensor]]:
        return [(self.name_of(parameter), parameter) for parameter in self.parameters]

    def buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        for prefix, table in self._buffer_tables:
            for name, buffer in table.items():
                if buffer is not None and tensors.is_storable(buffer):
                    yield prefix + name, buffer

    def optimizer_state(self) -> Iterator[tuple[str, torch.Tensor]]:
        for optimizer in self.optimizers:
            for _, parameter, name, tensor in optimizer_tensors(optimizer):
                yield f"{self.name_of(parameter)}.{name}", tensor

    def gradients(self) -> list[torch.Tensor | None]:
        return list(map(_gradient_of, self.parameters))

    def learning_rate(self) -> Any:
        return self.optimizers[0].param_groups[0].get("lr") if self.optimizers else None

    def signature(self) -> Signature:
        """Changes when state is assigned, written, frozen or unfrozen. It reads no element."""
        return (
            sum(map(id, chain.from_iterable(self._tables))),
            sum(map(internals.version_of, self._versioned)),
            sum(map(torch.Tensor.data_ptr, self._versioned)),
            hash(tuple(map(_requires_grad, self.parameters))),
            sum([id(x.state) + len(x.state) + len(x.param_groups) for x in self.optimizers]),
        )

    def _of(self, kind: Any) -> list[Any]:
        return [item for item in self.found.values() if issubclass(type(item), kind)]


def _is_trainable(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _distinct(items: Iterable[Any]) -> list[Any]:
    return list({id(item): item for item in items}.values())
