"""The modules, optimizers and other objects that hold a training's state."""

import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch.amp import GradScaler
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nanhunt.torch import internals
from nanhunt.torch.core import tensors
from nanhunt.torch.core.keras_state import without_prefix
from nanhunt.torch.core.model_state import (
    STATISTICS,
    has_statistics,
    live_instances,
    optimized_by,
    optimizer_tensors,
)
from nanhunt.torch.core.nodes import nodes_below
from nanhunt.trace.names import UniqueNames
from nanhunt.trace.source import user_variables

STATEFUL_TYPES = (Module, Optimizer, GradScaler, LRScheduler)
_KINDS = (*STATEFUL_TYPES, torch.Generator, torch.Tensor)

_gradient_of = attrgetter("grad")
# A smaller buffer is checked in every step, since a write through `.data` changes no version.
_SMALL_BYTES = 1 << 16


class TrainingObjects:
    def __init__(self) -> None:
        self.found: dict[int, Any] = {}
        self.modules: list[Module] = []
        self.optimizers: list[Optimizer] = []
        self.scalers: list[GradScaler] = []
        self.schedulers: list[LRScheduler] = []
        self.generators: list[torch.Generator] = []
        # Every tensor that can get a gradient, now or once it is unfrozen.
        self.parameters: list[torch.Tensor] = []
        self.parameter_ids: set[int] = set()
        # Tensors that are no parameter or buffer: hidden states and averages, but also data.
        self.loose: list[torch.Tensor] = []
        self.devices: set[torch.device] = set()
        self.names: list[str] = []
        # The size of the parameters and the optimizers' state.
        self.nbytes = 0
        # The dicts in which a step may assign: each module's attributes and buffers.
        self.tables: list[dict[str, Any]] = []
        # The running statistics of normalisation layers, each as a name, a table and its key.
        self.statistics: list[tuple[str, dict[str, Any], str]] = []
        self._paths: dict[int, str] = {}
        self._members: list[Any] = []
        self._buffer_tables: list[tuple[str, Module, dict[str, Any]]] = []
        self._signature: tuple[int, ...] = ()
        # By id: the version at which a tensor was first seen, or None once it has changed.
        self._versions: dict[int, int | None] = {}

    def add(self, items: Iterable[Any]) -> None:
        """Takes in the stateful objects among `items`. Call `refresh` afterwards."""
        for item in items:
            if issubclass(type(item), _KINDS) and id(item) not in self.found:
                self.found[id(item)] = item
                if isinstance(item, Optimizer | LRScheduler):
                    # Trainers wrap optimizers, and schedulers chain.
                    lists = (x if isinstance(x, list | tuple) else [x] for x in vars(item).values())
                    inner = list(chain.from_iterable(lists))
                    self.add(other for other in inner if issubclass(type(other), STATEFUL_TYPES))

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
        """Rebuilds all lists from the objects that have been found."""
        self._paths, earlier = {}, self._paths
        named: dict[int, tuple[str, Module]] = {}
        for root in filter(internals.is_initialised, self._of(Module)):
            for path, module in root.named_modules():
                named.setdefault(id(module), (f"{path}." if path else "", module))
        self.modules = [module for _, module in named.values()]
        self.optimizers = [item for item in self._of(Optimizer) if "param_groups" in vars(item)]
        self.scalers = [scaler for scaler in self._of(GradScaler) if scaler.is_enabled()]
        self.schedulers = self._of(LRScheduler)

        parameters, attributes = [], []
        self.tables, self.statistics, self._members, self._buffer_tables = [], [], [], []
        for prefix, module in named.values():
            own, buffers, children = internals.module_tables(module)
            self._members += [table.values() for table in (own, children) if table]
            self.tables += [buffers] if buffers else []
            # PyTorch's own layers assign only to buffers.
            self.tables += [] if type(module).__module__.startswith("torch.nn.") else [vars(module)]
            self._buffer_tables += [(prefix, module, buffers)] if buffers else []
            if has_statistics(module):
                self.statistics += [(prefix + key, buffers, key) for key in STATISTICS]
            attributes += vars(module).values()
            for name, parameter in own.items():
                if parameter is not None:
                    parameters.append(parameter)
                    self._paths.setdefault(id(parameter), without_prefix(prefix + name))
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
        self._disambiguate(earlier)
        self.names = list(map(self.name_of, self.parameters))
        state = (*self.parameters, *(tensor for _, tensor in self.optimizer_state()))
        self.nbytes = sum(x.numel() * x.element_size() for x in map(internals.local_part, state))
        self._signature = self._compute_signature()
        present = {id(tensor) for tensor in (*self.loose, *self.buffer_values())}
        self._versions = {key: seen for key, seen in self._versions.items() if key in present}

    def have_changed(self) -> bool:
        """Whether a module or an optimizer has other members than at the last `refresh`."""
        return self._compute_signature() != self._signature

    def find_trained(self, losses: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """The leaves to which the losses gave a gradient. Empty if a known parameter has one."""
        if any(gradient is not None for gradient in self.gradients()):
            return []
        nodes = nodes_below(loss.grad_fn for loss in losses)
        leaves = (getattr(node, "variable", None) for node in nodes)
        return [x for x in leaves if x is not None and _is_trainable(x) and x.grad is not None]

    def _disambiguate(self, earlier: dict[int, str]) -> None:
        """Names a parameter that has no unique path after the user's variable, as a trace does.

        A name is kept once given, so that the history's curves go on.
        """
        uses = Counter(self._paths.values())
        unclear = [x for x in self.parameters if uses[self._paths.get(id(x), "")] != 1]
        known = {id(x): earlier[id(x)] for x in unclear if id(x) in earlier}
        if len(set(known.values())) == len(unclear):
            self._paths |= known
            return
        variables = {id(x): name for name, x in reversed(user_variables(sys._getframe()))}
        roots = [x for x in self._of(Module) if internals.is_initialised(x)]
        owners = {id(x): root for root in reversed(roots) for x in root.parameters()}
        unique = UniqueNames()
        for key in map(id, unclear):
            name = variables.get(key, "tensor")
            if (root := owners.get(key)) is not None and key in self._paths:
                name = f"{variables.get(id(root), type(root).__name__)}.{self._paths[key]}"
            self._paths[key] = unique.take(name)

    def name_of(self, parameter: torch.Tensor) -> str:
        return self._paths.get(id(parameter), "tensor")

    def named_parameters(self) -> list[tuple[str, torch.Tensor]]:
        return list(zip(self.names, self.parameters, strict=True))

    def buffers(self) -> Iterator[tuple[Module, str, str, torch.Tensor]]:
        """Each buffer as (module, the module's path, name, tensor)."""
        for prefix, module, table in self._buffer_tables:
            for name, buffer in table.items():
                if buffer is not None:
                    yield module, prefix, name, buffer

    def buffer_values(self) -> list[torch.Tensor]:
        return [buffer for *_, buffer in self.buffers()]

    def layer_buffers(self) -> list[torch.Tensor]:
        """The running statistics of normalisation layers, and their counters."""
        return [buffer for module, _, _, buffer in self.buffers() if has_statistics(module)]

    def changed_buffers(self) -> list[tuple[Hashable, str, torch.Tensor]]:
        """Each buffer that may have changed, as (key, name, tensor). No running statistics."""
        return [
            ((id(module), name), prefix + name, buffer)
            for module, prefix, name, buffer in self.buffers()
            if not has_statistics(module)
            and buffer.is_floating_point()
            and self._may_change(buffer)
        ]

    def changing_tensors(self, everything: bool) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The other buffers, and the loose tensors, that are new or have been seen to change."""
        others = (x for module, _, _, x in self.buffers() if not has_statistics(module))
        buffers = [x for x in others if everything or self._may_change(x)]
        return buffers, [x for x in self.loose if everything or self._has_changed(x)]

    def state(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        """All state as (role, name, tensor)."""
        yield from (("buffer", prefix + name, x) for _, prefix, name, x in self.buffers())
        yield from (("parameter", *entry) for entry in self.named_parameters())
        yield from (("optimizer", *entry) for entry in self.optimizer_state())

    def optimizer_state(self) -> Iterator[tuple[str, torch.Tensor]]:
        for optimizer in self.optimizers:
            for _, parameter, name, tensor in optimizer_tensors(optimizer):
                yield f"{self.name_of(parameter)}.{name}", tensor

    def gradients(self) -> list[torch.Tensor | None]:
        return list(map(_gradient_of, self.parameters))

    def loss_scale(self) -> torch.Tensor | None:
        scales = (internals.scaler_state(scaler).get("scale") for scaler in self.scalers)
        return next((scale for scale in scales if scale is not None), None)

    def _may_change(self, buffer: torch.Tensor) -> bool:
        return buffer.numel() * buffer.element_size() <= _SMALL_BYTES or self._has_changed(buffer)

    def _has_changed(self, tensor: torch.Tensor) -> bool:
        if tensor.is_inference():
            return False
        version, is_new = internals.version_of(tensor), id(tensor) not in self._versions
        if self._versions.setdefault(id(tensor), version) != version:
            self._versions[id(tensor)] = None
        return is_new or self._versions[id(tensor)] is None

    def _compute_signature(self) -> tuple[int, ...]:
        return (
            sum(map(id, chain.from_iterable(self._members))),
            sum([len(table) for _, _, table in self._buffer_tables]),
            sum([id(x.state) + len(x.state) + len(x.param_groups) for x in self.optimizers]),
        )

    def _of(self, kind: Any) -> list[Any]:
        return [item for item in self.found.values() if issubclass(type(item), kind)]


def _is_trainable(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _distinct(items: Iterable[Any]) -> list[Any]:
    return list({id(item): item for item in items}.values())
