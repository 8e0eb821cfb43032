"""Gathers the facts of a step from its losses, gradients, state and results."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch

from nanhunt.step.raises import forget_tests
from nanhunt.step.rule import Reading, Symptom, spoils_state
from nanhunt.torch import internals
from nanhunt.torch.capture.deferred import expand
from nanhunt.torch.capture.step_log import StepLog
from nanhunt.torch.checks import update_bounds
from nanhunt.torch.checks.clipped_norms import ClippedNorms, undo_clipping
from nanhunt.torch.checks.objects import TrainingObjects
from nanhunt.torch.checks.trained import TrainedParameters
from nanhunt.torch.core import tensors
from nanhunt.torch.core.measure import Norms, measure, number_in, number_in_async
from nanhunt.torch.core.model_state import optimized_by
from nanhunt.torch.core.variables import variables_near
from nanhunt.trace.counts import Counts

# Gives a buffer's contents from before the step, if they were saved.
EarlierContents = Callable[[torch.Tensor], torch.Tensor | None]

# Each step adds this to a budget, and all state is checked when the budget covers its size. An
# update that could spoil the state is always checked, so this only finds the program's own writes.
_STATE_BYTES_PER_STEP = 1 << 18
_MOST_GROUPS = 64
_MAX_FETCHES = 32
# A smaller factor of the loss is taken for a weight, and not a loss scale, unless a step is bad.
_LEAST_PLAIN_SCALE = 32


class Check:
    """Turns the events of each step into a `Reading`.

    One object serves all steps, since gradients may be accumulated over several. A fault of the
    loss or gradients starts as *pending*. An update then moves it into the reading, `zero_grad`
    makes it *cleared*, and if the step ends with neither, it is *carried* into the next.
    """

    def __init__(self, objects: TrainingObjects) -> None:
        self.objects = objects
        self.has_trained = False
        # The buffers that a recording has shown to be read, and the bad ones that no op reads.
        self.read_buffers: set[Hashable] = set()
        self.placeholders: set[Hashable] = set()
        self.changes_buffers = False
        self._buffer_norms: dict[str, str] = {}
        self._counts: dict[str, Counts] = {}
        self._state_budget = math.inf
        # The faults that earlier steps left in the gradients, and those gradients' versions.
        self._carried_faults: list[Symptom] = []
        self._carried_versions: list[Any] = []
        self._reported: weakref.WeakValueDictionary[int, torch.Tensor] = (
            weakref.WeakValueDictionary()
        )
        self._was_bad = False
        self._clipped_norms = ClippedNorms()
        self._trained = TrainedParameters()
        self.begin()

    def begin(self) -> None:
        forget_tests()
        self.reading = Reading()
        # Bad tensors that were found only because the program tested them, with their roles.
        self.tested: list[tuple[str, torch.Tensor]] = []
        # The buffers that have taken on NaN or Inf, which may be placeholders.
        self.new_in_buffers: dict[Hashable, tuple[str, Counts]] = {}
        # The counts of Inf in the results that may be masks.
        self.infinities: tuple[int, ...] = ()
        self.updates_by_hand = self.was_state_spoiled = False
        # For each loss: its type, a function that reads its value, and its scale.
        self._losses: list[tuple[torch.dtype, Callable[[], float | None], Any]] = []
        self._seen_losses: list[weakref.ref[torch.Tensor]] = []
        # Faults that an update would now use, and those that the program has cleared.
        self._pending_faults: list[Symptom] = []
        self._cleared_faults: list[Symptom] = []
        self._unmeasured: list[Any] | None = None
        # Whether a bad loss gave zero gradients by itself. Otherwise zeros mean a skipped update.
        self._has_zero_gradients = False
        self._clipped: tuple[torch.Tensor, dict[int, Any]] | None = None
        self._norms_before: list[float] | None = None
        self.fetches: deque[torch.Tensor] = deque(maxlen=_MAX_FETCHES)
        # Tensors whose NaN or Inf is a failure only if a recording confirms it.
        self._suspects: list[torch.Tensor] = []
        self._testing_frame: FrameType | None = None
        self._has_checked_state = self.is_update_unsafe = self._has_tested = False
        self._state_budget += _STATE_BYTES_PER_STEP

    def schedule_state_check(self) -> None:
        self._state_budget = math.inf

    @contextmanager
    def gradients_set_aside(self) -> Iterator[None]:
        """For a re-run. Gradients may come back as new tensors, which must not count as cleared."""
        is_unchanged = self._carried_versions == self._gradient_versions(self.objects.parameters)
        try:
            yield
        finally:
            if is_unchanged:
                self._carried_versions = self._gradient_versions(self.objects.parameters)

    def before_backward(self, losses: list[torch.Tensor]) -> None:
        if self._carried_faults and self._carried_versions != self._gradient_versions(
            self.objects.parameters
        ):
            self._carried_faults = []
        self.reading.trains = self.has_trained = True
        self._testing_frame = None
        for loss in filter(torch.is_floating_point, losses):
            scale = self.objects.loss_scale()
            scale = internals.constant_factor(loss) if scale is None else scale
            scale = None if scale is None else scale.clone()
            self._losses.append((loss.dtype, number_in_async(loss.detach()), scale))
            self._seen_losses.append(weakref.ref(loss))

    def after_backward(self, computed: Sequence[tuple[Any, Any]] | None) -> None:
        objects = self.objects
        self._clipped = None
        if computed is None and objects.optimizers:
            # The gradients are measured once, when the program uses or clears them.
            self._unmeasured = objects.gradients()
            self._has_zero_gradients = self._is_last_loss_bad() and (
                measure(zip(objects.names, self._unmeasured, strict=False)).norm == 0
            )
            return
        pairs = computed or zip(objects.parameters, objects.gradients(), strict=True)
        self._add_gradients(measure((objects.name_of(x), gradient) for x, gradient in pairs))
        if not (objects.optimizers or self.updates_by_hand):
            self.updates_by_hand = True
            self._add_state(is_due=self._state_budget == math.inf)
        if self.updates_by_hand and self._pending_faults and self._norms_before is None:
            self._norms_before = measure(objects.named_parameters()).norms

    def before_clearing(self) -> None:
        self._measure_late()
        if not self.updates_by_hand:
            self._cleared_faults += self._pending_faults
            self._pending_faults = []
        self._carried_faults = []

    def after_clipping(self, parameters: Any, norm: torch.Tensor) -> None:
        if isinstance(parameters, list) and type(norm) is torch.Tensor:
            self._clipped = (
                norm,
                dict(zip(map(id, parameters), self._gradient_versions(parameters), strict=True)),
            )

    def fetched(self, name: str, tensor: torch.Tensor, frame: FrameType) -> None:
        if self._unmeasured is None:
            self._testing_frame = frame
        self._has_tested |= tensor.dtype is torch.bool
        if name != "__bool__" and (tensor.numel() == 1 or not self.has_trained):
            self.fetches.append(tensor)

    def before_update(self, optimizer: Any) -> Reading:
        objects, reading = self.objects, self.reading
        parameters = [x for x in optimized_by(optimizer) if x.grad is not None]
        if not parameters:
            self.before_clearing()
            return Reading()
        self._unmeasured, self._testing_frame = None, None
        self._pending_faults = [fault for fault in self._pending_faults if fault["kind"] == "loss"]
        clipped, measured = self._clipped, self._clipped_norm(parameters)
        named = ((objects.name_of(x), x.grad) for x in parameters)
        self._add_gradients(measured or measure(named, is_state=True))
        if measured is not None:
            reading.gradient_norms = self._clipped_norms.sample(named, measured.norms[0])
        elif clipped is not None:
            undo_clipping(reading, number_in(clipped[0]))
        is_zeroed = reading.gradient_norm == 0 and not self._has_zero_gradients
        # A fused optimizer is told by the scaler to skip the update, and does so by itself.
        is_void = bool(number_in(getattr(optimizer, "found_inf", 0))) or is_zeroed
        carried = [
            fault
            for fault in self._carried_faults
            if fault["kind"] == "loss" or self._pending_faults
        ]
        if is_void and (self._pending_faults or carried):
            self.before_clearing()
            return Reading()
        reading.trains = reading.updates = self.has_trained = True
        reading.is_inherited |= bool(carried)
        reading.is_new_model |= self._trained.add(optimizer, parameters, objects.parameter_ids)
        reading.faults = [*reading.faults, *carried, *self._pending_faults]
        self._pending_faults, self._carried_faults = [], []
        self._add_rates([group.get("lr") for group in optimizer.param_groups[:_MOST_GROUPS]])
        self.is_update_unsafe = not update_bounds.cannot_overflow(optimizer, reading.gradient_norm)
        self._add_state(is_due=self._state_budget >= objects.nbytes)
        return reading

    @property
    def losses(self) -> list[torch.Tensor]:
        return [loss for seen in self._seen_losses if (loss := seen()) is not None]

    @property
    def has_faults(self) -> bool:
        """Whether the loss or the gradients are bad, as far as they have been measured."""
        return bool(self._pending_faults or self._cleared_faults)

    def after_update(self) -> Reading:
        """Checks the state after an unsafe update, or one that may have been made by hand."""
        if self.is_update_unsafe or self.updates_by_hand:
            self.is_update_unsafe, had_state = False, self.reading.has("state")
            measured = self._add_state(is_due=True, follows_update=True)
            self.was_state_spoiled |= self.reading.has("state") and not had_state
            if self.updates_by_hand and measured is not None:
                is_same = repr(measured.norms) == repr(self._norms_before)
                self.reading.updates |= not (self._pending_faults and is_same)
                if self.reading.updates:
                    self.reading.faults, self._pending_faults = (
                        [*self.reading.faults, *self._pending_faults],
                        [],
                    )
        return self.reading

    def suspect(self, held: list[torch.Tensor]) -> None:
        """For inference: notes the tensors that the step kept, and those near its last test."""
        self._suspects = [*held, *variables_near(self._testing_frame if self._has_tested else None)]

    def find_tested_loss(self, has_raised: bool = False) -> bool:
        """Looks for a bad tensor that made the program leave the step before its backward pass."""
        frame, self._testing_frame = self._testing_frame, None
        may_train = self.has_trained or bool(self.objects.optimizers)
        for tensor in variables_near(frame):
            is_computed = tensor.requires_grad and not tensor.is_leaf
            is_scalar = tensor.numel() == 1
            is_known = id(tensor) in self._reported or any(tensor is x for _, x in self.tested)
            if (
                (is_computed or has_raised)
                and (is_scalar or may_train or has_raised)
                and not is_known
            ):
                counts = measure([("", tensor)]).bad.get("")
                if counts is not None and (counts.nan or (is_scalar and is_computed)):
                    self.tested.append(("loss" if is_computed and may_train else "fetched", tensor))
        self._reported.update((id(tensor), tensor) for _, tensor in self.tested)
        # A bad loss says more than the activations that led to it.
        self.tested.sort(key=lambda entry: (entry[0] != "loss", entry[1].numel()))
        del self.tested[1:]
        return bool(self.tested)

    def end(
        self,
        result: Any = None,
        given: Any = (),
        earlier: EarlierContents = lambda buffer: None,
    ) -> Reading:
        """Finishes the reading. NaN or Inf that is only copied from `given` is no fault."""
        objects, reading = self.objects, self.reading
        self._measure_late()
        self.after_update()
        if self._pending_faults and self._carried_faults:
            reading.is_inherited = True
        skipped = [
            *self._cleared_faults,
            *self._pending_faults,
            *({"kind": x, "name": x} for x, _ in self.tested),
        ]
        if self._pending_faults:
            self._carried_faults, self._carried_versions = (
                self._carried_faults or self._pending_faults,
                self._gradient_versions(objects.parameters),
            )
        results = self._bad_results(result, given)
        if not self._has_checked_state:
            is_lost = bool(results) and not reading.trains
            self._add_state(is_due=is_lost or self._state_budget >= objects.nbytes)
        self.add_buffers(earlier)
        if skipped and not reading.has("loss", "gradient"):
            reading.trains |= any(fault["kind"] == "loss" for fault in skipped)
            reading.has_recovered, reading.updates = (
                reading.updates and not self._pending_faults,
                False,
            )
        if (scale := objects.loss_scale()) is not None:
            reading.has_scaler, reading.loss_scale = True, number_in(scale)
        self._was_bad = bool(skipped)
        reading.faults = [*reading.faults, *skipped, *results]
        reading.is_tentative &= len(reading.faults) == len(results)
        if self.new_in_buffers and not reading.has("loss", "gradient", "state"):
            names = [name for name, _ in self.new_in_buffers.values()]
            reading.faults += [{"kind": "state", "name": f"new.{name}"} for name in names]
            found = self.new_in_buffers.items()
            reading.is_tentative = not any(
                x.nan and key in self.read_buffers for key, (_, x) in found
            )
        else:
            self.new_in_buffers = {}
        self.fetches.clear()
        self._suspects = []
        self._testing_frame = None
        return reading

    def read_state(self) -> Reading:
        reading, self.reading = self.reading, Reading()
        self._add_state(is_due=True)
        reading, self.reading = self.reading, reading
        return reading

    def _add_rates(self, rates: list[Any]) -> None:
        """Appends the rates of one optimizer's groups to those of the earlier optimizers."""
        reading = self.reading
        if reading.learning_rate is None:
            reading.learning_rate = number_in(rates.pop(0))
        # Reading a rate that is a tensor would wait for the device, once for each group.
        numbers = (x if isinstance(x, int | float) else 0.0 for x in rates)
        reading.group_rates = [*(reading.group_rates or ()), *numbers][:_MOST_GROUPS] or None

    def _is_last_loss_bad(self) -> bool:
        return bool(self._losses) and not math.isfinite(self._losses[-1][1]() or 0)

    def _measure_late(self) -> None:
        gradients, self._unmeasured = self._unmeasured, None
        if gradients is not None:
            self._add_gradients(measure(zip(self.objects.names, gradients, strict=False)))

    def _clipped_norm(self, parameters: list[torch.Tensor]) -> Norms | None:
        """The norm from `clip_grad_norm_`, if it is finite and no gradient has changed since."""
        clipped, self._clipped = self._clipped, None
        if clipped is None or [
            clipped[1].get(id(x)) for x in parameters
        ] != self._gradient_versions(parameters):
            return None
        norm = number_in(clipped[0])
        return Norms([], [norm], {}) if norm is not None and math.isfinite(norm) else None

    def _add_gradients(self, measured: Norms) -> None:
        reading, losses, self._losses = self.reading, self._losses, []
        for dtype, read, factor in losses:
            value, scale = read(), number_in(factor)
            is_power = scale is not None and math.frexp(scale)[0] == 0.5
            if scale and (self.objects.scalers or (is_power and scale >= _LEAST_PLAIN_SCALE)):
                reading.loss_scale, value = scale, value and value / scale
            elif is_power and (measured.bad or self._was_bad):
                reading.loss_scale = scale
            if value is not None:
                reading.loss = value + (reading.loss or 0)
                # The product with a scale may overflow, as the gradients then do.
                is_narrow = dtype is torch.float16 and not self.objects.scalers
                may_be_scale = math.isinf(value) and is_power and is_narrow
                if not math.isfinite(value) and not (may_be_scale and measured.bad):
                    self._pending_faults.append({"kind": "loss", "name": "loss"})
        reading.gradient_norm = measured.norm
        reading.gradient_norms = dict(zip(measured.names, measured.norms, strict=False)) or None
        self._pending_faults += [
            {"kind": "gradient", "name": f"grad.{name}"} for name in measured.bad
        ]

    def _add_state(self, is_due: bool, follows_update: bool = False) -> Norms | None:
        objects, reading, parameters = self.objects, self.reading, None
        self._has_checked_state = True
        bad = measure(((x, table.get(key)) for x, table, key in objects.statistics), True).bad
        before: dict[str, Counts] = {}
        if is_due:
            self._state_budget = 0
            parameters = measure(objects.named_parameters())
            found = parameters.bad | measure(objects.optimizer_state()).bad
            # A new infinity counts only after an update. One that the program sets is a mask.
            before, self._counts = (self._counts if follows_update else found), self._counts | found
            bad |= found
            if reading.parameter_norm is None:
                reading.parameter_norm = parameters.norm
                reading.parameter_norms = dict(zip(parameters.names, parameters.norms, strict=True))
        spoiled = [x for x, counts in bad.items() if spoils_state("", before.get(x), counts, True)]
        reading.faults = [
            *reading.faults,
            *({"kind": "state", "name": f"new.{x}"} for x in spoiled),
        ]
        return parameters

    def add_buffers(self, earlier: EarlierContents = lambda buffer: None) -> None:
        """Notes the buffers that hold more NaN or Inf than before."""
        changed = self.objects.changed_buffers()
        measured = measure((name, tensor) for _, name, tensor in changed)
        bad, norms = measured.bad, dict(zip(measured.names, map(repr, measured.norms), strict=True))
        self.changes_buffers |= any(self._buffer_norms.get(x, y) != y for x, y in norms.items())
        self._buffer_norms = norms
        for key, name, tensor in changed:
            before, after = self._counts.get(name, Counts()), bad.get(name, Counts())
            self._counts[name] = after
            if after.bad and (saved := earlier(tensor)) is not None:
                before = tensors.count(saved) or before
            if (after.nan > before.nan or after.inf > before.inf) and key not in self.placeholders:
                self.new_in_buffers[key] = name, after

    def note_reads(self, step: StepLog) -> None:
        """Learns from a step's log which buffers the model computes from."""
        calls = (call for call in map(expand, step.memory.calls) if call.results)
        read = {ref.value for call in calls for ref in call.operands}
        for module, _, name, buffer in self.objects.buffers():
            view = step.state.initial_views.get((id(module), name))
            leaf = None if view is None else step.memory.slot(view.storage).leaf
            if not read.isdisjoint((leaf, step.memory.value_in(buffer))):
                self.read_buffers.add((id(module), name))

    def _bad_results(self, result: Any, given: Any) -> list[Symptom]:
        found = [("returned", *entry) for entry in _named_results("result", result)]
        found += [("fetched", "fetched", tensor) for tensor in self.fetches]
        faults, reading = [], self.reading
        reading.is_empty = not (found or reading.trains or self.objects.parameters)
        for kind, name, tensor in found:
            is_seen = any(tensor is loss() for loss in self._seen_losses)
            if is_seen or (part := tensors.plain_part(tensor)) is None:
                continue
            counts = measure([(name, part)]).bad.get(name)
            # Infinities among finite elements may be a mask.
            is_certain = counts is not None and (counts.nan > 0 or part.numel() == 1)
            if counts is None or (self.has_trained and not is_certain):
                continue
            # A tensor that outlives the step may be a running minimum, or a graph's own result.
            loose = () if counts.nan else self.objects.loose
            passed = (tensor for _, tensor in _named_results("", given))
            if not any(_is_same(part, x) for x in (*passed, *self.objects.buffer_values(), *loose)):
                is_loss = self.has_trained and not reading.trains and tensor.requires_grad
                faults.append({"kind": "loss" if is_loss and is_certain else kind, "name": name})
                reading.is_tentative = not is_certain and (reading.is_tentative or len(faults) == 1)
                self.infinities += (counts.inf,)
        if faults or reading.trains:
            return faults
        if bad := measure((str(at), x) for at, x in enumerate(self._new_suspects(given))).bad:
            faults, reading.is_tentative = [{"kind": "fetched", "name": "fetched"}], True
            self.infinities = tuple(counts.inf for counts in bad.values())
        return faults

    def _new_suspects(self, given: Any) -> list[torch.Tensor]:
        known = (*self.objects.buffer_values(), *(x for _, x in _named_results("", given)))
        return [x for x in self._suspects if not any(x is other for other in known)]

    @staticmethod
    def _gradient_versions(parameters: Iterable[torch.Tensor]) -> list[Any]:
        gradients = (parameter.grad for parameter in parameters)
        return [None if x is None else (id(x), internals.version_of(x)) for x in gradients]


def _named_results(name: str, value: Any) -> Iterable[tuple[str, torch.Tensor]]:
    if isinstance(value, float):
        return [(name, torch.tensor(value, dtype=torch.float64, device="cpu"))]
    if isinstance(value, np.ndarray | np.floating) and value.dtype.kind == "f":
        return [(name, torch.from_numpy(np.array(value, np.float64)))]
    if type(value) in (dict, list, tuple):
        items = value.items() if type(value) is dict else enumerate(value)
        return [entry for key, item in items for entry in _named_results(f"{name}.{key}", item)]
    return tensors.named_tensors(name, value)


def _is_same(result: torch.Tensor, given: torch.Tensor) -> bool:
    """Whether a result is only a copy, as of labels. If it is all NaN, it must share the memory."""
    other = tensors.plain_part(given)
    if other is None or other.numel() != result.numel() or not other.is_floating_point():
        return False
    if result.is_set_to(other):
        return True
    ours, theirs = result.reshape(-1), other.reshape(-1).to(result)
    is_equal = torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True)
    return is_equal and not bool(ours.isnan().all())
