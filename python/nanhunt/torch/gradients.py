"""Keeps the losses and gradients of a step, which the program may clear before the step ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nanhunt.torch import tensors
from nanhunt.torch.internals import sharded_versions
from nanhunt.torch.log import SEVERAL, Observed, Ref, Value
from nanhunt.torch.memory import Memory
from nanhunt.torch.nodes import nodes_below
from nanhunt.torch.operators import tensors_in
from nanhunt.torch.state import State


@dataclass
class Gradient:
    parameter: torch.Tensor
    observed: Observed
    # Whether an optimizer took it or the program dropped it. Until then it may still be clipped.
    settled: bool = False


class Gradients:
    def __init__(self, memory: Memory, state: State) -> None:
        self.losses: list[Observed] = []
        self.by_parameter: dict[int, Gradient] = {}
        self.ran_backward = False
        self._memory = memory
        self._state = state
        self._unscaled: dict[Value, Observed] = {}
        self._accumulating: dict[int, torch.Tensor] = {}

    def note_scaling(self, unscaled: Any, scaled: Any) -> None:
        for before, after in zip(tensors_in(unscaled), tensors_in(scaled), strict=False):
            observed = self._memory.observe(before)
            if observed is not None:
                self._unscaled[self._memory.read(after).value] = observed

    def before_backward(self, roots: Sequence[Any], are_losses: bool, accumulates: bool) -> None:
        self.ran_backward = True
        root_tensors = list(tensors_in(roots))
        for root in root_tensors if are_losses else ():
            observed = self._memory.observe(root)
            if observed is not None:
                loss = self._unscaled.get(observed.ref.value, observed)
                if loss.ref not in (known.ref for known in self.losses):
                    self.losses.append(loss)
        if accumulates:
            for parameter in leaves_of(root_tensors):
                self._accumulating[id(parameter)] = parameter
                self._state.note_parameter(parameter)

    def after_backward(self) -> None:
        for parameter in self._accumulating.values():
            self._note_computed(parameter, parameter.grad)
        self._accumulating.clear()

    def after_grad(self, inputs: Sequence[Any], gradients: Sequence[Any]) -> None:
        for parameter, gradient in zip(inputs, gradients, strict=True):
            if isinstance(parameter, torch.Tensor):
                self._state.note_parameter(parameter)
                self._note_computed(parameter, gradient)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                new = None if parameter.grad is None else self._memory.observe(parameter.grad)
                if new is None:
                    continue
                old = self.by_parameter.get(id(parameter))
                if old is None or not (old.settled and old.observed.bad):
                    self.by_parameter[id(parameter)] = Gradient(parameter, new, settled=True)
                _claim(new.ref, parameter)
                for tensor in tensors_in([parameter, *optimizer.state.get(parameter, {}).values()]):
                    if tensors.is_storable(tensor):
                        _claim(self._memory.read(tensor), parameter)

    def _note_computed(self, parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
        new = None if gradient is None else self._memory.observe(gradient)
        if new is None:
            return
        _claim(new.ref, parameter)
        old = self.by_parameter.get(id(parameter))
        if old is not None and old.observed.bad and (old.settled or not new.bad):
            old.settled = True
        elif old is None or new.bad or not old.settled:
            self.by_parameter[id(parameter)] = Gradient(parameter, new)


def _claim(ref: Ref, parameter: torch.Tensor) -> None:
    ref.value.owner = parameter if ref.layout.size == ref.value.size else SEVERAL


def leaves_of(roots: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors whose `.grad` a backward pass from `roots` can fill."""
    leaves = [root for root in roots if root.grad_fn is None]
    nodes = nodes_below(root.grad_fn for root in roots)
    leaves += [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
    shards = sharded_versions()
    return [shards.get(id(leaf), leaf) for leaf in leaves]
