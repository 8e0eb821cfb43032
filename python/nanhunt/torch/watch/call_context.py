"""The random generators, hyperparameters and modes with which a step was called."""

import contextlib
from collections.abc import Iterator

import torch

from nanhunt.torch import internals
from nanhunt.torch.checks.objects import TrainingObjects


class CallContext:
    __slots__ = ("_autocast", "_generators", "_groups", "has_gradients")

    def __init__(self, objects: TrainingObjects) -> None:
        self._generators = [(generator, generator.get_state()) for generator in objects.generators]
        self._groups = [(x, x.copy()) for item in objects.optimizers for x in item.param_groups]
        self.has_gradients = torch.is_grad_enabled()
        self._autocast = []
        if internals.is_any_autocast_enabled():
            kinds = {"cpu", *(device.type for device in objects.devices)} - {"meta"}
            casting = filter(torch.is_autocast_enabled, kinds)
            self._autocast = [(kind, torch.get_autocast_dtype(kind)) for kind in casting]

    def restore(self) -> None:
        for generator, state in self._generators:
            generator.set_state(state)
        for group, contents in self._groups:
            group.update(contents)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Enters the grad mode and the autocast in which the step was called."""
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(torch.set_grad_enabled(self.has_gradients))
            for device_type, dtype in self._autocast:
                # An enclosing autocast may have cached the weights of a later step.
                torch.clear_autocast_cache()
                contexts.enter_context(torch.autocast(device_type, dtype))
            yield
