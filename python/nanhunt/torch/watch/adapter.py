"""Implements `nanhunt.catch.adapter.Adapter` for PyTorch."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nanhunt.catch.adapter import Adapter, Call, Probe, Reading, Remembered
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.python_state import PythonState
from nanhunt.catch.reach import Reach
from nanhunt.messages import warn
from nanhunt.step.recorder import Recorder, RecorderOptions, Writable
from nanhunt.torch import internals, tensors
from nanhunt.torch.gradients import leaves_of
from nanhunt.torch.ranks.groups import has_peers
from nanhunt.torch.ranks.world import TorchWorld, find_world, unsupported_among
from nanhunt.torch.recorder import TorchRecorder
from nanhunt.torch.watch import gauge
from nanhunt.torch.watch.arguments import ArgumentKeeper, batch_of, revive
from nanhunt.torch.watch.backward import BackwardTap
from nanhunt.torch.watch.brake import Brake
from nanhunt.torch.watch.check import Check, Tolerance
from nanhunt.torch.watch.disturbance import Disturbance
from nanhunt.torch.watch.errors import is_about_numbers
from nanhunt.torch.watch.objects import HOLDERS, Objects
from nanhunt.torch.watch.salvage import Salvage
from nanhunt.torch.watch.snapshot import Snapshot
from nanhunt.torch.watch.surroundings import Surroundings

# Code that mentions none of these cannot be discarding or scrubbing its bad gradients.
_FINITENESS_WORDS = frozenset({"isfinite", "isnan", "isinf", "nan_to_num", "nan_to_num_"})
# What DDP's `no_sync` clears.
_SYNC_FLAG = "require_backward_grad_sync"


class TorchAdapter(Adapter):
    records_live = True

    def __init__(self, function: Any, options: WatchOptions) -> None:
        internals.names.require("watch")
        self._options = options
        self._objects = Objects()
        self._tolerance = Tolerance(held_infinity=self._held_infinity)
        self._check = Check(self._objects, self._tolerance)
        self._arguments = ArgumentKeeper()
        self._tap = BackwardTap(self)
        self._brake = Brake(self._must_hold)
        self._python_state: PythonState | None = None
        self._variables: list[tuple[dict[Any, Any], Any]] = []
        # What backward passes led to, and a search from the function will not find again.
        self._met: list[Any] = []
        self._snapshot: Snapshot | None = None
        self._disturbance = Disturbance(self._objects)
        self._is_disturbed = False
        self._thorough = False
        self._was_judged = False
        self._recalled: Surroundings | None = None
        self._in_excursion = False

    def world(self) -> TorchWorld | None:
        return find_world(self._objects)

    def accepts(self, call: Call) -> bool:
        return not (TorchRecorder.is_running or torch.compiler.is_dynamo_compiling())

    def is_stranger(self, value: Any) -> bool:
        return issubclass(type(value), HOLDERS) and id(value) not in self._objects.found

    def discover(self, reach: Reach, python_state: PythonState) -> None:
        self._objects.found.clear()
        self._objects.add([*reach.objects, *self._met])
        self._python_state = python_state
        self._variables = reach.variables
        self._tolerance.gradients |= not _FINITENESS_WORDS.isdisjoint(reach.words)
        self._refresh()
        if self.can_rerun and has_peers():
            self._check_set_up([*reach.objects, *self._objects.modules])

    def disturbed(self, call: Call) -> bool:
        self._is_disturbed = self._disturbance.before_step()
        return self._is_disturbed

    def snapshot(self, call: Call, recycled: Any) -> Snapshot:
        if self._options.copies_parameters or self._is_disturbed:
            self._refresh()
        self._disturbance.accept()
        self._snapshot = self._take_snapshot(recycled)
        return self._snapshot

    def remember(self, call: Call) -> Remembered:
        held, nbytes = self._arguments.hold(call, self._objects.parameter_ids)
        return Remembered((held, Surroundings(self._objects)), nbytes)

    def begin(self, call: Call, thorough: bool) -> None:
        objects, brakes = self._objects, not self._options.copies_parameters
        self._thorough, self._was_judged, self._brake.is_armed = thorough, False, brakes
        # A loss scale has to be read before the step changes it.
        may_scale = objects.scalers or self._tolerance.gradients
        is_quiet = bool(objects.parameters) and not (thorough or brakes or may_scale)
        if not is_quiet:
            self._check = Check(objects, self._tolerance)
        self._tap.open(is_quiet)

    def invoke(self, call: Call) -> Any:
        recalled, self._recalled = self._recalled, None
        if recalled is None:
            return call.function(*call.args, **call.kwargs)
        with recalled.modes():
            return call.function(*call.args, **call.kwargs)

    def before_backward(self, losses: list[torch.Tensor]) -> None:
        self._check.add_losses(losses)
        if (self._thorough or not self._objects.parameters) and not self._in_excursion:
            with self._timed():
                self._meet(leaves_of(losses))

    def after_backward(self, computed: Sequence[tuple[Any, Any]] | None) -> None:
        objects = self._objects
        updates_by_hand = self._brake.is_armed and not objects.optimizers
        if not (self._thorough or updates_by_hand):
            return
        named = computed and [(objects.name_of(tensor), grad) for tensor, grad in computed]
        with self._timed():
            self._check.add_gradients(named)
        if updates_by_hand and (self._in_excursion or self._fails_anywhere()):
            for parameter in objects.parameters:
                if parameter.grad is not None:
                    parameter.grad = torch.zeros_like(parameter.grad)

    def end(self, result: Any, thorough: bool) -> Probe:
        self._tap.close()
        self._disturbance.after_step()
        losses, self._tap.losses = self._tap.losses, None
        if losses is not None and (loss := _finite_loss_on_host(losses, result)) is not None:
            rate = self._objects.learning_rate()
            return Probe(Reading(loss=loss, learning_rate=rate if type(rate) is float else None))
        self._brake.is_armed = False
        self._brake.release()
        try:
            if (failure := self._tap.failure or self._brake.failure) is not None:
                raise failure
            if losses is not None:
                self._check = Check(self._objects, self._tolerance)
                self._check.add_losses(losses)
            self._finish_check(result, thorough)
        except RuntimeError as error:
            if "device-side assert" not in str(error):
                raise
            # Nothing can be checked any more, but the batch can still be saved.
            return _Lost(error)
        return self._check

    def state_is_bad(self, call: Call | None) -> bool:
        self._refresh()
        check = Check(self._objects, self._tolerance)
        check.add_state()
        return check.read().bad_state

    def is_failure(self, error: Exception) -> bool:
        return is_about_numbers(error)

    @contextlib.contextmanager
    def excursion(self) -> Iterator[None]:
        self._refresh()
        present, surroundings = self._take_snapshot(None), Surroundings(self._objects)
        gradients = self._objects.gradients()
        if not self._options.copies_parameters:
            # Set aside, so that the re-run neither adds to them nor clears them.
            for parameter in self._objects.parameters:
                parameter.grad = None
        self._in_excursion = True
        try:
            yield
        finally:
            self._in_excursion = False
            self.restore(present)
            surroundings.put_back(self._objects)
            if not self._options.copies_parameters:
                for parameter, gradient in zip(self._objects.parameters, gradients, strict=True):
                    parameter.grad = gradient
            # The program may have changed the state since the last step, and that is forgotten.
            self._disturbance.insist()

    def restore(self, snapshot: Snapshot) -> None:
        snapshot.restore()
        self._objects.refresh()
        self._disturbance.accept()

    def recall(self, content: Any) -> Call:
        held, self._recalled = content
        content[1].put_back(self._objects)
        return revive(held)

    def skipped_result(self, call: Call, result: Any) -> Any:
        self._recalled = None
        return result

    def start_recording(self, call: Call, options: RecorderOptions) -> Recorder:
        recorder = TorchRecorder(options)
        recorder.note_state(self._objects.modules, self._objects.optimizers)
        recorder.note_variables((key, holder.get(key)) for holder, key in self._variables)
        recorder.receive(batch_of(call, self._objects.parameter_ids))
        recorder.start()
        return recorder

    def stop_recording(self, recorder: Recorder, result: Any, error: BaseException | None) -> None:
        self._tap.close()
        recorder.stop(error)
        ran_backward = self._check.ran_backward if self._tap.losses is None else self._tap.losses
        is_scalar = isinstance(result, torch.Tensor) and result.ndim == 0
        if is_scalar and result.requires_grad and not ran_backward:
            recorder.loss(result)
        elif not self._tolerance.results:
            recorder.output("result", result)

    def recording_altered(self, recorder: Recorder) -> bool:
        return isinstance(recorder, TorchRecorder) and recorder.may_have_altered_bits()

    def excuses(self, recorder: Recorder) -> bool:
        """If the recorded step looks bad to the check too, the check is too strict."""
        symptom = self._check.read().symptom
        if symptom is not None:
            self._tolerance.learn(symptom)
        return symptom is not None

    def salvage(self, snapshot: Snapshot, content: Any) -> Writable:
        batch = batch_of(revive(content[0], on_host=True), self._objects.parameter_ids)
        inputs = [("batch", name, tensor) for name, tensor in batch]
        for role, name, tensor in snapshot.state:
            saved = snapshot.saved_version(tensor)
            if saved is not None and saved.is_cpu:
                inputs.append((role, name, saved))
        return Salvage(inputs)

    def _check_set_up(self, items: list[Any]) -> None:
        if not internals.names.has(internals.RANKS):
            self.can_rerun = False
        elif (name := unsupported_among(items)) is not None:
            self.can_rerun = False
            warn(
                f"nanhunt cannot run a step again under {name}, so a failure will leave only the "
                "batch and state. `nanhunt record` runs nothing again, and may do better."
            )

    def _refresh(self) -> None:
        objects = self._objects
        objects.refresh()
        if self._python_state is not None:
            for module in objects.modules:
                # Flags, and what a program anneals: a dropout rate, a momentum.
                changeable = [key for key, value in vars(module).items() if type(value) is float]
                changeable += [_SYNC_FLAG] if _SYNC_FLAG in vars(module) else []
                self._python_state.track(vars(module), ["training", *changeable])
        for optimizer in () if self._options.copies_parameters else objects.optimizers:
            self._brake.fit(optimizer)

    def _meet(self, leaves: list[torch.Tensor]) -> None:
        """Finds what the step trains but could not be seen to reach. It is not yet updated."""
        objects = self._objects
        parameters = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
        parameters = list(filter(tensors.is_storable, parameters))
        strangers = [leaf for leaf in parameters if id(leaf) not in objects.parameter_ids]
        if strangers and self._snapshot is not None:
            known = len(objects.found)
            objects.add(strangers)
            objects.add_owners(strangers)
            self._met = list(objects.found.values())[known:]
            self._refresh()
            self._snapshot.extend(objects)

    def _finish_check(self, result: Any, thorough: bool) -> None:
        check = self._check
        if self._was_judged and not thorough and not self._objects.scalers:
            # The brake has waited for the device once, and that is enough for one step.
            return
        with internals.unrecorded():
            if thorough:
                check.add_state()
            check.add_results(result, thorough)
            check.add_settings()
        check.hidden_seconds += check.gauge.device_seconds

    def _must_hold(self, optimizer: Any) -> bool:
        check = self._check
        bad = check.add_gradients().bad()
        # A fused optimizer is told by the scaler to skip the update, and does so by itself.
        if bad and getattr(optimizer, "found_inf", None) is None:
            check.unexcused_gradient = bad[0].name
        check.add_buffers()
        check.add_settings()
        self._was_judged = True
        return self._in_excursion or self._fails_anywhere()

    def _fails_anywhere(self) -> bool:
        return self.anyone(self._check.so_far().symptom is not None)

    def _take_snapshot(self, recycled: Snapshot | None) -> Snapshot:
        named = [tensor for _, tensor in tensors.named_tensors("", self._options.state)]
        with internals.unrecorded():
            return Snapshot(self._objects, named, not self._options.copies_parameters, recycled)

    def _held_infinity(self, name: str) -> bool:
        assert self._snapshot is not None
        return self._snapshot.held_infinity(name, self._objects)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._check.hidden_seconds += time.perf_counter() - began


def _finite_loss_on_host(losses: list[torch.Tensor], result: Any) -> float | None:
    """The short way through the usual step, which has one loss and returns no other tensor."""
    if len(losses) != 1:
        return None
    (loss,) = losses
    # A DTensor's `item` may be a collective.
    if type(loss) is not torch.Tensor or loss.ndim or not gauge.is_on_host(loss):
        return None
    value = loss.item()
    if type(result) is torch.Tensor and result is not loss and not result.ndim:
        result = result.item() if result.is_cpu else result
    is_plain = result is None or result is loss or (type(result) is float and math.isfinite(result))
    return value if is_plain and type(value) is float and math.isfinite(value) else None


class _Lost(Probe):
    def __init__(self, error: Exception) -> None:
        self._error = error

    def read(self) -> Any:
        raise self._error
