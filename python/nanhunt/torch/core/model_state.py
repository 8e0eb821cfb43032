"""Reads the tensors and hyperparameters that modules and optimizers hold."""

import gc
from collections.abc import Hashable, Iterator
from itertools import compress
from typing import Any

import torch

from nanhunt.torch.core import tensors

STATISTICS = ("running_mean", "running_var")
_SETTINGS = {
    "lr": "learning_rate",
    "eps": "epsilon",
    "momentum": "momentum",
    "weight_decay": "weight_decay",
}


def module_tensor_key(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> Hashable:
    """Identifies state through a step. A buffer goes by its name, since it may be replaced."""
    return id(tensor) if isinstance(tensor, torch.nn.Parameter) else (id(module), name)


def has_statistics(module: Any) -> bool:
    """Whether it is a normalisation layer that uses its running `STATISTICS` in evaluation."""
    return vars(module).get("track_running_stats") is True


def live_instances(kinds: Any) -> list[Any]:
    """Searches the heap, which takes a good part of a second."""
    items = gc.get_objects()
    wanted = {kind for kind in set(map(type, items)) if issubclass(kind, kinds)}
    found = compress(items, map(wanted.__contains__, map(type, items)))
    # A graph of Dynamo's may hold a model's parameters, under names of its own.
    return [item for item in found if "compile_subgraph_reason" not in vars(item)]


def optimized_by(item: Any) -> list[torch.Tensor]:
    """An optimizer's parameters. Empty for any other object, a trainer's wrapper included."""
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
