"""The steps of Keras on PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

import nanhunt.torch
from nanhunt.catch.adapter import Adapter
from nanhunt.catch.options import WatchOptions
from nanhunt.keras.batches import Run, run_each, state_of
from nanhunt.torch.core.keras_state import KerasState


def make_adapter(model: Any, mode: str, options: WatchOptions) -> Adapter:
    return nanhunt.torch.make_adapter(model, options)


def wrap_step_function(
    model: Any, mode: str, function: Callable[..., Any], run: Run
) -> Callable[..., Any]:
    # The watcher finds state through `step`'s closure, so `step` has to refer to both modules.
    modules = model, KerasState()
    modules[1].add(state_of(model, mode))

    def step(batch: Any) -> Any:
        assert modules
        return function([batch])

    return lambda batches: run_each(mode, step, batches, run, torch.cat)
