"""The state that a Keras model on PyTorch keeps outside its modules."""

import sys
import threading
from collections.abc import Iterable
from typing import Any

import torch

from nanhunt.step.keras_optimizers import listen_to_rates, settings_of

# Keras lists a layer's variables, under their own full paths, in a dict of this name.
_VARIABLES = "_torch_params."


class _Thread(threading.local):
    rate: Any = None


_thread = _Thread()


def without_prefix(name: str) -> str:
    return name.rpartition(_VARIABLES)[2]


def role_in_keras(module: torch.nn.Module, path: str, tensor: torch.Tensor) -> str | None:
    """The role of a Keras variable, which PyTorch sees as a parameter whatever it holds."""
    if isinstance(module, KerasState):
        return "optimizer" if id(tensor) in module.of_optimizers else "buffer"
    return "buffer" if _VARIABLES in path and not tensor.requires_grad else None


def layer_path(module: torch.nn.Module) -> str | None:
    return module.path if _is_keras(module, "Layer") else None


def _is_keras(item: Any, kind: str) -> bool:
    keras: Any = sys.modules.get("keras")
    return issubclass(type(item), getattr(keras, kind, ())) and keras.backend.backend() == "torch"


def _note_rate(rate: Any) -> None:
    if _thread.rate is None:
        _thread.rate = rate


class KerasState(torch.nn.Module):
    """Holds the variables of optimizers, metrics and seeds, so that a snapshot restores them."""

    def __init__(self) -> None:
        super().__init__()
        self.of_optimizers: set[int] = set()
        self._owners: dict[int, Any] = {}
        self._seen: set[int] = set()
        self._rate_variable: Any = None

    @property
    def is_used(self) -> bool:
        return bool(self._seen)

    def add(self, owners: Iterable[Any]) -> None:
        """Takes in the variables of layers, optimizers and metrics."""
        for owner in owners:
            self._owners[id(owner)] = owner
            if isinstance(owner, torch.nn.Module):
                self._seen.update(map(id, owner.parameters()))
            if _is_keras(owner, "Optimizer"):
                self._add_optimizer(owner)
            for variable in owner.variables:
                if id(variable.value) not in self._seen:
                    self._hold(variable, is_result=_is_keras(owner, "Metric"))

    def among(self, items: Iterable[Any]) -> "KerasState":
        """The callback's `KerasState` if `items` has it, or else one for their Keras objects."""
        owners = []
        for item in items:
            if type(item) is KerasState:
                return item
            if _is_keras(item, "Model") and item.built:
                owners += [item, *item.metrics, *filter(None, [getattr(item, "optimizer", None)])]
            elif _is_keras(item, "Optimizer") or _is_keras(item, "Metric"):
                owners.append(item)
        # Start afresh when an owner is gone, so that an earlier model can be freed.
        state = self if self._owners.keys() <= set(map(id, owners)) else KerasState()
        state.add(owners)
        return state

    def begin(self) -> None:
        _thread.rate = None

    def rate(self) -> Any:
        """The learning rate of the first update since `begin`. In compiled code, its variable."""
        rate = self._rate_variable if _thread.rate is None else _thread.rate
        return rate.value if _is_keras(rate, "Variable") else rate

    def settings(self) -> list[tuple[str, Any]]:
        rate = self.rate()
        rate = rate.detach().clone() if isinstance(rate, torch.Tensor) else rate
        optimizers = (each for each in self._owners.values() if _is_keras(each, "Optimizer"))
        others = (x for each in optimizers for x in settings_of(each))
        return [("learning_rate", rate), *others]

    def _add_optimizer(self, optimizer: Any) -> None:
        listen_to_rates(_note_rate, is_paused=torch.compiler.is_compiling)
        for variable in optimizer.variables:
            self.of_optimizers.add(id(variable.value))
            if variable.name == "learning_rate" and self._rate_variable is None:
                self._rate_variable = variable

    def _hold(self, variable: Any, is_result: bool) -> None:
        self._seen.add(id(variable.value))
        name = variable.path.replace(".", "_")
        while hasattr(self, name):
            name += "_"
        if is_result:
            # A metric may be NaN in a healthy run, so it must not be a buffer.
            setattr(self, name, variable.value.detach())
        else:
            self.register_buffer(name, variable.value)
