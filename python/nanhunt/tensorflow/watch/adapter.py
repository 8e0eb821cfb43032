"""Implements `nanhunt.catch.adapter.Adapter` for TensorFlow."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nanhunt.catch.adapter import Adapter, PendingReading, SavedInputs, StepAborted, StepCall
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.python_state import PythonState
from nanhunt.catch.reachable import ReachableObjects
from nanhunt.step.guard import Guard
from nanhunt.step.recorder import Recorder, RecorderOptions, Writable
from nanhunt.step.rule import Reading, Verdict, judge
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import op_hooks
from nanhunt.tensorflow.capture.eager import Purpose
from nanhunt.tensorflow.capture.recorded_step import RecordedStep
from nanhunt.tensorflow.capture.recorder import TensorFlowRecorder
from nanhunt.tensorflow.capture.selftest import check_hooks
from nanhunt.tensorflow.capture.thread_state import thread, unlogged
from nanhunt.tensorflow.checks.check import Check
from nanhunt.tensorflow.checks.norms import has_nonfinite
from nanhunt.tensorflow.checks.resolver import FaultResolver
from nanhunt.tensorflow.checks.scalars import StepScalars, follow_keras
from nanhunt.tensorflow.checks.state import ModelState
from nanhunt.tensorflow.core import devices, tensors
from nanhunt.tensorflow.core.errors import may_be_shape_error, raised_for_value
from nanhunt.tensorflow.core.graph_annotations import Differentiation
from nanhunt.tensorflow.core.tensors import VariableKey, bytes_of
from nanhunt.tensorflow.core.traits import FirstRun, Traits
from nanhunt.tensorflow.hooks import prepare
from nanhunt.tensorflow.internals import Function, Tensor
from nanhunt.tensorflow.sessions import runs
from nanhunt.tensorflow.sessions.variables import write_back
from nanhunt.tensorflow.watch.saved_step import SavedStep, bytes_in, copy_of, leaves_of
from nanhunt.tensorflow.watch.snapshots import Snapshot, SnapshotBuilder, snapshot_of

_MAX_SMALL_CHANGES = 32
# How much of a step's eager random draws may stay on an accelerator.
_MAX_DRAWN_BYTES = 128 << 20
_PARTLY_UPDATED = (
    "The model is too large to be copied in each step, and its update had begun. Some variables "
    "are as that left them. With snapshot_every=1 all are from before the step."
)


class _Rerun(NamedTuple):
    """A step that is running again, with the results of its first run that it has yet to use."""

    step: SavedStep
    external_results: Iterator[Any]
    calls: Iterator[FirstRun]


class TensorFlowAdapter(Adapter):
    """It is also the hooks' `StepObserver` during its step, and a `Listener` between steps."""

    framework = "tensorflow"

    def __init__(self, function: Any, options: WatchOptions) -> None:
        internals.names.require("watch")
        prepare()
        self._options = options
        self._state, self._resolver, self._guard = ModelState(), FaultResolver(), Guard()
        self._check = Check(self._state, self._resolver)
        self.scalars: StepScalars = self._check.scalars
        self._snapshots = SnapshotBuilder(self._state, options.may_copy_parameters)
        self._saved = SavedStep(StepCall(function), self._snapshots.snapshot)
        self._reading = Reading()
        # The step that is being recorded.
        self._recorded: RecordedStep | None = None
        # The snapshot that a re-run starts from, and the state to come back to after it.
        self._restored: Snapshot | None = None
        self._state_to_resume: Snapshot | None = None
        self._rerun: _Rerun | None = None
        # The variables written since the last step. None stands for an iterator.
        self._written_outside: set[VariableKey | None] = set()
        self._is_graph = self._is_resumed = self._has_collectives = False
        self._has_sessions = self._is_left_unlogged = False
        self._writes = 0
        # The sizes of the batches since the snapshot, and of this step's eager random draws.
        self._batch_bytes = self._drawn_bytes = 0
        self._batch: list[Any] = []
        # Where the iterators stood before a step was undone.
        self._positions = Snapshot()
        op_hooks.listeners.add(self)

    @property
    def can_rerun(self) -> bool:  # type: ignore[override]
        snapshot = self._snapshots.snapshot
        if self._has_collectives or snapshot.is_partial:
            return False
        # A re-run moves a shuffled dataset on, so no training may follow it.
        is_last = judge(self._reading) is Verdict.FAILED and self._options.on_failure == "raise"
        return is_last or not tensors.trained or not snapshot.has_stateful_dataset()

    def accepts(self, call: StepCall) -> bool:
        return not tf.inside_function() and thread.observer is None and thread.log is None

    def is_graph(self, call: StepCall) -> bool:
        if self._saved.only_runs_sessions or not tf.executing_eagerly():
            return True
        kinds = tf.types.experimental.PolymorphicFunction, tf.types.experimental.ConcreteFunction
        function = getattr(call.function, "__func__", call.function)
        return isinstance(function, kinds) and not tf.config.functions_run_eagerly()

    def discover(self, reachable: ReachableObjects, python_state: PythonState) -> None:
        check_hooks()
        follow_keras()

    def bytes_to_copy(self, call: StepCall) -> int:
        written = self._written_outside
        if self._has_sessions or len(written) > _MAX_SMALL_CHANGES:
            return 0
        return self._snapshots.cost() if all(map(self._snapshots.is_small, written)) else 0

    def snapshot(self, call: StepCall, is_full: bool) -> Snapshot:
        is_full |= self._options.on_failure == "continue"
        self._snapshots = SnapshotBuilder(self._state, self._options.may_copy_parameters, is_full)
        self._batch_bytes, self._written_outside = 0, set()
        return self._snapshots.snapshot

    def save_inputs(self, call: StepCall) -> SavedInputs:
        self._is_graph = self._resolver.may_record_again = self.is_graph(call)
        if self._batch_bytes > devices.SPARE_BYTES and devices.has_accelerator():
            self._saved.move_batch_to_host(call)
        saved = self._saved = SavedStep(copy_of(call), self._snapshots.snapshot)
        written, self._written_outside = self._written_outside, set()
        for key in filter(None, written):
            if (handle := self._state.handles.get(key)) is not None:
                saved.changed.add_variable(key, handle)
        self._rerun, self._drawn_bytes = None, 0
        nbytes = bytes_in(call)
        self._batch_bytes += nbytes
        return SavedInputs(saved, nbytes)

    def begin(self, call: StepCall) -> None:
        self._check, self._writes = Check(self._state, self._resolver), 0
        self.scalars = self._check.scalars
        if self._rerun is None:
            self._guard(self._measure_start)
        thread.observer = self

    def invoke(self, call: StepCall) -> Any:
        try:
            return call.function(*call.args, **call.kwargs)
        except (Exception, SystemExit) as error:
            self._check.has_raised = True
            self._saved.error = error if self._rerun is None else self._saved.error
            self._check.has_ambiguous_error = may_be_shape_error(error) and raised_for_value(error)
            raise
        finally:
            self._batch = leaves_of(call)

    def end(self, result: Any) -> PendingReading:
        thread.observer, check, state = None, self._check, self._state
        if self._guard.failure is not None:
            raise self._guard.failure
        if self._is_resumed:
            self._is_resumed = False
            return PendingReading(replace(self._reading, updates=True, is_inherited=True))
        if self._rerun is not None:
            self._note_rate(self._rerun.step)
            return PendingReading()
        saved, kinds = self._saved, set(map(type, self._saved.external_results))
        is_mixed = tf.executing_eagerly() and (check.has_tape or self._writes)
        saved.only_runs_sessions = kinds == {runs.SessionRun} and not is_mixed
        state.changing |= check.written
        state.describe_new_variables()
        check.add_results(self.results_of(self._saved.call, result), self._batch)
        check.add_state(state.measure(check.written | state.unmeasured))
        self._batch, self._reading = [], self._resolver.note(check.reading())
        self._reading.batch_bytes = saved.element_bytes() or None
        saved.learning_rate = self._reading.learning_rate
        self._note_rate(saved)
        if self._reading.faults and self._options.may_copy_parameters:
            # The trace may be written much later, so also save the variables that the step only
            # read.
            for key, handle in list(state.handles.items()):
                if key not in state.changing:
                    is_due = key in tensors.trained or state.describe(key).role == "optimizer"
                    saved.snapshot.add_variable(key, handle, on_host=is_due)
        return PendingReading(self._reading)

    def read_state(self, call: StepCall | None) -> Reading:
        state = self._state
        failed = {fault["name"] for fault in self._reading.faults if fault["kind"] == "state"}
        faults = [
            {"kind": "state", "name": name}
            for key, (_, counts) in state.measure(list(state.handles)).items()
            for name in [f"new.{state.describe(key).name}"]
            if counts and ((counts.nan and state.is_trained(key)) or name in failed)
        ]
        return Reading(faults)

    def is_failure(self, error: Exception) -> bool:
        return raised_for_value(error) and not self._check.has_ambiguous_error

    def resolve_tentative(self, reading: Reading, recorder: Recorder, is_later: bool) -> Reading:
        assert isinstance(recorder, TensorFlowRecorder)
        reading = self._resolver.resolve_tentative(reading, recorder.outcome(), is_later)
        self._reading = self._reading if is_later else reading
        return reading

    @contextlib.contextmanager
    def preserving_state(self, snapshot: Snapshot) -> Iterator[None]:
        current = snapshot_of(self._state)
        current.add_iterators_of(snapshot)
        self._state_to_resume = current
        try:
            with unlogged(), _eager(), internals.same_eager_seeds():
                yield
        finally:
            current.restore()
            self._state_to_resume = self._rerun = None

    def restore(self, snapshot: Snapshot) -> None:
        self._restored, self._positions = snapshot, Snapshot()
        if self._state_to_resume is None:
            self._positions.add_iterators_of(snapshot)
        snapshot.restore()

    def load_inputs(self, content: SavedStep) -> StepCall:
        self._rerun = _Rerun(content, iter(content.external_results), iter(content.calls))
        content.changed.restore()
        if content.only_runs_sessions:
            return StepCall(runs.replay, (content.external_results, content.error is not None))
        return copy_of(content.call)

    def state_bytes(self) -> int:
        state = self._state
        return sum(state.size_of(key, handle) for key, handle in list(state.handles.items()))

    def can_rewind(self, content: SavedStep) -> bool:
        return not (content.snapshot.overwritten or content.snapshot.has_stateful_dataset())

    def skipped_result(self, call: StepCall, result: Any) -> Any:
        # Iterators are not wound back, so that the training continues after the bad batch.
        self._positions.restore()
        write_back(self._state.changing)
        self._state.unmeasured |= self._state.changing
        self._resolver.has_pending_gradient = False
        return result

    def start_recording(self, call: StepCall, options: RecorderOptions) -> Recorder:
        purpose = Purpose.TRAINING if self._state_to_resume is None else Purpose.RERUN
        self.records_live |= purpose is Purpose.TRAINING
        self._is_left_unlogged = False
        # The options for a cheap recording are ignored, since lowering is deferred anyway.
        step = self._recorded = RecordedStep(
            RecorderOptions(excuses_gradients=options.excuses_gradients)
        )
        step.failure_ends_training = self._options.on_failure == "raise"
        if purpose is Purpose.RERUN and self._restored is not None and self._restored.overwritten:
            step.note(_PARTLY_UPDATED)
        step.tracker.accesses(list(self._state.handles.values()))
        recorder = TensorFlowRecorder(step, purpose)
        for name, value in self.batch_of(call):
            recorder.input(name, value)
        recorder.start()
        return recorder

    def stop_recording(self, recorder: Recorder, result: Any, error: BaseException | None) -> None:
        thread.observer = None
        self.records_live &= not self._is_left_unlogged
        recorder.stop(error)
        recorder.output(
            "result",
            self.results_of((self._rerun.step if self._rerun else self._saved).call, result),
        )

    def batch_only_trace(self, snapshot: Snapshot, content: SavedStep) -> Writable:
        step = RecordedStep(RecorderOptions())
        step.error, step.learning_rate = content.error, content.learning_rate
        step.tracker.initial.update((key, value) for key, (_, value) in snapshot.variables.items())
        recorder = TensorFlowRecorder(step)
        for name, value in self.batch_of(content.call):
            for path, leaf in tensors.named_leaves(name, value):
                is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
                recorder.input(path, tf.constant(leaf) if is_numeric else leaf)
        return recorder

    def batch_of(self, call: StepCall) -> list[tuple[str, Any]]:
        try:
            return list(
                inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments.items()
            )
        except (TypeError, ValueError):
            return [("batch", call.args), *call.kwargs.items()]

    def results_of(self, call: StepCall, result: Any) -> Any:
        return result

    def will_write(self, handles: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        keys = self._state.known_among(handles)
        self._written_outside.update(keys)
        self._state.unmeasured.update(filter(None, keys))
        is_update = self._resolver.has_pending_gradient and not tensors.trained.isdisjoint(keys)
        # An update outside the step may take in the bad gradient that the step gave.
        if is_update and has_nonfinite(inputs) and self.listener.resume():
            self._is_resumed, self._resolver.has_pending_gradient = True, False
            self.listener.end()

    def unseen_gradients(self) -> None:
        return

    def before_write(self, inputs: Sequence[Tensor]) -> None:
        if self._rerun is not None:
            if self._writes == self._rerun.step.writes:
                raise StepAborted
            self._writes += 1
            self._preserve(inputs, is_written=True)
        elif reading := self._guard(self._save_and_check_write, inputs):
            try:
                self.listener.must_hold(reading)
            except StepAborted:
                # If the gradients are finite the NaN is born in this write, so a re-run must
                # include it.
                self._saved.writes = self._writes - self._check.has_bad_gradients
                raise

    def after_op(self, kind: str, inputs: Sequence[Tensor], result: Any) -> None:
        self._guard(self._check.after_op, kind, inputs, result)

    def before_call(self, function: Function, traits: Traits, inputs: Sequence[Tensor]) -> FirstRun:
        if self._rerun is not None:
            self._preserve([inputs[place] for place in traits.written_positions], is_written=True)
            self._preserve(traits.handles(inputs), is_written=False)
            # Skip the extra call with which a tf.function first initialised its variables.
            alike = (
                each for each in self._rerun.calls if each.consumes_input == traits.consumes_input
            )
            return next(alike, FirstRun(traits.calls, has_run=True))
        self._has_collectives |= traits.has_collectives
        self._has_sessions |= traits.is_session
        if traits.consumes_input and thread.log is not None:
            # Logging would mean interpreting the function in place of running it, so stop logging.
            self._is_left_unlogged, thread.log = True, None
        self._guard(self._snapshots.before_call, traits, inputs, self._check, self._is_graph)
        self._guard(self.scalars.before_call, function, traits, inputs)
        first = self._snapshots.prefetch_elements(traits, inputs)
        self._saved.calls.append(first)
        self._guard(self._check.before_call, function, traits, inputs, first.elements)
        return first

    def after_call(self, traits: Traits, results: Sequence[Tensor]) -> None:
        self._guard(self._check.add_call, traits, results)

    def tape_begins(self) -> None:
        self._check.tape_begins()

    def fetched(self, tensor: Tensor) -> None:
        self._guard(self._check.add_fetched, tensor, internals.shape_of(tensor) == ())

    def differentiated(self, found: Differentiation) -> None:
        with unlogged():
            self._guard(self._check.add_gradients, found)

    def has_all_elements(self) -> bool:
        return self._rerun is not None and self._rerun.step.has_all_elements

    def run_once(self, kind: str, take: Callable[[], Any]) -> Any:
        if self._rerun is None:
            try:
                taken = take()
            except tf.errors.OpError as error:
                self._saved.external_results.append(error)
                raise
            self._saved.elements += [taken] * (kind == "IteratorGetNext")
            is_draw = kind in op_hooks.EAGER_DRAWS.values()
            self._drawn_bytes += bytes_of(taken) if is_draw else 0
            is_moved = is_draw and self._drawn_bytes > _MAX_DRAWN_BYTES
            self._saved.external_results.append(devices.on_host(taken) if is_moved else taken)
            return taken
        taken = next(self._rerun.external_results, None)
        if taken is None:
            return take()
        if isinstance(taken, tf.errors.OpError):
            raise taken
        if thread.log is not None and kind in op_hooks.EAGER_DRAWS.values():
            thread.log.op(kind, (), [], lambda: [taken])
        return taken

    def _measure_start(self) -> None:
        if self._state.unmeasured:
            keys, self._state.unmeasured = self._state.unmeasured, set()
            with unlogged():
                self._check.add_state(self._state.measure(keys), is_start=True)

    def _preserve(self, handles: Sequence[Tensor], is_written: bool) -> None:
        """Saves variables that a re-run meets for the first time, so that they can be restored."""
        for handle in handles if self._state_to_resume is not None else ():
            if self._state_to_resume is not None and (key := self._state.add(handle)) is not None:
                self._state_to_resume.add_variable(key, handle, on_host=is_written)

    def _save_and_check_write(self, inputs: Sequence[Tensor]) -> Reading | None:
        """Returns the step's reading if the write would carry a fault into a parameter."""
        self._writes += 1
        is_faulty = self._snapshots.before_write(inputs, self._check, self._is_spike)
        return self._check.reading() if is_faulty else None

    def _is_spike(self) -> bool:
        batch_bytes = self._saved.element_bytes() or None
        return self.listener.wants_state(
            replace(self._check.reading_before_update(), batch_bytes=batch_bytes)
        )

    def _note_rate(self, saved: SavedStep) -> None:
        recorded, self._recorded = self._recorded, None
        if recorded is not None:
            recorded.learning_rate = saved.learning_rate


def _eager() -> contextlib.AbstractContextManager[None]:
    """Switches to eager mode only if needed, since switching drops the distribution strategy."""
    return contextlib.nullcontext() if tf.executing_eagerly() else internals.eagerly()
