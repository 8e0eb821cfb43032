"""Gathers the facts of a step as it runs, without recording it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from nanhunt.messages import warn_unchecked
from nanhunt.step.rule import Reading, spoils_state
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import datasets
from nanhunt.tensorflow.capture.thread_state import thread
from nanhunt.tensorflow.checks.hidden_loss import HiddenLoss
from nanhunt.tensorflow.checks.norms import Measurement, has_nonfinite, measure
from nanhunt.tensorflow.checks.resolver import FaultCandidate, FaultResolver
from nanhunt.tensorflow.checks.scalars import StepScalars
from nanhunt.tensorflow.checks.state import ModelState
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.graph_annotations import Differentiation
from nanhunt.tensorflow.core.op_kinds import COMPARISONS, FINITENESS_TESTS
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.core.traits import Traits
from nanhunt.tensorflow.internals import Function, Tensor
from nanhunt.trace.counts import Counts

_LOSS, _GRADIENTS = FaultCandidate("loss", "loss"), FaultCandidate("gradient", "gradients")
_MAY_BE_MASK = (
    "nanhunt cannot tell whether the Inf in a function's result is a mask: reading its dataset "
    "again would change what comes next. Loop over the dataset outside the function."
)


def _is_scalar(tensor: Tensor) -> bool:
    return internals.shape_of(tensor) == () and tensors.is_inexact(tensor)


def _number(tensor: Tensor) -> float:
    return float(internals.host_array(tensor).real)


class Check:
    """Collects the NaN and Inf of one step as candidates, which `FaultResolver` then confirms."""

    def __init__(self, state: ModelState, resolver: FaultResolver) -> None:
        self.scalars = StepScalars(resolver.rate_signs)
        self.written: set[VariableKey] = set()
        self.has_raised = self.has_ambiguous_error = False
        self._state, self._resolver = state, resolver
        self._candidates: dict[FaultCandidate, None] = {}
        self._trains = self._has_tape = self._has_gradients = self._has_scaler = False
        # Whether an update has begun, and whether its operands held NaN or Inf.
        self._updates = self._is_update_bad = False
        # The traced functions with gradients, which cannot be inspected from outside, and whether
        # all parameters stayed unchanged.
        self._graphs: list[Traits] = []
        self._is_stalled = self._has_stale_metric = False
        # The datasets that graphs have read from their start.
        self._datasets: list[Tensor] = []
        self._read: set[VariableKey] = set()
        # Buffers that were read and then written before any gradient, as in batch normalisation.
        self.running_statistics: set[VariableKey] = set()
        # The bad values that the program read or returned, the values that it tested, and whether
        # it tested any after taking a gradient.
        self._exposed: list[Tensor] = []
        self._tested: list[Tensor] = []
        self._tests_gradients = False
        # The operands of tests and comparisons since Python last read a boolean.
        self._compared: list[Tensor] = []
        self._product: tuple[Sequence[Tensor], Tensor] | None = None
        # By tensor identity: each loss, and the factor in it that may be a loss scale.
        self._losses: dict[int | None, tuple[float, float]] = {}
        self._gradient_norms: dict[VariableKey, float] = {}
        # Other fields of the reading.
        self._facts: dict[str, Any] = {}

    @property
    def has_bad_gradients(self) -> bool:
        """Whether a gradient or the loss is bad."""
        return _GRADIENTS in self._candidates or _LOSS in self._candidates

    @property
    def has_tape(self) -> bool:
        return self._has_tape

    @property
    def has_candidates(self) -> bool:
        return bool(self._candidates)

    def tape_begins(self) -> None:
        self._has_tape = True

    def after_op(self, kind: str, inputs: Sequence[Tensor], result: Any) -> None:
        if kind == "Mul":
            result = result[0] if type(result) is list else result
            if len(inputs) == 2 and _is_scalar(result) and thread.role.phase == "forward":
                self._product = inputs, result
        elif kind in FINITENESS_TESTS:
            self._tested += inputs
            self._tests_gradients |= self._has_gradients
            self._compared += inputs
        elif kind in COMPARISONS:
            self._tested += filter(_is_scalar, inputs)
            self._compared += () if self._has_tape else inputs
        elif kind == "StringFormat":
            for tensor in inputs:
                self.add_fetched(tensor)
        elif kind in ("ReadVariableOp", "ResourceGather") and inputs:
            key = self._state.add(inputs[0])
            if key is not None and key not in self.written:
                self._read.add(key)

    def add_fetched(self, tensor: Tensor, is_certain: bool = False) -> None:
        if self._compared and not (self._has_tape or tensors.is_inexact(tensor)):
            compared, self._compared = filter(tensors.is_inexact, self._compared), []
            for bad in filter(None, (each.counts for each in measure(list(compared)))):
                self._add_result("fetched", "fetched", bad, (), is_own=False)
        if tensors.is_inexact(tensor) and (counts := measure([tensor])[0].counts):
            self._exposed.append(tensor)
            self._add_result("fetched", "fetched", counts, internals.shape_of(tensor), is_certain)

    def add_gradients(self, found: Differentiation) -> None:
        self._has_gradients = True
        targets = list(filter(tensors.is_inexact, found.targets))
        gradients = [parts[0] for parts in found.gradients if parts]
        measured = measure(gradients)
        is_bad = any(each.counts for each in measured)
        if not found.trains:
            # The gradient of an input is a result like any other.
            if is_bad or has_nonfinite(targets):
                self._candidates[FaultCandidate("returned", "gradients")] = None
            return
        self._trains = True
        self.scalars.add_gradients(gradients)
        sources = (x for x, parts in zip(found.sources, found.gradients, strict=True) if parts)
        for source, each in zip(sources, measured, strict=True):
            if internals.type_number(source) == tensors.RESOURCE and (
                key := self._state.add(source)
            ):
                self._gradient_norms[key] = each.norm
        for target in filter(_is_scalar, targets):
            self._losses[internals.identity_of(target)] = _number(target), self._scale_in(target)
        self._candidates.update(
            dict.fromkeys([_LOSS] * has_nonfinite(targets) + [_GRADIENTS] * is_bad)
        )

    def before_call(
        self,
        function: Function,
        traits: Traits,
        inputs: Sequence[Tensor],
        elements: Mapping[int, list[Tensor]],
    ) -> None:
        """Call it after `scalars.before_call`. `elements` were prefetched for the call."""
        self._datasets += datasets.datasets_opened(traits, inputs)
        if not traits.has_gradients or traits.is_session:
            return
        traits.hidden_loss = traits.hidden_loss or HiddenLoss(function, traits, inputs)
        if traits.hidden_loss.is_bad(inputs, elements):
            self._candidates[_LOSS._replace(is_certain=False)] = None

    def add_call(self, traits: Traits, results: Sequence[Tensor]) -> None:
        if traits.has_gradients:
            self._graphs.append(traits)
        for name, tensor in zip(traits.result_names, results, strict=False):
            if tensors.is_inexact(tensor) and (counts := measure([tensor])[0].counts):
                self._add_result("returned", f"result.{name}", counts, (), is_own=False)
        loss = (
            None if traits.loss_position is None or not results else results[traits.loss_position]
        )
        total = self.scalars.after_call(results)
        if loss is not None and _is_scalar(loss):
            self._trains, shown = True, _number(loss)
            if not math.isfinite(shown):
                self._candidates[_LOSS] = None
            total = shown if total is None or not math.isfinite(shown) else total
        if total is not None:
            self._losses[None] = total + self._losses.get(None, (0,))[0], 1
        if traits.has_gradients:
            self.scalars.add_gradients(each for each in results if not _is_scalar(each))

    def before_write(self, key: VariableKey, is_bad: bool) -> bool:
        """Called before an eager write. Returns whether it would carry a fault into a parameter."""
        self.written.add(key)
        if key in self._read and not self._has_gradients:
            self.running_statistics.add(key)
        if key not in tensors.trained:
            return False
        self._trains = True
        self._updates |= is_bad or not (self.has_bad_gradients and self._is_guarded())
        self._is_update_bad |= is_bad
        if is_bad and not self.has_bad_gradients:
            self._candidates[FaultCandidate("state", f"new.{self._state.describe(key).name}")] = (
                None
            )
        return is_bad or (self._updates and self.has_bad_gradients)

    def is_skipping(self) -> bool:
        """Whether the loss or a gradient is bad, and no update has come of it so far."""
        return not self._updates and (self.has_bad_gradients or self._stopped_at_loss())

    def add_results(self, result: Any, batch: Sequence[Any] = ()) -> None:
        leaves = tensors.named_leaves("result", result)
        own = ((name, _as_tensor(x)) for name, x in leaves if not any(x is y for y in batch))
        values = {name: value for name, value in own if value is not None}
        for (name, value), (_, counts) in zip(
            values.items(), measure([*values.values()]), strict=True
        ):
            if counts is not None:
                self._exposed.append(value)
                shape = internals.shape_of(value)
                may_be_labels = shape != () and has_nonfinite(
                    filter(_exists, map(_as_tensor, batch))
                )
                self._add_result("returned", name, counts, (), not may_be_labels)

    def add_state(
        self, measurements: Mapping[VariableKey, Measurement], is_start: bool = False
    ) -> None:
        """Checks variables. At the start of a step, only NaN in a parameter or optimizer counts."""
        state, known = self._state, self._state.measurements
        for key, now in measurements.items():
            if now.counts is not None and (state.is_trained(key) or not is_start):
                before = now if is_start else known.get(key, now)
                self._add_bad_state(key, before.counts, now.counts)
        trained = [] if is_start else [key for key in self.written if key in tensors.trained]
        if trained:
            self._trains = True
            self._facts["is_new_model"] = state.updated.isdisjoint(trained)
            state.updated.update(trained)
            self._is_stalled = all(measurements.get(key) == known.get(key) for key in trained)
            if not (self._updates or self._is_stalled):
                self._updates = not (self.has_bad_gradients and self._is_guarded())
        scale = self._scale()
        known.update(measurements)
        state.unmeasured.difference_update(measurements)
        if not is_start:
            self._add_norms()
            if self._has_scaler and self._is_stalled and (self._scale() or 0) < (scale or 0):
                self._candidates[_GRADIENTS] = None

    def reading_before_update(self) -> Reading:
        """The loss and norms of a step that is about to update, for the spike rule."""
        return Reading((), self._trains, updates=True, **self._measured())

    def reading(self) -> Reading:
        candidates, fields = dict(self._candidates), self._measured()
        if self._stopped_at_loss():
            self._trains, candidates[_LOSS] = True, None
        if self._has_stale_metric:
            candidates = {
                each: None for each in candidates if each.kind not in ("returned", "fetched")
            }
        if self._graphs:
            # Only a recording can tell which result of a graph is a loss, and whether it was used.
            is_guarded = self._updates and any(each.tests_finiteness for each in self._graphs)
            certain = ("state", "gradient") if is_guarded else ("state", "gradient", "loss")
            candidates = {
                x if x.kind in certain else x._replace(is_certain=False): None for x in candidates
            }
            if self._is_stalled and not self.has_bad_gradients:
                candidates[FaultCandidate("gradient", "gradients", is_certain=False)] = None
        updates = self._updates and not (self._graphs and is_guarded and _LOSS in self._candidates)
        facts = Reading((), self._trains, updates, has_scaler=self._has_scaler, **fields)
        reading = self._resolver.reading(facts, list(candidates), self._graphs, self._is_update_bad)
        if self.has_ambiguous_error:
            return replace(reading.adding("raised", "InvalidArgumentError"), is_tentative=True)
        may_be_masks = reading.is_tentative and all(x.has_only_inf for x in candidates)
        if may_be_masks and not tensors.trained and datasets.any_has_state(self._datasets):
            warn_unchecked(_MAY_BE_MASK, "tensorflow")
            return facts
        return reading

    def _scale_in(self, target: Tensor) -> float:
        if self._product is None or self._product[1] is not target:
            return 1
        powers = [x for x in map(_number, self._product[0]) if math.frexp(x)[0] == 0.5]
        return max([1, *powers])

    def _measured(self) -> dict[str, Any]:
        fields, scale = {"learning_rate": self.scalars.rate(), **self._facts}, 1.0
        for loss, factor in self._losses.values():
            # A factor is a scale only in a program that tests its gradients.
            scale = factor if self._tests_gradients else 1
            fields["loss"] = fields.get("loss", 0) + loss / scale
        if self._gradient_norms:
            names, norms = self._state.parameters, self._gradient_norms
            fields["gradient_norm"] = math.hypot(*norms.values()) / scale
            fields["gradient_norms"] = {names[x]: norms[x] / scale for x in norms if x in names}
        return fields

    def _is_guarded(self) -> bool:
        """Whether the program has tested its bad loss or gradient, and so has probably discarded
        it.
        """
        return has_nonfinite(x for x in self._tested if self._tests_gradients or _is_scalar(x))

    def _stopped_at_loss(self) -> bool:
        if not self._has_tape or self._has_gradients or self._graphs:
            return False
        return has_nonfinite(
            x for x in self._tested + self._exposed if self.has_raised or _is_scalar(x)
        )

    def _add_result(self, kind: str, name: str, counts: Counts, shape: Any, is_own: bool) -> None:
        """Only a NaN that the step made (`is_own`) is certain. An Inf may be a mask, and any other
        NaN a missing label.
        """
        pattern = (*map(bool, counts[:3]), shape[1:], len(shape))
        is_certain, bad_count = is_own and counts.nan > 0, counts.nan + counts.inf
        self._candidates[FaultCandidate(kind, name, is_certain, pattern, bad_count)] = None

    def _add_bad_state(self, key: VariableKey, before: Counts | None, after: Counts) -> None:
        name, _, _, is_metric, _ = self._state.describe(key)
        if is_metric and before is not None:
            self._has_stale_metric = True
        elif spoils_state("buffer", before, after, is_used=True):
            is_certain = is_metric or key in self.running_statistics
            is_certain = self._state.is_trained(key) or (is_certain and after.nan > 0)
            pattern = tuple(map(bool, after[:3]))
            kind = "returned" if is_metric else "state"
            self._candidates[FaultCandidate(kind, f"new.{name}", is_certain, pattern)] = None

    def _scale(self) -> float | None:
        key = self._resolver.scale_key
        return self._state.measurements[key].norm if key in self._state.measurements else None

    def _add_norms(self) -> None:
        state, known, fields = self._state, self._state.measurements, self._facts
        norms = {name: known[key].norm for key, name in state.parameters.items() if key in known}
        self._resolver.scale_key = state.loss_scale or self._resolver.scale_key
        if (scale := self._scale()) is not None:
            self._has_scaler, fields["loss_scale"] = True, scale
        if norms:
            fields.update(parameter_norm=math.hypot(*norms.values()), parameter_norms=norms)


def _exists(item: Any) -> bool:
    return item is not None


def _as_tensor(item: Any) -> Tensor | None:
    """None for what cannot hold NaN, and for a variable, which is checked as state."""
    if isinstance(item, tf.IndexedSlices):
        item = item.values
    elif isinstance(item, float | np.floating) or (
        isinstance(item, np.ndarray) and item.dtype.kind == "f"
    ):
        with internals.eagerly(), tf.device("CPU"):
            item = tf.constant(np.asarray(item))
    return item if isinstance(item, internals.EagerTensor) and tensors.is_inexact(item) else None
