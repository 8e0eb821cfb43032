"""Implements `nanhunt.catch.adapter.Adapter` for PyTorch."""

import contextlib
import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from nanhunt.catch.adapter import Adapter, PendingReading, SavedInputs, StepAborted, StepCall
from nanhunt.catch.mask_sizes import MaskSizes
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.policy import Policy
from nanhunt.catch.python_state import PythonState
from nanhunt.catch.reachable import ReachableObjects
from nanhunt.messages import warn
from nanhunt.step.guard import Guard
from nanhunt.step.recorder import CHEAP, Recorder, RecorderOptions, Writable
from nanhunt.step.rule import Reading, Verdict, judge
from nanhunt.torch import internals
from nanhunt.torch.capture.recorder import TorchRecorder
from nanhunt.torch.checks import events, update_bounds
from nanhunt.torch.checks.check import Check
from nanhunt.torch.checks.errors import is_value_error
from nanhunt.torch.checks.objects import STATEFUL_TYPES, TrainingObjects
from nanhunt.torch.collectives.groups import has_peers
from nanhunt.torch.core import tensors
from nanhunt.torch.core.keras_state import KerasState
from nanhunt.torch.core.loaders import follow_loaders
from nanhunt.torch.core.measure import number_in
from nanhunt.torch.core.model_state import optimized_by
from nanhunt.torch.core.variables import tensors_held_by
from nanhunt.torch.ranks.world import TorchWorld, find_world, unsupported_among
from nanhunt.torch.watch import launch_checks
from nanhunt.torch.watch.arguments import ArgumentCopier, batch_of, rebuild_call
from nanhunt.torch.watch.batch_only import batch_only_trace
from nanhunt.torch.watch.call_context import CallContext
from nanhunt.torch.watch.saved_step import SavedStep
from nanhunt.torch.watch.snapshot import Snapshot
from nanhunt.trace.counts import Counts

# What DDP's `no_sync` clears.
_SYNC_FLAG = "require_backward_grad_sync"
# State up to this size is copied before any update that is not known to be safe.
_SMALL_BYTES = 4 << 20
# State up to this size is copied after a skipped step. The program may load other weights and end,
# and the step must then still be run again.
_AFTER_SKIP_BYTES = 64 << 20


class TorchAdapter(Adapter):
    """It also listens to the events of the watched step, as an `events.UpdateOwner`."""

    framework = "pytorch"

    def __init__(self, function: Any, options: WatchOptions) -> None:
        internals.names.require("watch")
        follow_loaders()
        self._options = options
        self._objects = TrainingObjects()
        self._check = Check(self._objects)
        self._guard = Guard()
        self._keras = KerasState()
        self._arguments = ArgumentCopier()
        self._python_state: PythonState | None = None
        self._variables: list[tuple[dict[Any, Any], Any]] = []
        # Models and optimizers that a step trained, but that cannot be reached from its function.
        self._discovered_late: list[Any] = []
        self._snapshot: Snapshot | None = None
        self._saved_step: SavedStep | None = None
        self._given: list[Any] = []
        # For inference: the tensors that the step's variables held before it.
        self._held: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._outer: events.EventListener | None = None
        self._updates = 0
        # The optimizers that were stepped after the last call. None if that call made its own
        # update.
        self._stepped: set[int] | None = None
        self._is_inside = self._is_outside = self._has_searched = self._returns_masks = False
        self._mask_sizes = MaskSizes()
        self._knows_reads = False
        self._reads: TorchRecorder | None = None
        self._suspect_buffers: dict[Hashable, tuple[str, Counts]] = {}
        # None except in a re-run. Then it has the recorders whose writes must be undone.
        self._reruns: list[TorchRecorder] | None = None

    def world(self) -> TorchWorld | None:
        return find_world(self._objects)

    def accepts(self, call: StepCall) -> bool:
        is_busy = TorchRecorder.is_running or torch.compiler.is_dynamo_compiling()
        return not (is_busy or tensors.is_capturing())

    def is_unknown_state(self, value: Any) -> bool:
        return issubclass(type(value), STATEFUL_TYPES) and id(value) not in self._objects.found

    def discover(self, reachable: ReachableObjects, python_state: PythonState) -> None:
        events.owners.add(self)
        self._objects.found.clear()
        self._keras = self._keras.among(reachable.objects)
        self._objects.add(
            [*reachable.objects, *self._discovered_late, *[self._keras] * self._keras.is_used]
        )
        self._python_state, self._variables = python_state, reachable.variables
        self._refresh()
        if self.can_rerun and has_peers():
            self._check_set_up([*reachable.objects, *self._objects.modules])

    def snapshot(self, call: StepCall, is_full: bool) -> Snapshot:
        if self._objects.have_changed():
            self._refresh()
        self._saved_step = self._snapshot = None
        self._snapshot = self._take_snapshot(is_full)
        return self._snapshot

    def save_inputs(self, call: StepCall) -> SavedInputs:
        assert self._snapshot is not None
        held = self._arguments.copy_to_host(call, self._objects.parameter_ids)
        self._saved_step = SavedStep(held, CallContext(self._objects), self._snapshot)
        self._saved_step.copied_at = 0 if self._snapshot.has_parameters else None
        return SavedInputs(self._saved_step, self._arguments.nbytes)

    def begin(self, call: StepCall) -> None:
        self._check.begin()
        self._keras.begin()
        self._updates, self._is_inside, self._is_outside = 0, True, False
        self._given = [call.args, dict(call.kwargs)]
        self._held = self._held_now()
        self._outer = events.listen(self)
        launch_checks.allow()
        is_free = self.records_live and not TorchRecorder.is_running and not has_peers()
        if self._check.changes_buffers and is_free and not self._knows_reads:
            # Log one step to learn which buffers ops read. NaN in those needs no second look.
            self._knows_reads, reads = True, self._recorder(replace(CHEAP, keeps_overwritten=False))
            reads.step.on_compiled = lambda: self._give_up(reads)
            reads.start()
            self._reads = reads

    def invoke(self, call: StepCall) -> Any:
        if self._reruns is None:
            return call.function(*call.args, **call.kwargs)
        assert self._saved_step is not None
        with self._saved_step.context.modes():
            result = call.function(*call.args, **call.kwargs)
        if self._saved_step.outside_optimizer is not None:
            if not self._check.reading.trains:
                next(x for _, x in tensors.named_tensors("", result) if _is_loss(x)).backward()
            self._saved_step.outside_optimizer.step()
        return result

    def before_backward(self, losses: list[torch.Tensor]) -> None:
        self._guard(self._check.before_backward, losses)

    def after_backward(self, computed: Sequence[tuple[Any, Any]] | None) -> None:
        self._guard(self._after_backward, computed)
        launch_checks.allow()

    def before_clearing(self) -> None:
        self._guard(self._check.before_clearing)

    def after_clipping(self, parameters: Any, norm: torch.Tensor) -> None:
        self._guard(self._check.after_clipping, parameters, norm)

    def fetched(self, name: str, tensor: torch.Tensor, frame: FrameType) -> None:
        self._check.fetched(name, tensor, frame)

    def claims(self, optimizer: Any) -> bool:
        """An update after the call belongs to it, if the call left gradients or a loss."""
        saved_step, ids = self._saved_step, self._objects.parameter_ids
        if saved_step is None or self._stepped is None or id(optimizer) in self._stepped:
            return False
        if ids.isdisjoint(map(id, optimized_by(optimizer))):
            return False
        self._stepped.add(id(optimizer))
        if self._is_inside or not self.listener.resume():
            return False
        saved_step.outside_optimizer, self._is_outside, self._outer = optimizer, True, None
        self._check.begin()
        return True

    def before_update(self, optimizer: Any) -> bool:
        """Says whether to skip the update. A re-run makes only the updates that it can undo."""
        saved_step = self._saved_step
        assert saved_step is not None
        if self._reruns is not None:
            is_real = saved_step.copied_at is not None and saved_step.copied_at <= self._updates
            if self._updates == saved_step.held_at and (not is_real or self._fails(optimizer)):
                raise StepAborted
            return not is_real
        self._guard(self._register, [optimizer])
        reading = self._guard(self._check.before_update, optimizer)
        holds = reading is not None and self._must_hold(reading)
        may_copy = self._options.may_copy_parameters
        if holds and (self._options.on_failure == "skip" or not may_copy):
            return True
        saved_step.has_updated = True
        if may_copy and reading is not None and (holds or self._is_worth_a_copy(optimizer)):
            self._guard(self._copy_parameters)
        return False

    def after_update(self, optimizer: Any) -> None:
        assert self._saved_step is not None
        if self._reruns is not None:
            if self._updates == self._saved_step.held_at:
                raise StepAborted
        elif self._check.is_update_unsafe:
            reading = self._guard(self._check.after_update)
            if reading is not None and reading.has("state"):
                self._must_hold(reading, is_late=True)
        self._updates += 1
        if self._is_outside:
            self.listener.end()

    def before_saving(self) -> None:
        if self._check.updates_by_hand and self._reruns is None:
            reading = self._guard(self._check.after_update)
            if reading is not None and reading.faults:
                self._must_hold(reading, is_late=True)

    def end(self, result: Any) -> PendingReading:
        events.listen(self._outer)
        if self._outer is None:
            launch_checks.stop()
        if (reads := self._reads) is not None:
            self._reads = None
            reads.stop()
            self._check.note_reads(reads.step)
        self._is_inside = self._is_outside = False
        given, self._given = self._given, []
        if self._reruns is not None:
            return PendingReading()
        try:
            if self._guard.failure is not None:
                raise self._guard.failure
            with internals.unrecorded():
                return PendingReading(self._read(result, given))
        except RuntimeError as error:
            if "device-side assert" not in str(error):
                raise
            # Nothing can be checked any more, but the batch can still be saved.
            assert self._saved_step is not None
            self._saved_step.has_lost_device = True
            return _FailedReading(error)

    def read_state(self, call: StepCall | None) -> Reading:
        self._objects.refresh()
        with internals.unrecorded():
            reading = self._check.read_state()
        if (saved_step := self._saved_step) is not None and reading.has("state"):
            # Without a copy, a re-run would start from the spoiled weights and blame them.
            saved_step.has_lost_state |= saved_step.has_updated and saved_step.copied_at is None
        return reading

    def state_bytes(self) -> int:
        return self._objects.nbytes

    def can_rewind(self, content: SavedStep) -> bool:
        has_updated = content.has_updated or self._check.updates_by_hand
        return content.copied_at is not None or not has_updated

    def is_failure(self, error: Exception) -> bool:
        return is_value_error(error)

    def resolve_tentative(self, reading: Reading, recorder: Any, is_later: bool) -> Reading:
        shown, outcome = recorder.reading(), recorder.outcome()
        self._returns_masks |= outcome.returns_masks
        if is_later and reading.has("state"):
            # A bad buffer that the next step reads, and leaves bad, was no placeholder.
            suspects, self._suspect_buffers = self._suspect_buffers, {}
            lasting = [x for key, (x, old) in suspects.items() if outcome.keeps_bad(key, old)]
            faults = [x for x in reading.faults if x["name"].removeprefix("new.") in lasting]
            self._check.placeholders.update(outcome.unread_buffers)
            return replace(reading, faults=faults, is_tentative=False)
        if is_later:
            is_mask = outcome.returns_masks and not self._mask_sizes.may_hide_failure
            return replace(reading, faults=()) if is_mask else reading
        faults = [x for x in shown.faults if x["kind"] in ("state", "returned", "fetched")]
        return replace(reading, faults=faults, is_tentative=False)

    @contextlib.contextmanager
    def preserving_state(self, snapshot: Snapshot) -> Iterator[None]:
        if self._saved_step is not None:
            self._saved_step.prepare_rerun()
        self._objects.refresh()
        # A CUDA graph goes on writing to these gradients' memory, so it must not be freed.
        static = self._objects.gradients() if events.replays_graphs() else []
        with self._check.gradients_set_aside(), self._restoring_afterwards(snapshot):
            yield
        static.clear()

    @contextlib.contextmanager
    def _restoring_afterwards(self, snapshot: Snapshot) -> Iterator[None]:
        objects = self._objects
        present = self._take_snapshot(snapshot.has_parameters, is_thorough=True)
        context = CallContext(objects)
        kept = self._saved_step, self._check, self._updates, self._outer
        if not snapshot.has_gradients:
            # Set aside, so that the re-run neither adds to them nor clears them.
            for parameter in objects.parameters:
                parameter.grad = None
        check = Check(objects)
        check.has_trained, check.read_buffers = self._check.has_trained, self._check.read_buffers
        self._reruns, self._check = [], check
        try:
            yield
        finally:
            reruns, self._reruns = self._reruns, None
            for recorder in reruns:
                recorder.undo_writes()
            self.restore(present)
            context.restore()
            self._saved_step, self._check, self._updates, self._outer = kept

    def restore(self, snapshot: Snapshot) -> None:
        with internals.unrecorded():
            snapshot.restore()
        self._objects.refresh()

    def load_inputs(self, content: SavedStep) -> StepCall:
        self._saved_step = content
        content.context.restore()
        return rebuild_call(content.call)

    def start_recording(self, call: StepCall, options: RecorderOptions) -> Recorder:
        assert self._saved_step is not None
        if self._saved_step.has_lost_state:
            raise RuntimeError(
                "the state went bad in its update or after it; snapshot_every=1 keeps a copy"
            )
        recorder = self._recorder(options)
        recorder.note_variables((key, holder.get(key)) for holder, key in self._variables)
        recorder.receive(batch_of(call, self._objects.parameter_ids))
        if self._reruns is not None:
            self._reruns.append(recorder)
            recorder.step.runs_eagerly |= internals.has_cuda_graph_trees()
        elif self.records_live:
            recorder.step.on_compiled = lambda: self._give_up(recorder)
        events.install()
        recorder.start()
        return recorder

    def stop_recording(self, recorder: Any, result: Any, error: BaseException | None) -> None:
        recorder.stop(error)
        check = self._check
        with internals.unrecorded():
            if not check.reading.trains:
                check.find_tested_loss(has_raised=error is not None)
            recorder.step.state.settings[id(self._keras)] = self._keras.settings()
            fetched = (*check.fetches, *self._newly_held())
            recorder.note_fetches([*check.tested, *(("fetched", x) for x in fetched)])
        if _is_loss(result) and not check.reading.trains and not check.tested:
            recorder.loss(result)
        else:
            recorder.output("result", result)

    def batch_only_trace(self, snapshot: Snapshot, content: SavedStep) -> Writable:
        return batch_only_trace(self._objects, snapshot, content)

    def _recorder(self, options: RecorderOptions) -> TorchRecorder:
        recorder = TorchRecorder(options)
        recorder.note_state(self._objects.modules, self._objects.optimizers)
        recorder.step.read_buffers = self._check.read_buffers
        return recorder

    def _may_train(self) -> bool:
        return Policy.has_trained or self._check.has_trained or bool(self._objects.optimizers)

    def _held_now(self) -> "weakref.WeakValueDictionary[int, torch.Tensor]":
        values = () if self._may_train() else (holder.get(key) for holder, key in self._variables)
        return weakref.WeakValueDictionary((id(x), x) for y in values for x in tensors_held_by(y))

    def _newly_held(self) -> list[torch.Tensor]:
        return [tensor for key, tensor in self._held_now().items() if key not in self._held]

    def _give_up(self, recorder: TorchRecorder) -> None:
        """Stops a live recording. On older releases it would run compiled code eagerly."""
        self.records_live = False
        recorder.stop()

    def _read(self, result: Any, given: list[Any]) -> Reading:
        check, saved_step = self._check, self._saved_step
        assert saved_step is not None
        if saved_step.outside_optimizer is None:
            has_loss = any(_is_loss(x) for _, x in tensors.named_tensors("", result))
            is_unfinished = (check.reading.trains or has_loss) and not self._updates
            self._stepped = set() if is_unfinished else None
        error = sys.exc_info()[1]
        has_raised = error is not None
        if error is not None:
            saved_step.note_error(error)
        if not self._may_train():
            check.suspect(self._newly_held())
        if not check.reading.trains and not check.tested:
            check.find_tested_loss(has_raised)
        reading = check.end(result, given, saved_step.snapshot.saved_version)
        if reading.learning_rate is None and reading.trains:
            reading.learning_rate = number_in(self._keras.rate())
        reading.trains |= has_raised and check.has_trained
        self._suspect_buffers = self._suspect_buffers or check.new_in_buffers
        if reading.is_tentative and not reading.has("state"):
            self._mask_sizes.note(check.infinities)
            if self._returns_masks and not self._mask_sizes.may_hide_failure:
                reading.faults = ()
        # NaN that is found after an update that was held back was there before the step.
        is_spoiled = check.was_state_spoiled and (saved_step.has_updated or check.updates_by_hand)
        saved_step.has_lost_state |= is_spoiled and saved_step.copied_at is None
        is_skipped = judge(reading) is Verdict.SKIPPED and not self._updates
        is_routine = reading.has_scaler and not reading.has("loss")
        if is_skipped and not is_routine and self._objects.nbytes <= _AFTER_SKIP_BYTES:
            self._copy_parameters()
        return reading

    def _must_hold(self, reading: Reading, is_late: bool = False) -> bool:
        """Asks the watcher whether to hold back the update, and notes which update that was."""
        assert self._saved_step is not None
        saved_step, holds = self._saved_step, True
        try:
            holds = self.listener.must_hold(reading, is_late)
        except StepAborted:
            if not self._is_outside:
                raise
            saved_step.held_at = self._updates
            self.listener.end()
        finally:
            saved_step.held_at = (
                self._updates if holds and saved_step.held_at is None else saved_step.held_at
            )
        return holds

    def _fails(self, optimizer: Any) -> bool:
        return judge(self._check.before_update(optimizer)) is Verdict.FAILED

    def _is_worth_a_copy(self, optimizer: Any) -> bool:
        check = self._check
        is_small = self._objects.nbytes <= _SMALL_BYTES
        is_risky = is_small or update_bounds.may_overflow(optimizer, check.reading.gradient_norm)
        return self.listener.wants_state(check.reading) or (check.is_update_unsafe and is_risky)

    def _copy_parameters(self) -> None:
        saved_step = self._saved_step
        if (
            saved_step is not None
            and saved_step.copied_at is None
            and self._options.may_copy_parameters
        ):
            saved_step.snapshot.add_parameters(self._objects)
            saved_step.copied_at = self._updates

    def _after_backward(self, computed: Sequence[tuple[Any, Any]] | None) -> None:
        objects, check = self._objects, self._check
        if not self._has_searched and self._reruns is None:
            self._has_searched = True
            self._register(
                [x for x, _ in computed] if computed else objects.find_trained(check.losses)
            )
        check.after_backward(computed)
        if check.updates_by_hand and self._reruns is None:
            is_bad = not (check.reading.gradient_norm or 0) < update_bounds.MAX_GRADIENT_NORM
            is_wanted = self.listener.wants_state(check.reading)
            if is_bad or is_wanted or check.has_faults or objects.nbytes <= _SMALL_BYTES:
                self._copy_parameters()

    def _register(self, items: list[Any]) -> None:
        """Adds parameters or an optimizer that `discover` missed, before their first update."""
        objects = self._objects
        known = len(objects.found)
        items = [
            x for x in items if id(x) not in objects.found and id(x) not in objects.parameter_ids
        ]
        if items and self._saved_step is not None:
            parameters = [x for item in items for x in optimized_by(item) or [item]]
            objects.add(items)
            objects.add_owners(parameters)
            self._discovered_late += list(objects.found.values())[known:]
            self._refresh()
            if self._saved_step.snapshot.has_parameters:
                self._saved_step.snapshot.add_parameters(objects)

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
        self._objects.refresh()
        self._check.schedule_state_check()
        if any(device.type == tensors.GPU for device in self._objects.devices):
            launch_checks.install()
        for module in self._objects.modules if self._python_state is not None else ():
            # Track the flags, and the floats that a program may anneal: a dropout rate, a momentum.
            changeable = [key for key, value in vars(module).items() if type(value) is float]
            changeable += [_SYNC_FLAG] if _SYNC_FLAG in vars(module) else []
            assert self._python_state is not None
            self._python_state.track(vars(module), ["training", *changeable])

    def _take_snapshot(self, is_full: bool, is_thorough: bool = False) -> Snapshot:
        named = [tensor for _, tensor in tensors.named_tensors("", self._options.state)]
        with internals.unrecorded():
            return Snapshot(self._objects, named, is_full, is_thorough)


def _is_loss(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 0 and value.requires_grad


class _FailedReading(PendingReading):
    """The check of a step after which the GPU cannot be read."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def read(self) -> Any:
        raise self._error
