"""Finds the steps of an unmodified program, for `nanhunt record`.

A traced function that updates variables can be run again, so it goes to a `Watcher`. Everything
else is logged as it runs. A logged step is complete once it has its gradients, or its optimizer's
update. It then stays open, since a hand-written update may follow, until the next step begins:

    x = next(iterator)         new data: closes and judges the last step
    with tf.GradientTape():    so does a new tape, which makes this a training step
    grad = tape.gradient(...)  the step is complete
    w.assign_sub(lr * grad)    still this step; a bad update closes it at once
"""

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import tensorflow as tf

from nanhunt.catch import exits
from nanhunt.catch.adapter import Adapter, StepCall
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.watcher import Watcher
from nanhunt.launch.session import Hook, Session
from nanhunt.messages import warn_unchecked
from nanhunt.step.recorder import RecorderOptions
from nanhunt.step.rule import Reading, Verdict, judge
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import op_hooks
from nanhunt.tensorflow.capture.eager import EagerLogger, Purpose, is_data
from nanhunt.tensorflow.capture.recorded_step import RecordedStep
from nanhunt.tensorflow.capture.recorder import TensorFlowRecorder
from nanhunt.tensorflow.capture.thread_state import internal_ops, role_in, thread, unlogged
from nanhunt.tensorflow.capture.updates import is_optimizer_file
from nanhunt.tensorflow.checks.check import Check
from nanhunt.tensorflow.checks.norms import has_nonfinite
from nanhunt.tensorflow.checks.resolver import FaultResolver
from nanhunt.tensorflow.checks.scalars import StepScalars, follow_keras
from nanhunt.tensorflow.checks.state import ModelState
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.errors import is_about_values, raised_for_value
from nanhunt.tensorflow.core.events import ConstantEvent, OpEvent
from nanhunt.tensorflow.core.graph_annotations import Differentiation
from nanhunt.tensorflow.core.op_kinds import writes_variable
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.core.traits import Subgraph, Traits, traits_of
from nanhunt.tensorflow.hooks import prepare
from nanhunt.tensorflow.internals import Function, Original, Tensor
from nanhunt.tensorflow.launch.unread_results import global_tensors, has_unread_fault
from nanhunt.tensorflow.sessions.variables import write_back

_SLICES = frozenset({"StridedSlice", "GatherV2", "Slice"})
# After this many gradients without an optimizer's update, assume that none will come.
_MAX_GRADIENTS_PER_UPDATE = 256
_OTHER_THREAD = (
    "nanhunt record follows only the thread that imported TensorFlow, and another computes "
    "gradients. Its steps are not checked. Run it without `nanhunt record`, under nanhunt.watch."
)


@dataclass
class _OpenStep:
    """What is known so far of the step that is being logged."""

    check: Check
    # What makes it a step: `training`, `element` or `call`. Each has its own count.
    kind: str | None = None
    gradients: int = 0
    is_complete: bool = False
    is_updating: bool = False
    has_run_session: bool = False
    prints: bool = False
    # The training's loss, if a session has fetched it in a run without gradients.
    losses: Sequence[Tensor] = ()
    # The identity of the step's first tensor. Older tensors have smaller ones.
    first_tensor: int | None = None
    error: Exception | None = None
    result: Any = None


class TensorFlowHook(EagerLogger, Hook):
    def __init__(self, session: Session, make_adapter: Callable[[WatchOptions], Adapter]) -> None:
        internals.names.require("record")
        prepare()
        super().__init__(RecordedStep(RecorderOptions()), Purpose.TRAINING)
        self._session, self._make_adapter = session, make_adapter
        self._state, self._resolver = ModelState(), FaultResolver()
        self._current = _OpenStep(Check(self._state, self._resolver))
        self._counts: Counter[str] = Counter()
        self._watcher: Watcher | None = None
        # The losses that sessions train on, and the last run that fetched one, if it was bad.
        self._losses: set[Any] = set()
        self._bad_loss: TensorFlowRecorder | None = None
        self._has_optimizer = self._has_gradients = self._has_unread_fault = False
        # Whether to drop the remaining writes of an update, because its step was undone.
        self._drops_update = False
        self._thread: int | None = threading.get_ident()
        self._open = contextlib.ExitStack()
        self._open.enter_context(self.opened())
        op_hooks.listeners.add(self)

    @property
    def scalars(self) -> StepScalars:
        return self._current.check.scalars

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        if thread.log is self:
            self._close()
        with unlogged():
            yield

    def finish(self) -> None:
        self._open.close()
        current, error = self._current, getattr(sys, "last_value", None)
        if current.error is None and raised_for_value(
            error, current.kind is not None and not current.is_complete
        ):
            current.error = error
        self._close(is_last=True)
        if (recorder := self._bad_loss) is not None:
            # The program fetched a bad loss and made no further step, so it stopped on that loss.
            reading = Reading(trains=True).adding("loss", "loss")
            self._session.judge(self._counts["training"], reading, lambda _: recorder, False)
        if self._has_unread_fault and not (self._trains or self._session.policy.is_undecided):
            self._session.warn_unseen_read("tensorflow")

    def will_write(self, handles: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        return

    def unseen_gradients(self) -> None:
        if self._thread not in (None, threading.get_ident()) and not self._session.is_suspended:
            self._thread = None
            warn_unchecked(_OTHER_THREAD, "tensorflow")

    def tape_begins(self) -> None:
        if not (internals.is_under_tape() or thread.replica) and self._has_ended():
            self._close()
        # Register the last check again, in case this is a forked child.
        exits.before_exit(self._session.finish)
        super().tape_begins()
        follow_keras()
        self._current.check.tape_begins()
        self._current.kind, self._current.is_complete, self._drops_update = "training", False, False

    def differentiated(self, found: Differentiation) -> None:
        super().differentiated(found)
        current = self._current
        with unlogged(), internals.tapes_stopped():
            self.step.guard(current.check.add_gradients, found)
        current.gradients += 1
        self._has_gradients = True
        waits = self._has_optimizer and current.gradients < _MAX_GRADIENTS_PER_UPDATE
        current.is_complete = not (waits or internals.is_under_tape())

    def constant(self, value: Any, tensor: Tensor, caller: FrameType) -> None:
        if is_data(value, tensor, caller):
            self._data_arrives()
        super().constant(value, tensor, caller)

    def fetched(self, tensor: Tensor) -> None:
        super().fetched(tensor)
        current = self._current
        if (
            current.first_tensor is not None
            and internals.identity_of(tensor) >= current.first_tensor
        ):
            current.check.add_fetched(tensor)
        if current.check.written and current.is_complete and has_nonfinite([tensor]):
            # The program may be reading a variable to save a checkpoint.
            self._close_if_nonfinite()

    def op(self, kind: str, attrs: Any, inputs: Sequence[Tensor], run: Original) -> Any:
        if kind.startswith("IteratorGetNext"):
            self._element_begins()
        elif kind.startswith("Save"):
            self._close_if_nonfinite()
        elif self.step.is_full and (self._current.kind != "training" or self._current.is_complete):
            self._close()
        try:
            outputs = super().op(kind, attrs, inputs, run)
        except internals.KERNEL_ERRORS as failure:
            self.raised(internals.public_error(failure))
            raise
        self._made(outputs)
        with unlogged():
            self.step.guard(self._current.check.after_op, kind, inputs, outputs)
            self.scalars.after_op(kind, inputs, outputs)
        event = self.step.waiting[-1] if self.step.waiting else None
        if writes_variable(kind) and isinstance(event, OpEvent) and not self.step.guard.failure:
            self._after_write(event)
        elif kind in _SLICES and self._slices_batch(inputs[0], outputs[0]):
            # Do not log the slice that cuts a batch from the data, so that reports number the
            # batch's rows.
            self.step.waiting.pop()
            self._data_arrives()
        return outputs

    def raised(self, error: Exception) -> None:
        if is_about_values(error):
            self._current.error = error
        elif isinstance(error, tf.errors.OutOfRangeError) and self._current.kind == "element":
            self._current.kind = None

    def replacement_for(self, function: Function, traits: Traits) -> Original | None:
        can_be_step = traits.has_gradients if traits.is_session else traits.writes_variables
        if not can_be_step or not self._is_step(traits):
            return None
        if internals.only_initialises(function) or not self._session.claim("tensorflow"):
            return None
        self._close()
        self._has_gradients |= traits.has_gradients
        self._bad_loss = None
        self._losses.update(function.losses() if traits.is_session else ())
        return lambda *inputs: self._run_watched(function, inputs)

    def call(self, function: Function, inputs: Sequence[Tensor], *args: Any) -> Any:
        traits = traits_of(function)
        if traits.is_session:
            return self._run_session(function, inputs, *args)
        is_step = self._is_step(traits) and traits.has_gradients
        is_inference = self._current.kind in (None, "call") and not (
            self._trains or self._counts["element"]
        )
        is_inference &= not traits.writes_variables and self._is_outermost
        if is_step or is_inference:
            if self._current.kind is not None:
                self._close()
            self._current.kind, self._current.is_complete = "training" if is_step else "call", True
            self._drops_update = False
        self.step.guard(self.scalars.before_call, function, traits, inputs)
        if is_step or is_inference:
            self.step.guard(self._current.check.before_call, function, traits, inputs, {})
        try:
            results = super().call(function, inputs, *args)
        except tf.errors.OpError as error:
            self.raised(error)
            raise
        self._made(results)
        current = self._current
        current.prints |= traits.prints and not traits.has_draws
        if is_step or is_inference:
            self._has_gradients |= is_step
            current.check.add_call(traits, results or ())
            current.result = results and internals.structured_results(function, results)
        elif traits.writes_variables:
            self.scalars.after_call(results or ())
            current.is_complete |= current.gradients > 0 and self._is_outermost
            written = (self._state.add(inputs[place]) for place in traits.written_positions)
            current.check.written.update(filter(None, written))
            if self._is_outermost:
                self._close_if_nonfinite()
        return results

    @property
    def _trains(self) -> bool:
        return self._has_gradients or self._has_optimizer or self._counts["training"] > 0

    @property
    def _is_outermost(self) -> bool:
        """Whether a step could begin here. Only the first replica begins one."""
        return (
            not (internals.is_under_tape() or thread.replica) and role_in(None).phase == "forward"
        )

    def _is_step(self, traits: Traits) -> bool:
        """Whether a function is a step. In a training, one without gradients is an update or a
        metric.
        """
        return self._is_outermost and (traits.has_gradients or not self._has_gradients)

    def _run_watched(self, function: Function, inputs: Sequence[Tensor]) -> Any:
        number = self._counts["training"]
        self._counts["training"] += 1
        with unlogged():
            if self._session.skips(number):
                return internals.call(function, *inputs)
            if self._watcher is None:
                self._watcher = self._session.watcher(self._make_adapter(self._session.options))
            return self._watcher.run(StepCall(internals.call, (function, *inputs)), number)

    def _run_session(self, run: Subgraph, inputs: Sequence[Tensor], *args: Any) -> Any:
        """Logs a run without gradients. Python gets all its results, so it is judged at once."""
        is_alone = self._is_outermost and (self._current.kind != "training" or self._has_ended())
        if is_alone:
            self._close()
            self._current.kind = None if self._trains else "call"
        check = self._current.check
        written = (self._state.add(inputs[place]) for place in run.traits.written_positions)
        check.written.update(filter(None, written))
        try:
            results = super().call(run, inputs, *args)
            self.step.guard(check.add_call, run.traits, results)
        except tf.errors.OpError as error:
            self.raised(error)
            raise
        finally:
            self._current.has_run_session = True
            self._current.losses = [x for key, x in run.losses().items() if key in self._losses]
            self._current.prints |= run.traits.prints and not run.traits.has_draws
            if is_alone:
                self._close()
        return results

    def _made(self, results: Sequence[Tensor] | None) -> None:
        if results and self._current.first_tensor is None:
            self._current.first_tensor = internals.identity_of(results[0])

    def _has_ended(self) -> bool:
        """Whether the step is complete, or will get no update because it was skipped or raised."""
        current = self._current
        with unlogged():
            return current.is_complete or (
                current.kind == "training" and bool(current.error or current.check.is_skipping())
            )

    def _data_arrives(self) -> None:
        if self._is_outermost and self._has_ended():
            self._close()

    def _close_if_nonfinite(self, keys: set[VariableKey] | None = None) -> None:
        keys = self._current.check.written if keys is None else keys
        with unlogged():
            contents = [self.step.tracker.contents(key) for key in keys]
            is_nonfinite = has_nonfinite(value for value in contents if value is not None)
        if is_nonfinite:
            self._close()

    def _element_begins(self) -> None:
        if self._current.kind == "training" or self._trains:
            self._data_arrives()
        else:
            self._close()
            self._current.kind = "element"

    def _slices_batch(self, whole: Tensor, part: Tensor) -> bool:
        current, (old, new) = self._current, (internals.shape_of(each) for each in (whole, part))
        if not self._is_outermost or (current.kind is not None and not self._has_ended()):
            return False
        if not old or len(old) != len(new) or old[1:] != new[1:] or old[0] <= new[0]:
            return False
        is_older = internals.identity_of(whole) < (current.first_tensor or 0)
        return is_older or (not self._counts and current.kind is None and not tensors.is_bad(part))

    def _after_write(self, event: OpEvent) -> None:
        current, tracker = self._current, self.step.tracker
        stack: Any = event.context.stack
        in_optimizer = any(map(is_optimizer_file, self.step.stacks.files(stack)))
        self._has_optimizer |= in_optimizer
        current.is_complete |= in_optimizer and current.gradients > 0
        is_faulty = False
        for position, (key, before) in event.variables.items():
            self._state.add(event.inputs[position])
            if before is None:
                tracker.initial[key] = event.written[position]
                continue
            with unlogged():
                is_trained = key in tensors.trained
                is_bad = (is_trained or self._drops_update) and has_nonfinite(event.inputs)
                if self._drops_update and (is_bad or is_trained or in_optimizer):
                    tensors.write_variable(event.inputs[position], before)
                    self._reset()
                else:
                    is_faulty |= current.check.before_write(key, is_bad)
        is_initialisation = any(access.before is None for access in event.variables.values())
        if is_faulty:
            self._close()
        elif not current.is_updating and not tensors.trained.isdisjoint(current.check.written):
            # A running statistic that has gone bad stops the update too.
            current.is_updating = True
            self._close_if_nonfinite(current.check.running_statistics)
        elif is_initialisation and not (
            current.kind or self._counts or current.check.has_candidates
        ):
            # What is built before the first step is starting state.
            self._reset()

    def _reset(self) -> None:
        old, self.step = self.step, RecordedStep(RecorderOptions(), self.step.stacks)
        self._current = _OpenStep(Check(self._state, self._resolver))
        # The latest constants are operands of the next op, so they move to the new step.
        while old.waiting and isinstance(old.waiting[-1], ConstantEvent):
            self.step.waiting.insert(0, old.waiting.pop())

    def _close(self, is_last: bool = False) -> None:
        step, current, session = self.step, self._current, self._session
        self._reset()
        if step.op_count and not (
            self._trains or self._has_unread_fault or current.check.has_candidates
        ):
            with internal_ops():
                self._has_unread_fault = bool(step.guard(has_unread_fault, step))
        if current.kind is None:
            # Ops between steps count towards the last step.
            number = max(self._counts["training"] - 1, 0)
            if not step.op_count:
                return
        else:
            number = self._counts[current.kind]
            self._counts[current.kind] += 1
        if not (
            current.kind or is_last or self._trains or current.error or current.check.has_candidates
        ):
            return
        if session.skips(number) or not session.claim("tensorflow", current.kind == "training"):
            return
        with internal_ops():
            try:
                self._judge(step, current, number, is_last)
            except Exception as problem:
                warn_unchecked(f"nanhunt could not record step {number}: {problem!r}")

    def _judge(self, step: RecordedStep, current: _OpenStep, number: int, is_last: bool) -> None:
        state, check, session = self._state, current.check, self._session
        step.end(current.error)
        step.counts_data = (
            current.kind == "element" or current.has_run_session
        ) and not self._trains
        recorder = TensorFlowRecorder(step)
        for handle in step.tracker.handles.values():
            state.add(handle)
        state.changing |= check.written
        state.describe_new_variables()
        held = global_tensors(current.first_tensor) if is_last and not self._trains else {}
        check.has_raised = is_last and exits.is_abrupt()
        step.error = step.error or (SystemExit() if check.has_raised else None)
        recorder.output("result", current.result)
        recorder.output("result", held)
        check.add_results(held)
        check.add_results(
            current.result, [x for e in step.waiting[:2] for x in getattr(e, "inputs", ())]
        )
        state.measurements.update(
            state.measure(check.written - state.measurements.keys(), step.tracker.initial)
        )
        check.add_state(state.measure(check.written | state.unmeasured, step.final))
        reading = check.reading()
        step.learning_rate = reading.learning_rate
        stops = session.options.on_failure == "raise"
        # Until the verdict is certain, the recording must leave the program's datasets alone.
        is_certain = judge(reading) is Verdict.FAILED and not reading.is_tentative
        step.failure_ends_training = stops and (is_certain or is_last)
        if current.prints and not (self._trains or reading.faults):
            # The check cannot see what a graph prints, so interpret the graph.
            reading = replace(reading, faults=recorder.reading().without("raised").faults)
        if reading.is_tentative:
            reading = self._resolver.resolve_tentative(reading, recorder.outcome(), is_later=False)
        if current.error is not None and not recorder.outcome().is_shape_error:
            reading = reading.adding("raised", type(current.error).__name__)
        if current.losses:
            self._bad_loss = recorder if has_nonfinite(current.losses) else None
        is_new = current.kind is not None or (is_last and not session.policy.log.checked)
        if not (is_new or reading.faults):
            return
        if reading.faults:
            step.offload_to_host()
            step.built()
        step.failure_ends_training = stops
        try:
            if session.judge(number, self._resolver.note(reading), lambda _: recorder, is_new):
                self._undo(step, check.written)
        except SystemExit:
            # So that a checkpoint that is saved on the way out holds no NaN.
            self._undo(step, check.written)
            raise

    def _undo(self, step: RecordedStep, written: set[VariableKey]) -> None:
        self._drops_update, self._resolver.has_pending_gradient = True, False
        self._state.unmeasured |= written
        for key in written:
            if (value := step.tracker.initial.get(key)) is not None:
                tensors.write_variable(step.tracker.handles[key], value)
        write_back(written)
