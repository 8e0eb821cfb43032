"""Implements `nanhunt.catch.adapter.Adapter` for TensorFlow."""

import contextlib
import inspect
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from nanhunt.catch.adapter import Adapter, Call, Probe, Remembered
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.python_state import PythonState
from nanhunt.catch.reach import Reach
from nanhunt.step.guard import Guard
from nanhunt.step.recorder import Recorder, RecorderOptions, Writable
from nanhunt.tensorflow import internals, names, observers, tensors
from nanhunt.tensorflow.eager import Purpose
from nanhunt.tensorflow.hooks import check_hooks, prepare
from nanhunt.tensorflow.internals import Tensor
from nanhunt.tensorflow.notes import Differentiation
from nanhunt.tensorflow.origin import thread, unlogged
from nanhunt.tensorflow.recorder import TensorFlowRecorder
from nanhunt.tensorflow.step import Step
from nanhunt.tensorflow.tensors import VariableKey
from nanhunt.tensorflow.traits import Traits
from nanhunt.tensorflow.watch.check import Check, Tolerance
from nanhunt.tensorflow.watch.state import Snapshot, State


@dataclass
class _Past:
    """A step's call, and what it took from outside while it first ran."""

    call: Call
    # The small variables that the program changed just before it.
    changed: Snapshot = field(default_factory=Snapshot)
    taken: list[Any] = field(default_factory=list)
    earlier_calls: list[int] = field(default_factory=list)


class TensorFlowAdapter(Adapter):
    """It is also the `StepObserver` of the step that it watches, and a `WriteListener`."""

    records_live = True

    def __init__(self, function: Any, options: WatchOptions) -> None:
        internals.names.require("watch")
        prepare()
        self._options = options
        self._state = State()
        self._tolerance = Tolerance()
        self._check = Check(self._tolerance)
        self._guard = Guard()
        self._snapshot = Snapshot()
        # During an excursion, the state to come back to.
        self._present: Snapshot | None = None
        self._past = _Past(Call(function))
        # In a re-run, what is left of the step's `taken` and `earlier_calls`.
        self._again: tuple[Iterator[Any], Iterator[int]] | None = None
        self._met: dict[int, list[Tensor]] = {}
        self._is_running = self._is_thorough = False
        # What was written since the last step. None stands for an iterator.
        self._written_outside: set[VariableKey | None] = set()
        self._changed = Snapshot()
        self._has_written = self._has_seeded_draws = self._has_collectives = False
        # What it takes to keep a step, as last measured.
        self._step_bytes = 0
        self._loss_scale = 0.0
        self._hidden_seconds = 0.0
        observers.listeners.add(self)

    @property
    def can_rerun(self) -> bool:  # type: ignore[override]
        has_state = (
            self._options.copies_parameters or self._snapshot.variables or not self._has_written
        )
        return bool(has_state) and not (self._has_collectives or self._snapshot.is_partial)

    def accepts(self, call: Call) -> bool:
        if not internals.runs_eagerly():
            # The first call of `Session.run` says so.
            return False
        return tf.executing_eagerly() and thread.step is None and thread.log is None

    def discover(self, reach: Reach, python_state: PythonState) -> None:
        check_hooks()
        self._state.add_objects(reach.objects)
        scalers = names.keras_classes("mixed_precision.LossScaleOptimizer")
        self._tolerance.gradients |= bool(reach.instances(scalers))

    def disturbed(self, call: Call) -> bool:
        if not self._written_outside:
            return False
        written, self._written_outside = self._written_outside, set()
        changed = self._state.small_snapshot(list(written))
        # Bad values must not pass for a step's doing.
        if changed is None or any(tensors.is_bad(value) for _, value in changed.variables.values()):
            return True
        self._changed = changed
        return False

    def snapshot(self, call: Call, recycled: Any) -> Snapshot:
        if recycled is not None:
            recycled.variables.clear()
        self._met.clear()
        self._snapshot = self._state.snapshot() if self._options.copies_parameters else Snapshot()
        return self._snapshot

    def remember(self, call: Call) -> Remembered:
        args, kwargs = _copied(call.args), _copied(dict(call.kwargs))
        self._past = _Past(Call(call.function, args, kwargs), self._changed)
        self._changed, self._again = Snapshot(), None
        return Remembered(self._past, self._step_bytes)

    def begin(self, call: Call, thorough: bool) -> None:
        self._check = Check(self._tolerance)
        self._is_running, self._is_thorough, self._hidden_seconds = True, thorough, 0.0
        thread.step = self

    def end(self, result: Any, thorough: bool) -> Probe:
        thread.step, self._is_running = None, False
        if self._guard.failure is not None:
            raise self._guard.failure
        # Where a step changes nothing, what it returns is all that there is to check.
        if thorough or not (self._state.changing and self._check.add_scalars(result)):
            past = self._past
            self._step_bytes = _bytes_in((past.call.args, past.call.kwargs, past.taken))
            with internals.untaped():
                self._check.add_results(result)
                if thorough:
                    self._add_state(self._check)
        reading = self._check.reading()
        if (scale := reading.loss_scale) is not None:
            # The gradients of a compiled step are out of sight, but a scale falls only for them.
            if scale < self._loss_scale and reading.symptom is None:
                reading = replace(reading, doubtful_gradients=True)
            self._loss_scale = scale
        probe = Probe(reading)
        probe.hidden_seconds = self._hidden_seconds
        return probe

    def state_is_bad(self, call: Call | None) -> bool:
        check = Check(self._tolerance)
        with unlogged(), internals.untaped():
            self._add_state(check)
        return check.reading().bad_state

    def is_failure(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.InvalidArgumentError)

    @contextlib.contextmanager
    def excursion(self) -> Iterator[None]:
        present = self._present = self._state.snapshot()
        for handle, _ in self._snapshot.iterators.values():
            present.add_iterator(handle)
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_present", None)
            undo.callback(present.restore)
            undo.enter_context(unlogged())
            undo.enter_context(internals.same_eager_seeds())
            if self._has_seeded_draws:
                undo.enter_context(internals.separate_kernels())
            yield

    def restore(self, snapshot: Snapshot) -> None:
        snapshot.restore()

    def recall(self, content: _Past) -> Call:
        self._again = iter(content.taken), iter(content.earlier_calls)
        content.changed.restore()
        call = content.call
        return Call(call.function, _copied(call.args), _copied(call.kwargs))

    def start_recording(self, call: Call, options: RecorderOptions) -> Recorder:
        purpose = Purpose.TRAINING if self._present is None else Purpose.RERUN
        # The cheap options save nothing here, where all the work waits until the trace is wanted.
        step = Step(RecorderOptions(excuses_gradients=options.excuses_gradients))
        step.failure_ends_training = self._options.on_failure == "raise"
        step.tap.accesses(list(self._state.handles.values()))
        recorder = TensorFlowRecorder(step, purpose)
        for name, value in self.batch_of(call):
            recorder.input(name, value)
        recorder.start()
        return recorder

    def stop_recording(self, recorder: Recorder, result: Any, error: BaseException | None) -> None:
        thread.step = None
        recorder.stop(error)
        recorder.output("result", result)

    def recording_altered(self, recorder: Recorder) -> bool:
        return isinstance(recorder, TensorFlowRecorder) and recorder.step.was_interpreted

    def excuses(self, recorder: Recorder) -> bool:
        check = self._check
        self._tolerance.gradients |= check.bad_gradients
        self._tolerance.results.update(check.bad_results)
        return check.bad_gradients or bool(check.bad_results)

    def salvage(self, snapshot: Snapshot, content: _Past) -> Writable:
        step = Step(RecorderOptions())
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

    def written(self, handles: Sequence[Tensor]) -> None:
        if not (self._is_running and thread.step is self):
            self._written_outside.update(self._state.known_among(handles))

    def before_write(self, handle: Tensor) -> None:
        self._has_written = True
        self._guard(self._meet, [handle], True, False)

    def before_call(self, traits: Traits, inputs: Sequence[Tensor]) -> int:
        self._has_written |= traits.writes_variables
        self._has_seeded_draws |= traits.has_seeded_draws
        self._has_collectives |= traits.has_collectives
        handles, met = traits.handles(inputs), self._met.get(id(traits), ())
        if list(map(id, handles)) != list(map(id, met)):
            self._met[id(traits)] = handles
            self._guard(self._meet, handles, traits.writes_variables, traits.consumes)
        if self._again is not None:
            return next(self._again[1], traits.calls)
        self._past.earlier_calls.append(traits.calls)
        traits.calls += 1
        return traits.calls - 1

    def differentiated(self, found: Differentiation) -> None:
        began = time.perf_counter()
        with unlogged(), internals.untaped():
            self._guard(self._add_gradients, found)
        self._hidden_seconds += time.perf_counter() - began

    def take_once(self, kind: str, take: Callable[[], Any]) -> Any:
        if self._again is None:
            self._past.taken.append(take())
            return self._past.taken[-1]
        taken = next(self._again[0], None)
        if taken is None:
            return take()
        if thread.log is not None and kind in observers.EAGER_DRAWS.values():
            thread.log.op(kind, (), [], lambda: [taken])
        return taken

    def _meet(self, handles: Sequence[Tensor], writes: bool, consumes: bool) -> None:
        """What the step is about to use for the first time is still as it was at the snapshot."""
        snapshots = [self._snapshot] if self._options.copies_parameters else []
        snapshots += [] if self._present is None else [self._present]
        for handle in handles:
            key = self._state.add(handle)
            if key is not None and writes:
                self._state.changing.add(key)
            for snapshot in snapshots:
                if key is not None:
                    snapshot.add_variable(key, handle)
                elif consumes and "Iterator" in internals.describe_handle(handle):
                    snapshot.add_iterator(handle)

    def _add_gradients(self, found: Differentiation) -> None:
        self._meet(found.sources, writes=False, consumes=False)
        has_no_copy = not self._options.copies_parameters
        self._check.add_gradients(found, self._is_thorough or has_no_copy)
        if has_no_copy and self._check.has_symptom and self._present is None:
            # The update is still to come, so this is the last chance.
            self._snapshot.variables = self._state.snapshot().variables

    def _add_state(self, check: Check) -> None:
        self._state.describe_strangers()
        check.add_state(self._state.contents(), self._state.described, self._at_snapshot)

    def _at_snapshot(self, key: VariableKey) -> Tensor | None:
        return self._snapshot.variables.get(key, (None, None))[1]


def _copied(value: Any) -> Any:
    """Tensors never change, but a loader may fill the same array again."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value


def _bytes_in(value: Any) -> int:
    total = 0
    for _, leaf in tensors.named_leaves("", value):
        if isinstance(leaf, np.ndarray):
            total += leaf.nbytes
        elif isinstance(leaf, internals.EagerTensor):
            total += math.prod(internals.shape_of(leaf)) * leaf.dtype.size
    return total
