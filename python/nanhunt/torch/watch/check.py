"""Judges a step that runs natively, from its losses, gradients, state and results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nanhunt.catch.adapter import Probe, Reading
from nanhunt.torch import internals, tensors
from nanhunt.torch.watch.gauge import Gauge, Numbers, Size, Sizes
from nanhunt.torch.watch.objects import Objects


@dataclass
class Tolerance:
    """What this program is known, or suspected, to make harmless."""

    gradients: bool = False
    infinite_loss: bool = False
    results: bool = False
    state: set[str] = field(default_factory=set)
    # Whether a piece of state held its infinities at the last snapshot already.
    held_infinity: Callable[[str], bool] = lambda name: False

    def learn(self, symptom: dict[str, str]) -> None:
        kind = symptom["kind"]
        self.gradients |= kind in ("gradient", "loss")
        self.infinite_loss |= kind == "loss"
        self.results |= kind == "returned"
        if kind == "state":
            self.state.add(symptom["name"].removeprefix("new."))

    def spoiled(self, sizes: Sequence[Sizes]) -> list[Size]:
        bad = [size for part in sizes for size in part.bad() if size.name not in self.state]
        return [size for size in bad if math.isnan(size.peak) or not self.held_infinity(size.name)]


class Check(Probe):
    def __init__(self, objects: Objects, tolerance: Tolerance) -> None:
        self.gauge = Gauge()
        self.hidden_seconds = 0.0
        self.ran_backward = False
        # A gradient that was bad when an optimizer was about to use it.
        self.unexcused_gradient: str | None = None
        self._objects = objects
        self._tolerance = tolerance
        self._losses: list[tuple[Numbers, Numbers | None]] = []
        self._gradients: list[Sizes] = []
        self._state: list[Sizes] = []
        self._parameters: Sizes | None = None
        self._results: list[Sizes] = []
        self._scalars: list[float | Numbers] = []
        self._scale_after: Numbers | None = None
        self._learning_rate: Any = None
        self._verdict: Reading | None = None

    def add_losses(self, losses: Sequence[torch.Tensor]) -> None:
        for loss in losses:
            self.ran_backward = True
            if loss.is_floating_point() and internals.has_own_memory(
                own := internals.local_part(loss)
            ):
                value = own.detach().sum() if own.ndim else own.detach()
                scale = self._scale_of(loss)
                factor = None if scale is None else self.gauge.ask([scale])
                self._losses.append((self.gauge.ask([value]), factor))

    def add_gradients(self, named: Sequence[tuple[str, Any]] | None = None) -> Sizes:
        """By default, those that the parameters hold."""
        if named is None:
            named = [(name, tensor.grad) for name, tensor in self._objects.named_parameters()]
        self._gradients.append(self.gauge.measure(named))
        return self._gradients[-1]

    def add_buffers(self) -> None:
        self._state.append(self.gauge.measure(self._objects.buffers()))

    def add_state(self, with_optimizers: bool = True) -> None:
        self._parameters = self.gauge.measure(self._objects.named_parameters())
        self._state.append(self._parameters)
        self.add_buffers()
        if with_optimizers:
            self._state.append(self.gauge.measure(self._objects.optimizer_state()))

    def add_results(self, result: Any, thorough: bool) -> None:
        if self._tolerance.results:
            return
        if isinstance(result, float):
            self._scalars.append(result)
        large = []
        for name, tensor in tensors.named_tensors("result", result):
            tensor = internals.local_part(tensor)
            if tensor.ndim == 0 and tensor.is_floating_point() and tensors.is_plain(tensor):
                self._scalars.append(self.gauge.ask([tensor.detach()]))
            elif thorough or not self.ran_backward:
                large.append((name, tensor))
        if large:
            self._results.append(self.gauge.measure(large))

    def add_settings(self) -> None:
        rate = self._objects.learning_rate()
        is_tensor = isinstance(rate, torch.Tensor)
        self._learning_rate = self.gauge.ask([rate.detach().sum()]) if is_tensor else rate
        if (scale := self._scaler_scale()) is not None:
            self._scale_after = self.gauge.ask([scale])

    def ready(self) -> bool:
        return self.gauge.ready()

    def read(self) -> Reading:
        if self._verdict is None:
            self._verdict = self.so_far()
        return self._verdict

    def so_far(self) -> Reading:
        """Waits for the device."""
        tolerance = self._tolerance
        scaled = [(value.read()[0], _number(scale)) for value, scale in self._losses]
        losses = [value / scale if scale else value for value, scale in scaled]
        scale = scaled[-1][1] if scaled else None
        scale_after = _number(self._scale_after)
        bad_gradients = [size.name for sizes in self._gradients for size in sizes.bad()]
        was_skipped = scale is not None and scale_after is not None and scale_after < scale
        may_discard = tolerance.gradients or bool(self._objects.scalers)
        doubtful = was_skipped or (bool(bad_gradients) and may_discard)
        spoiled = tolerance.spoiled(self._state)

        symptom = None
        if any(math.isnan(x) or (math.isinf(x) and not tolerance.infinite_loss) for x in losses):
            symptom = {"kind": "loss", "name": "loss"}
        elif self.unexcused_gradient or (bad_gradients and not may_discard):
            name = self.unexcused_gradient or bad_gradients[0]
            symptom = {"kind": "gradient", "name": f"grad.{name}"}
        elif spoiled:
            symptom = {"kind": "state", "name": f"new.{spoiled[0].name}"}
        elif not doubtful and self._has_bad_result():
            symptom = {"kind": "returned", "name": "result"}

        gradient_norm = self._gradients[-1].total_norm() if self._gradients else None
        parameters = self._parameters
        return Reading(
            symptom,
            bad_state=bool(spoiled),
            doubtful_gradients=doubtful,
            loss=sum(losses) if losses else _number(next(iter(self._scalars), None)),
            gradient_norm=None if gradient_norm is None else gradient_norm / (scale or 1),
            parameter_norm=None if parameters is None else parameters.total_norm(),
            learning_rate=_number(self._learning_rate),
            loss_scale=scale if scale_after is None else scale_after,
            parameter_norms=None if parameters is None else parameters.norms(),
        )

    def _has_bad_result(self) -> bool:
        """An infinity among many elements is taken for a mask, and so is one beside a loss."""
        scalars = [_number(scalar) or 0.0 for scalar in self._scalars]
        if not self.ran_backward and any(map(math.isinf, scalars)):
            return True
        peaks = [size.peak for sizes in self._results for size in sizes.bad()]
        return any(map(math.isnan, scalars + peaks))

    def _scaler_scale(self) -> torch.Tensor | None:
        scales = (internals.scaler_state(scaler).get("scale") for scaler in self._objects.scalers)
        return next((scale for scale in scales if scale is not None), None)

    def _scale_of(self, loss: torch.Tensor) -> torch.Tensor | None:
        if self._objects.scalers:
            return self._scaler_scale()
        return internals.constant_factor(loss) if self._tolerance.gradients else None


def _number(value: Any) -> float | None:
    if isinstance(value, Numbers):
        return value.read()[0]
    return float(value) if isinstance(value, int | float) else None
