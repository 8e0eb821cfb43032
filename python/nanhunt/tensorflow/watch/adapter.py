"""Implements `nanhunt.catch.adapter.Adapter` for TensorFlow."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from nanhunt.catch.adapter import Adapter, Call, Held, PendingReading, Remembered
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.python_state import PythonState
from nanhunt.catch.reach import Reach
from nanhunt.step.guard import Guard
from nanhunt.step.recorder import Recorder, RecorderOptions, Writable
from nanhunt.step.rule import Reading
from nanhunt.tensorflow import datasets, devices, internals, observers, tensors
from nanhunt.tensorflow.eager import Purpose
from nanhunt.tensorflow.errors import may_refuse_shape, refuses_value
from nanhunt.tensorflow.hooks import check_hooks, prepare
from nanhunt.tensorflow.internals import Tensor
from nanhunt.tensorflow.notes import Differentiation
from nanhunt.tensorflow.origin import thread, unlogged
from nanhunt.tensorflow.recorder import TensorFlowRecorder
from nanhunt.tensorflow.sessions import runs
from nanhunt.tensorflow.sessions.variables import write_back
from nanhunt.tensorflow.step import Step
from nanhunt.tensorflow.tensors import VariableKey, bytes_of
from nanhunt.tensorflow.traits import FirstRun, Traits
from nanhunt.tensorflow.watch.check import Check
from nanhunt.tensorflow.watch.reviews import Reviews
from nanhunt.tensorflow.watch.state import Snapshot, State, holds_bad

# An eager step saves what it overwrites up to this much, and beyond that only small variables.
_MAX_SAVED_BYTES = 16 << 20
_SMALL_BYTES = 4096
_MAX_SMALL_CHANGES = 32
_MAX_TAKEN_BYTES = 1 << 30
# So much of a step's eager draws may stay on an accelerator.
_MAX_DRAWN_BYTES = 128 << 20
# To save a variable at all takes as long as to copy this much.
_BYTES_PER_VARIABLE = 512 << 10
_BEGUN = (
    "The model is too large to be copied in each step, and its update had begun. Some variables "
    "are as that left them. With snapshot_every=1 all are from before the step."
)


@dataclass
class _Past:
    """A step's call, and what it took from outside while it first ran."""

    call: Call
    # The small variables that the program changed just before it.
    changed: Snapshot = field(default_factory=Snapshot)
    taken: list[Any] = field(default_factory=list)
    calls: list[FirstRun] = field(default_factory=list)
    # How many eager writes a re-run makes, if the step was held.
    writes: int | None = None
    # Whether it did nothing but run sessions, so that its Python need not run again.
    has_only_runs: bool = False
    error: BaseException | None = None


class TensorFlowAdapter(Adapter):
    """It is also the `StepObserver` of the step that it watches, and a `Listener` between steps."""

    framework = "tensorflow"

    def __init__(self, function: Any, options: WatchOptions) -> None:
        internals.names.require("watch")
        prepare()
        self._options = options
        self._state, self._reviews, self._guard = State(), Reviews(), Guard()
        self._check = Check(self._state, self._reviews)
        self._past = _Past(Call(function))
        self._snapshot, self._reading = Snapshot(), Reading()
        # The snapshot that a re-run starts from, and the state to come back to after it.
        self._restored: Snapshot | None = None
        self._present: Snapshot | None = None
        # In a re-run: its step, and what is left of the step's `taken` and `calls`.
        self._again: tuple[_Past, Iterator[Any], Iterator[FirstRun]] | None = None
        # For each function since the snapshot: its handles, and the variables that it may write.
        self._met: dict[int, tuple[list[int], list[VariableKey]]] = {}
        # What was written since the last step. None stands for an iterator.
        self._written_outside: set[VariableKey | None] = set()
        self._is_graph = self._is_full = self._is_resumed = self._has_collectives = False
        self._has_sessions = self._is_left_unlogged = False
        self._writes = self._saved_bytes = self._taken_bytes = 0
        # Of the batches since the snapshot, and of this step's eager draws.
        self._batch_bytes = self._drawn_bytes = 0
        self._batch: list[Any] = []
        # Where the iterators stood before a step was undone.
        self._positions = Snapshot()
        observers.listeners.add(self)

    @property
    def can_rerun(self) -> bool:  # type: ignore[override]
        return not (self._has_collectives or self._snapshot.is_partial)

    def accepts(self, call: Call) -> bool:
        return not tf.inside_function() and thread.step is None and thread.log is None

    def is_graph(self, call: Call) -> bool:
        if self._past.has_only_runs or not tf.executing_eagerly():
            return True
        kinds = tf.types.experimental.PolymorphicFunction, tf.types.experimental.ConcreteFunction
        function = getattr(call.function, "__func__", call.function)
        return isinstance(function, kinds) and not tf.config.functions_run_eagerly()

    def discover(self, reach: Reach, python_state: PythonState) -> None:
        check_hooks()

    def bytes_to_copy(self, call: Call) -> int:
        written = self._written_outside
        if self._has_sessions or self._taken_bytes > _MAX_TAKEN_BYTES:
            return 0
        if len(written) > _MAX_SMALL_CHANGES or not all(map(self._is_small, written)):
            return 0
        return self._saved_bytes + _BYTES_PER_VARIABLE * len(self._snapshot.variables)

    def snapshot(self, call: Call, is_full: bool) -> Snapshot:
        """It fills as the step goes: what is about to be used is still as it was at the start."""
        self._is_full = is_full or self._options.on_failure == "continue"
        self._snapshot, self._saved_bytes, self._taken_bytes = Snapshot(), 0, 0
        self._batch_bytes = 0
        self._met.clear()
        self._written_outside = set()
        return self._snapshot

    def remember(self, call: Call) -> Remembered:
        self._is_graph = self._reviews.may_ask_again = self.is_graph(call)
        if self._batch_bytes > devices.SPARE_BYTES and devices.has_accelerator():
            self._move_last_batch(call)
        past = self._past = _Past(
            Call(call.function, _copied(call.args), _copied(dict(call.kwargs)))
        )
        written, self._written_outside = self._written_outside, set()
        for key in filter(None, written):
            if (handle := self._state.handles.get(key)) is not None:
                past.changed.add_variable(key, handle)
        self._again, self._drawn_bytes = None, 0
        nbytes = sum(map(_bytes_in, _leaves(call)))
        self._batch_bytes += nbytes
        return Remembered(past, nbytes)

    def begin(self, call: Call) -> None:
        self._check, self._writes = Check(self._state, self._reviews), 0
        if self._again is None:
            self._guard(self._measure_start)
        thread.step = self

    def invoke(self, call: Call) -> Any:
        try:
            return call.function(*call.args, **call.kwargs)
        except (Exception, SystemExit) as error:
            self._check.has_raised = True
            self._past.error = error if self._again is None else self._past.error
            self._check.is_refusal_unsure = may_refuse_shape(error) and refuses_value(error)
            raise
        finally:
            self._batch = _leaves(call)

    def end(self, result: Any) -> PendingReading:
        thread.step, check, state = None, self._check, self._state
        if self._guard.failure is not None:
            raise self._guard.failure
        if self._is_resumed:
            self._is_resumed = False
            return PendingReading(replace(self._reading, updates=True, is_inherited=True))
        if self._again is not None:
            return PendingReading()
        past, kinds = self._past, set(map(type, self._past.taken))
        is_mixed = tf.executing_eagerly() and (check.has_tape or self._writes)
        past.has_only_runs = kinds == {runs.SessionRun} and not is_mixed
        state.changing |= check.written
        state.describe_strangers()
        check.add_results(self.results_of(self._past.call, result), self._batch)
        check.add_state(state.measure(check.written | state.unmeasured))
        self._batch, self._reading = [], self._reviews.note(check.reading())
        if self._reading.faults and self._options.may_copy_parameters:
            # Its trace may be wanted when the program has long changed what the step only read.
            for key, handle in list(state.handles.items()):
                if key not in state.changing:
                    is_due = key in tensors.trained or state.describe(key).role == "optimizer"
                    self._snapshot.add_variable(key, handle, on_host=is_due)
        return PendingReading(self._reading)

    def read_state(self, call: Call | None) -> Reading:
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
        return refuses_value(error) and not self._check.is_refusal_unsure

    def review(self, reading: Reading, recorder: Recorder, is_later: bool) -> Reading:
        assert isinstance(recorder, TensorFlowRecorder)
        reading = self._reviews.review(reading, recorder.outcome(), is_later)
        self._reading = self._reading if is_later else reading
        return reading

    @contextlib.contextmanager
    def excursion(self, snapshot: Snapshot) -> Iterator[None]:
        present = self._state.snapshot()
        present.add_iterators_of(snapshot)
        self._present = present
        try:
            with unlogged(), _eager(), internals.same_eager_seeds():
                yield
        finally:
            present.restore()
            self._present = self._again = None

    def restore(self, snapshot: Snapshot) -> None:
        self._restored, self._positions = snapshot, Snapshot()
        if self._present is None:
            self._positions.add_iterators_of(snapshot)
        snapshot.restore()

    def recall(self, content: _Past) -> Call:
        self._again = content, iter(content.taken), iter(content.calls)
        content.changed.restore()
        if content.has_only_runs:
            return Call(runs.replay, (content.taken, content.error is not None))
        call = content.call
        return Call(call.function, _copied(call.args), _copied(call.kwargs))

    def skipped_result(self, call: Call, result: Any) -> Any:
        # An iterator goes on after the bad batch.
        self._positions.restore()
        write_back(self._state.changing)
        self._state.unmeasured |= self._state.changing
        self._reviews.is_update_owed = False
        return result

    def start_recording(self, call: Call, options: RecorderOptions) -> Recorder:
        purpose = Purpose.TRAINING if self._present is None else Purpose.RERUN
        self.records_live |= purpose is Purpose.TRAINING
        self._is_left_unlogged = False
        # The cheap options save nothing here, where all the work waits until the trace is wanted.
        step = Step(RecorderOptions(excuses_gradients=options.excuses_gradients))
        step.failure_ends_training = self._options.on_failure == "raise"
        if purpose is Purpose.RERUN and self._restored is not None and self._restored.lost:
            step.note(_BEGUN)
        step.tap.accesses(list(self._state.handles.values()))
        recorder = TensorFlowRecorder(step, purpose)
        for name, value in self.batch_of(call):
            recorder.input(name, value)
        recorder.start()
        return recorder

    def stop_recording(self, recorder: Recorder, result: Any, error: BaseException | None) -> None:
        thread.step = None
        self.records_live &= not self._is_left_unlogged
        recorder.stop(error)
        recorder.output(
            "result", self.results_of((self._again[0] if self._again else self._past).call, result)
        )

    def salvage(self, snapshot: Snapshot, content: _Past) -> Writable:
        step = Step(RecorderOptions())
        step.error = content.error
        step.tap.initial.update((key, value) for key, (_, value) in snapshot.variables.items())
        recorder = TensorFlowRecorder(step)
        for name, value in self.batch_of(content.call):
            for path, leaf in tensors.named_leaves(name, value):
                is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
                recorder.input(path, tf.constant(leaf) if is_numeric else leaf)
        return recorder

    def batch_of(self, call: Call) -> list[tuple[str, Any]]:
        try:
            return list(
                inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments.items()
            )
        except (TypeError, ValueError):
            return [("batch", call.args), *call.kwargs.items()]

    def results_of(self, call: Call, result: Any) -> Any:
        return result

    def will_write(self, handles: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        keys = self._state.known_among(handles)
        self._written_outside.update(keys)
        self._state.unmeasured.update(filter(None, keys))
        is_update = self._reviews.is_update_owed and not tensors.trained.isdisjoint(keys)
        # An update outside the step may take in the bad gradient that the step gave.
        if is_update and holds_bad(inputs) and self.listener.resume():
            self._is_resumed, self._reviews.is_update_owed = True, False
            self.listener.end()

    def unseen_gradients(self) -> None:
        return

    def before_write(self, inputs: Sequence[Tensor]) -> None:
        if self._again is not None:
            if self._writes == self._again[0].writes:
                raise Held
            self._writes += 1
            self._meet(inputs, is_written=True)
        elif reading := self._guard(self._before_first_write, inputs):
            try:
                self.listener.must_hold(reading)
            except Held:
                # A re-run has to show a NaN that is born in the update.
                self._past.writes = self._writes - self._check.has_bad_gradients
                raise

    def after_op(self, kind: str, inputs: Sequence[Tensor], result: Any) -> None:
        self._guard(self._check.after_op, kind, inputs, result)

    def before_call(self, traits: Traits, inputs: Sequence[Tensor]) -> FirstRun:
        if self._again is not None:
            self._meet([inputs[place] for place in traits.written_positions], is_written=True)
            self._meet(traits.handles(inputs), is_written=False)
            # A function's first call also ran one that initialised its variables.
            alike = (each for each in self._again[2] if each.consumes == traits.consumes)
            return next(alike, FirstRun(traits.calls, is_over=True))
        self._has_collectives |= traits.has_collectives
        self._has_sessions |= traits.is_session
        if traits.consumes and thread.log is not None:
            # To record it as it runs would take the place of its native run.
            self._is_left_unlogged, thread.log = True, None
        self._guard(self._before_first_call, traits, inputs)
        self._past.calls.append(self._take_ahead(traits, inputs))
        return self._past.calls[-1]

    def after_call(self, traits: Traits, results: Sequence[Tensor]) -> None:
        self._guard(self._check.add_call, traits, results)

    def tape_begins(self) -> None:
        self._check.tape_begins()

    def fetched(self, tensor: Tensor) -> None:
        self._guard(self._check.add_fetched, tensor, internals.shape_of(tensor) == ())

    def differentiated(self, found: Differentiation) -> None:
        with unlogged():
            self._guard(self._check.add_gradients, found)

    def take_once(self, kind: str, take: Callable[[], Any]) -> Any:
        if self._again is None:
            try:
                taken = take()
            except tf.errors.OpError as error:
                self._past.taken.append(error)
                raise
            is_draw = kind in observers.EAGER_DRAWS.values()
            self._drawn_bytes += bytes_of(taken) if is_draw else 0
            is_moved = is_draw and self._drawn_bytes > _MAX_DRAWN_BYTES
            self._past.taken.append(devices.on_host(taken) if is_moved else taken)
            return taken
        taken = next(self._again[1], None)
        if taken is None:
            return take()
        if isinstance(taken, tf.errors.OpError):
            raise taken
        if thread.log is not None and kind in observers.EAGER_DRAWS.values():
            thread.log.op(kind, (), [], lambda: [taken])
        return taken

    def _move_last_batch(self, call: Call) -> None:
        """To the host, but for what the next call is given too."""
        given, last = set(map(id, _leaves(call))), self._past.call

        def moved(leaf: Any) -> Any:
            is_numeric = isinstance(leaf, internals.EagerTensor) and tensors.type_of(leaf)
            return devices.on_host(leaf) if is_numeric and id(leaf) not in given else leaf

        last.args, last.kwargs = _mapped(moved, last.args), _mapped(moved, last.kwargs)

    def _is_small(self, key: VariableKey | None) -> bool:
        handle = None if key is None else self._state.handles.get(key)
        return (
            key is not None
            and handle is not None
            and self._state.size_of(key, handle) <= _SMALL_BYTES
        )

    def _measure_start(self) -> None:
        if self._state.unmeasured:
            keys, self._state.unmeasured = self._state.unmeasured, set()
            with unlogged():
                self._check.add_state(self._state.measure(keys), is_start=True)

    def _meet(self, handles: Sequence[Tensor], is_written: bool) -> None:
        """A re-run may come upon variables that are new to it."""
        for handle in handles if self._present is not None else ():
            if self._present is not None and (key := self._state.add(handle)) is not None:
                self._present.add_variable(key, handle, on_host=is_written)

    def _before_first_write(self, inputs: Sequence[Tensor]) -> Reading | None:
        """Saves what an eager op overwrites. Gives a reading if the op carries a fault along."""
        state, check, snapshot, is_faulty = self._state, self._check, self._snapshot, False
        self._writes += 1
        for handle in inputs:
            if internals.type_number(handle) != tensors.RESOURCE or not (key := state.add(handle)):
                continue
            if key not in state.measures:
                state.measures.update(state.measure([key]))
            size = 0 if key in snapshot.variables else state.size_of(key, handle)
            room = _MAX_SAVED_BYTES - self._saved_bytes if self._options.may_copy_parameters else 0
            is_saved = self._is_full or size <= max(room, _SMALL_BYTES) or check.has_findings
            is_bad = (key in tensors.trained or not is_saved) and holds_bad(inputs)
            if is_saved or is_bad:
                self._saved_bytes += size
                snapshot.add_variable(key, handle, self._saved_bytes > devices.SPARE_BYTES)
            else:
                snapshot.lost.add(key)
            is_faulty |= check.before_write(key, is_bad)
        return check.reading() if is_faulty else None

    def _before_first_call(self, traits: Traits, inputs: Sequence[Tensor]) -> None:
        identities = [internals.identity_of(inputs[place]) for place in traits.handle_positions]
        met = self._met.get(id(traits))
        if met is None or met[0] != identities:
            met = self._met[id(traits)] = identities, self._save_for(traits, inputs)
        self._check.written.update(met[1])

    def _take_ahead(self, traits: Traits, inputs: Sequence[Tensor]) -> FirstRun:
        """The function is given an iterator with just that element, and so is a re-run."""
        first = FirstRun(traits.calls, consumes=traits.consumes)
        for position, attrs in traits.single_takes.items():
            if not _is_taken_ahead(traits, inputs, position):
                continue
            try:
                element = datasets.take(inputs[position], attrs)
            except tf.errors.OpError:
                # A re-run would take the next one.
                self._snapshot.is_partial = True
                raise
            if element is not None:
                first.elements[position] = element
                self._taken_bytes += sum(bytes_of(x) for x in element if tensors.type_of(x))
        return first

    def _save_for(self, traits: Traits, inputs: Sequence[Tensor]) -> list[VariableKey]:
        """Gives the variables that the function may write."""
        state, snapshot, written = self._state, self._snapshot, []
        may_copy = self._options.may_copy_parameters or self._check.has_bad_gradients
        may_copy |= traits.is_session
        for position in traits.handle_positions:
            handle = inputs[position]
            if (key := state.add(handle)) is None:
                is_read = traits.consumes and "Iterator" in internals.describe_handle(handle)
                if is_read and not _is_taken_ahead(traits, inputs, position):
                    snapshot.is_partial = snapshot.is_partial or not snapshot.add_iterator(handle)
            elif traits.writes_variables and position in traits.written_positions:
                written.append(key)
                snapshot.is_partial |= not may_copy
                if may_copy and key not in snapshot.variables:
                    snapshot.add_variable(key, handle, on_host=True)
                    self._saved_bytes += state.size_of(key, handle)
            elif may_copy and self._is_graph and self._is_small(key):
                # The program may set it between steps, as it does a learning rate.
                snapshot.add_variable(key, handle)
        with unlogged():
            state.measures.update(state.measure(set(written) - state.measures.keys()))
        return written


def _is_taken_ahead(traits: Traits, inputs: Sequence[Tensor], position: int) -> bool:
    return position in traits.single_takes and "CPU" in inputs[position].device


def _eager() -> contextlib.AbstractContextManager[None]:
    """A step that is eager already keeps its strategy."""
    return contextlib.nullcontext() if tf.executing_eagerly() else internals.eagerly()


def _copied(value: Any) -> Any:
    """Tensors never change, but a loader may fill the same array again."""
    return _mapped(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, value)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def _leaves(call: Call) -> list[Any]:
    return [leaf for _, leaf in tensors.named_leaves("", (call.args, call.kwargs))]


def _bytes_in(leaf: Any) -> int:
    return bytes_of(leaf) if isinstance(leaf, internals.EagerTensor) else getattr(leaf, "nbytes", 0)
