"""The steps of Keras on PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

import nanhunt.torch
from nanhunt.catch.adapter import Adapter
from nanhunt.catch.options import WatchOptions
from nanhunt.keras.batches import Run, run_each, state_of


class KerasState(torch.nn.Module):
    """A Keras model is a module, but lacks the variables of its optimizer, metrics and seeds."""

    def __init__(self, model: Any, mode: str) -> None:
        super().__init__()
        seen = {id(parameter) for parameter in model.parameters()}
        for owner in state_of(model, mode):
            for variable in owner.variables:
                if id(variable.value) not in seen:
                    seen.add(id(variable.value))
                    name = variable.path.replace(".", "_")
                    while hasattr(self, name):
                        name += "_"
                    self.register_buffer(name, variable.value)


def make_adapter(model: Any, mode: str, options: WatchOptions) -> Adapter:
    return nanhunt.torch.make_adapter(model, options)


def stepwise(model: Any, mode: str, function: Callable[..., Any], run: Run) -> Callable[..., Any]:
    # The watcher finds both modules through the closure.
    modules = model, KerasState(model, mode)

    def step(batch: Any) -> Any:
        assert modules
        return function([batch])

    return lambda batches: run_each(mode, step, batches, run, torch.cat)
