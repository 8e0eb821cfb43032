"""Keeps the losses and gradients of a step, which the program may clear before the step ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nanhunt.torch.capture.memory import UNCOUNTED, Memory
from nanhunt.torch.capture.state import State
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import SEVERAL, Observed, Ref, Value
from nanhunt.torch.core.operators import tensors_in
from nanhunt.torch.internals import sharded_versions
from nanhunt.trace.counts import Counts


@dataclass
class Gradient:
    parameter: torch.Tensor
    observed: Observed
    # Whether it is final: an optimizer used it, or the program dropped it. Else it may be clipped.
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

    def before_backward(
        self, roots: Sequence[Any], nodes: list[Any], are_losses: bool, accumulates: bool
    ) -> None:
        self.ran_backward = True
        root_tensors = list(tensors_in(roots))
        for root in root_tensors if are_losses else ():
            observed = self._memory.observe(root)
            if observed is not None:
                loss = self._unscaled.get(observed.ref.value, observed)
                if loss.ref not in (known.ref for known in self.losses):
                    self.losses.append(loss)
        if accumulates:
            for parameter in leaves_of(root_tensors, nodes):
                self._accumulating[id(parameter)] = parameter
                self._state.note_parameter(parameter)

    def after_backward(self) -> None:
        parameters, self._accumulating = list(self._accumulating.values()), {}
        for parameter, new in self._observe(parameters, [x.grad for x in parameters]):
            self._note_computed(parameter, new)

    def after_grad(self, inputs: Sequence[Any], gradients: Sequence[Any]) -> None:
        for parameter in tensors_in(inputs):
            self._state.note_parameter(parameter)
        for parameter, new in self._observe(inputs, gradients):
            self._note_computed(parameter, new)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = [x for group in optimizer.param_groups for x in group["params"]]
        for parameter, new in self._observe(parameters, [x.grad for x in parameters]):
            old = self.by_parameter.get(id(parameter))
            if old is None or not (old.settled and old.observed.bad):
                self.by_parameter[id(parameter)] = Gradient(parameter, new, settled=True)
            _claim(new.ref, parameter)
            for tensor in tensors_in([parameter, *optimizer.state.get(parameter, {}).values()]):
                if tensors.is_storable(tensor):
                    _claim(self._memory.read(tensor), parameter)

    def uncounted(self) -> list[Ref]:
        found = (gradient.observed for gradient in self.by_parameter.values())
        return [ref for ref, counts in found if counts is UNCOUNTED]

    def add_counts(self, counted: dict[Ref, Counts | None]) -> None:
        """Takes the counts from re-execution, unless they call bad what was really finite."""
        for gradient in self.by_parameter.values():
            ref, counts = gradient.observed.ref, counted.get(gradient.observed.ref)
            if gradient.observed.counts is UNCOUNTED and counts is not None and not counts.bad:
                gradient.observed = Observed(ref, counts)

    def _observe(
        self, parameters: Sequence[Any], gradients: Sequence[Any]
    ) -> list[tuple[torch.Tensor, Observed]]:
        pairs = zip(parameters, self._memory.observe_all(gradients), strict=True)
        return [(x, new) for x, new in pairs if new is not None and isinstance(x, torch.Tensor)]

    def _note_computed(self, parameter: torch.Tensor, new: Observed) -> None:
        """Keeps the newest gradient, except that a finite one never replaces a bad one."""
        _claim(new.ref, parameter)
        old = self.by_parameter.get(id(parameter))
        if old is not None and old.observed.bad and (old.settled or not new.bad):
            old.settled = True
        elif old is None or new.bad or not old.settled:
            self.by_parameter[id(parameter)] = Gradient(parameter, new)


def _claim(ref: Ref, parameter: torch.Tensor) -> None:
    ref.value.owner = parameter if ref.layout.size == ref.value.size else SEVERAL


def leaves_of(roots: Sequence[torch.Tensor], nodes: list[Any]) -> list[torch.Tensor]:
    """The tensors whose `.grad` a backward pass from `roots` can fill."""
    leaves = [root for root in roots if root.grad_fn is None]
    leaves += [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
    shards = sharded_versions()
    return [shards.get(id(leaf), leaf) for leaf in leaves]
