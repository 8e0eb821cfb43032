"""Runs the steps of a function or a trainer, checks them, and hands them to the policy."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nanhunt import runlog
from nanhunt.catch import exits
from nanhunt.catch.adapter import Adapter, PendingReading, StepAborted, StepCall
from nanhunt.catch.failure import Failure, NonFiniteError, report
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.policy import CheckedStep, Policy
from nanhunt.catch.python_state import PythonState, SavedPython
from nanhunt.catch.reachable import ReachableObjects
from nanhunt.catch.rerun import (
    BAD_STEP,
    SPIKE,
    PastStep,
    batch_only_trace,
    recording_of,
    rerun,
    rewind,
    symptom_shown,
)
from nanhunt.catch.sandbox import replaying
from nanhunt.catch.spike_detector import Spike
from nanhunt.messages import warn, warn_unchecked
from nanhunt.step.recorder import CHEAP, Recorder, RecorderOptions
from nanhunt.step.rule import Reading, Verdict

Report = Callable[[Failure, WatchOptions, bool], None]

# A graph that overwrites its state gets a snapshot once per this many bytes' worth of steps: every
# 100 steps for 100 MB of state.
_COPIED_BYTES_PER_STEP = 1 << 20
# The limits on the calls and batches that are kept since a snapshot, for a re-run.
_MAX_CALLS = 256
_MAX_BATCH_BYTES = 1 << 30


class Watcher:
    """`run` makes a step. A trainer that runs the step itself calls `begin` and `end` around it,
    and gives `begin` a call that would do the same again.
    """

    def __init__(
        self, adapter: Adapter, options: WatchOptions, name: str = "step", report: Report = report
    ) -> None:
        self.adapter, adapter.listener = adapter, self
        self.next_step = options.first_step
        self.policy = Policy(options, adapter.framework, name)
        if self.policy.spikes is not None:
            self.policy.spikes.state_bytes = adapter.state_bytes
        self._options = options
        self._report = report
        self._python_state: PythonState | None = None
        self._steps_run = self._next_discovery = 0
        self._since_snapshot = self._batch_bytes = 0
        self._last: PastStep | None = None
        self._last_kept: int | None = None
        self._is_open = self._is_resumed = False
        # The last step's check, while the device is still computing it.
        self._pending: tuple[PastStep, PendingReading] | None = None
        # A step of Python with a tentative reading. The next step's recording settles it, or at
        # exit a re-run.
        self._tentative: tuple[PastStep, Reading] | None = None
        # The failure whose NaN is still in the state. Until that is gone, steps are not checked.
        self._poisoned_by: Failure | None = None
        self._always_records = self._is_broken = False

    def run(self, call: StepCall, step: int | None = None) -> Any:
        if self._is_open or replaying() or not self.adapter.accepts(call):
            return call.function(*call.args, **call.kwargs)
        self.begin(call, step)
        result = None
        try:
            result = self.adapter.invoke(call)
        except StepAborted:
            pass
        except BaseException as error:
            self.end(error=error)
            raise
        return self.end(result)

    def begin(self, call: StepCall, step: int | None = None) -> None:
        number = self.next_step if step is None else step
        if self._poisoned_by is not None and not self._guarded(self._is_poisoned, call):
            self._poisoned_by = None
        if self._poisoned_by is None:
            self._guarded(self._open_step, call, number)
        elif self._options.on_failure == "raise":
            self._report(self._poisoned_by, self._options, True)
        self.next_step = number + 1

    def must_hold(self, reading: Reading, is_late: bool = False) -> bool:
        holds = self._fails(reading) if is_late else self._holds(reading)
        if holds and self._options.on_failure == "raise":
            raise StepAborted
        return holds

    def wants_state(self, reading: Reading) -> bool:
        spikes, step = self.policy.spikes, self._last
        if spikes is None or step is None:
            return False
        reading.batch_bytes = reading.batch_bytes or step.batch_bytes or None
        return spikes.wants(step.number, reading)

    def resume(self) -> bool:
        if self._last is None or self._is_open or self._is_broken or self._poisoned_by:
            return False
        self._is_open = self._is_resumed = True
        return True

    def end(self, result: Any = None, error: BaseException | None = None) -> Any:
        """Gives what the step should return. The caller raises `error` again."""
        if not self._is_open:
            return result
        self._is_open = False
        if isinstance(error, SystemExit):
            exits.note_exit(error.code)
        try:
            failure, result = self._guarded(self._close_step, result, error) or (None, result)
        except BaseException:
            self.adapter.release_result(None)
            raise
        raises = failure is not None and self._options.on_failure == "raise"
        result = self.adapter.release_result(None if raises else result)
        if failure is not None:
            self._report(failure, self._options, error is None)
        return result

    def flush(self) -> None:
        """Waits for the pending check, as before a trainer's checkpoint."""
        self._report_if_any(self._guarded(self._judge_pending), may_raise=True)

    def note_evaluation(self, metrics: Mapping[str, Any]) -> None:
        """For the results of a trainer's evaluation, which runs outside the steps."""
        self._guarded(self._judge_metrics, metrics)

    def check(self, is_exiting: bool = False) -> None:
        """Checks all state, and decides all that can be decided now."""
        if not self._is_open:
            self._report_if_any(self._guarded(self._conclude, is_exiting), may_raise=not is_exiting)

    def close(self) -> None:
        self._is_open = False
        self.check(is_exiting=True)
        self._last = None

    def retire(self) -> None:
        """No step will follow. Drops the model, unless something is left to decide at exit."""
        reading = self._pending and self._guarded(self._pending[1].read)
        if reading and reading.faults:
            return
        self._guarded(self._judge_pending)
        if not (self._tentative or self.policy.is_undecided):
            exits.cancel(self.close)
            self._last = None

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return None if self._is_broken else work(*args)
        except Exception as problem:
            self._is_broken, self._last = True, None
            runlog.log_for(str(self._options.path))
            warn_unchecked(f"nanhunt has stopped watching, and the training goes on: {problem!r}")
            return None

    def _report_if_any(self, failure: Failure | None, may_raise: bool) -> None:
        if failure is not None:
            self._report(failure, self._options, may_raise)

    def _fails(self, reading: Reading) -> bool:
        return self.policy.verdict(reading) is Verdict.FAILED and not reading.is_tentative

    def _holds(self, reading: Reading) -> bool:
        return self._fails(reading)

    def _is_poisoned(self, call: StepCall | None) -> bool:
        return self._fails(self.adapter.read_state(call))

    def _open_step(self, call: StepCall, number: int) -> None:
        exits.before_exit(self.close)
        adapter, options, last = self.adapter, self._options, self._last
        python_state, python, is_new = self._save_python(call)
        is_graph = adapter.is_graph(call)
        # A trainer gives the batches of one accumulated update the same number.
        is_kept = number != self._last_kept and self.policy.keeps(number)
        is_full = options.needs_full_snapshot(number) or (is_kept and options.may_copy_parameters)
        follows = last and last.is_graph and is_graph and not (is_new or is_full or last.error)
        if last is not None and follows and not self._is_snapshot_due(call):
            snapshot = last.snapshot
        else:
            last = self._last = None
            snapshot = adapter.snapshot(call, is_full)
            self._since_snapshot = self._batch_bytes = 0
        content, nbytes = adapter.save_inputs(call)
        self._steps_run += 1
        self._since_snapshot += 1
        self._batch_bytes += nbytes
        step = self._last = PastStep(
            number, snapshot, content, python_state, python, last, is_graph, nbytes
        )
        # Only one step is kept for a re-run. Until something trains, each later one could fail.
        has_tentative = self._tentative and (
            self._tentative[0].number >= number - 1 or not Policy.has_trained
        )
        if is_kept and (adapter.records_live or not (adapter.can_rerun and is_full)):
            step.recorder = adapter.start_recording(call, RecorderOptions(outside_writes=is_full))
        elif (
            self._always_records
            or adapter.needs_recording(call)
            or (has_tentative and adapter.records_live)
        ):
            step.recorder = adapter.start_recording(call, CHEAP)
        self._is_open, self._is_resumed = True, False
        adapter.begin(call)

    def _save_python(self, call: StepCall) -> tuple[PythonState, SavedPython, bool]:
        """Saves the Python state. The flag says whether the step's objects were searched anew."""
        known = self._python_state
        if known is not None and self._steps_run < self._next_discovery:
            python = known.save()
            values = (*known.rebound_objects(python), *call.args, *call.kwargs.values())
            if not any(map(self.adapter.is_unknown_state, values)):
                return known, python, False
        self._next_discovery = self._steps_run * 4 + 1
        reachable = ReachableObjects(
            call.function, [*call.args, *call.kwargs.values()], self._options.state
        )
        known = self._python_state = PythonState(reachable, self._options.state)
        if self._options.spikes:
            known.track_running_values()
        self.adapter.discover(reachable, known)
        python = known.save()
        known.rebound_objects(python)
        return known, python, True

    def _is_snapshot_due(self, call: StepCall) -> bool:
        nbytes, steps = self.adapter.bytes_to_copy(call), self._since_snapshot
        if nbytes == 0 or steps >= _MAX_CALLS or self._batch_bytes >= _MAX_BATCH_BYTES:
            return True
        return self._options.snapshot_every == "auto" and nbytes <= steps * _COPIED_BYTES_PER_STEP

    def _close_step(self, result: Any, error: BaseException | None) -> tuple[Failure | None, Any]:
        step, adapter = self._last, self.adapter
        assert step is not None
        step.error = error
        if step.recorder is not None and not self._is_resumed:
            was_live = adapter.records_live
            adapter.stop_recording(step.recorder, result, error)
            step.recorder = None if was_live and not adapter.records_live else step.recorder
        pending = adapter.end(result)
        failure = self._judge_pending()
        if failure is None:
            self._pending = step, pending
            is_kept = step.number != self._last_kept and self.policy.keeps(step.number)
            waits = error or step.recorder or is_kept or self._options.on_failure == "skip"
            if waits or pending.ready():
                failure = self._judge_pending(is_kept and not self._is_resumed)
        if failure is not None and self._options.on_failure == "skip" and error is None:
            if not self._is_resumed:
                step.python_state.load(step.python)
            result = adapter.skipped_result(rewind(adapter, step), result)
            self._poisoned_by = failure if self._is_poisoned(None) else None
        return failure, result

    def _judge_pending(self, is_kept: bool = False) -> Failure | None:
        if self._pending is None:
            return None
        (step, pending), self._pending = self._pending, None
        failure = self._resolve_earlier(step.recorder) if step.recorder else None
        if failure is not None:
            return failure
        reading = self._read(step, pending)
        if reading.is_tentative and self.policy.verdict(reading) is not Verdict.HEALTHY:
            if step.recorder is not None or step.is_graph:
                reading = self._resolve(step, reading)
            else:
                self._tentative = self._tentative or (step, reading)
                reading = replace(reading, faults=())
        reading.batch_bytes = reading.batch_bytes or step.batch_bytes or None
        failure = self._judge(step, reading, is_new=not self._is_resumed)
        if is_kept and failure is None:
            self._last_kept = step.number
            if not self.policy.store.has_step(step.number):
                self._keep(step)
            if step.is_graph and not reading.faults:
                # The steps until the next snapshot would keep its tensors alive.
                step.recorder = None
        if step.error is not None and not reading.faults:
            # The traceback holds the activations, which matters if memory has just run out.
            step.error = StepAborted()
        if step is self._last and not (reading.faults or self.adapter.needs_last_step()):
            self._last = None
        return failure

    def _read(self, step: PastStep, pending: PendingReading) -> Reading:
        try:
            reading = pending.read()
        except Exception as problem:
            # A device reports its errors late, and after some it answers no more.
            step.error = step.error or problem
            return Reading().adding("raised", type(step.error).__name__)
        # A nested watcher has already reported its own failure.
        is_told = isinstance(step.error, NonFiniteError)
        if (
            not is_told
            and isinstance(step.error, Exception)
            and self.adapter.is_failure(step.error)
        ):
            reading = replace(
                reading.adding("raised", type(step.error).__name__), is_tentative=False
            )
        return reading

    def _resolve(self, step: PastStep, reading: Reading) -> Reading:
        if step.recorder is not None:
            return self.adapter.resolve_tentative(reading, step.recorder, is_later=False)
        if not self.adapter.can_rerun:
            return replace(reading, is_tentative=False)
        with rerun(self.adapter, step) as run:
            return self.adapter.resolve_tentative(reading, run.recorder, is_later=False)

    def _resolve_earlier(self, later: Recorder | None) -> Failure | None:
        if self._tentative is None:
            return None
        (step, reading), self._tentative = self._tentative, None
        if later is not None:
            reading = self.adapter.resolve_tentative(reading, later, is_later=True)
            if reading.is_tentative and reading.faults:
                self._tentative = step, reading
                return None
        elif Policy.has_trained and not (reading.trains or reading.has("state", "raised")):
            # It would be a warning at most, which is not worth a re-run.
            return None
        else:
            # A step is run again only once, so this recording also serves for the trace.
            with rerun(self.adapter, step) as run:
                if run.stopped_at is not None:
                    why = f"it takes from a {run.stopped_at}, and so cannot be run again"
                    warn_unchecked(f"nanhunt cannot tell whether step {step.number} failed: {why}")
                    return None
                reading = self.adapter.resolve_tentative(reading, run.recorder, is_later=False)
                step.recorder = run.recorder
                checked = CheckedStep(step.number, reading, partial(self._write, step, reading))
                return self.policy.judge(checked, is_new=False) or self.policy.conclude(True)
        return self._judge(step, reading, is_new=False) if reading.faults else None

    def _judge(self, step: PastStep, reading: Reading, is_new: bool) -> Failure | None:
        writers = partial(self._write, step, reading), partial(self._write_spike, step)
        failure = self.policy.judge(CheckedStep(step.number, reading, *writers), is_new)
        if failure is not None:
            self._tentative = None
            try:
                if self._options.on_failure == "raise" and self.adapter.can_rerun:
                    # Rewind, so that a checkpoint that is saved on the way out holds no NaN.
                    self.adapter.skipped_result(rewind(self.adapter, step), None)
                self._poisoned_by = failure if self._is_poisoned(None) else None
            except Exception:
                # The device or the state is lost, and the failure has said so.
                self._is_broken = True
            # An error makes the next call of a graph take a new snapshot.
            step.error = step.error or StepAborted()
        return failure

    def _judge_metrics(self, metrics: Mapping[str, Any]) -> None:
        numbers = {
            name: float(value)
            for name, value in metrics.items()
            if isinstance(value, float) or getattr(value, "shape", None) == ()
        }
        faults = [{"kind": "returned", "name": x} for x in numbers if not math.isfinite(numbers[x])]
        if faults and self._poisoned_by is None:
            checked = CheckedStep(max(self.next_step - 1, 0), Reading(faults), lambda failure: None)
            self.policy.judge(checked, is_new=False)

    def _conclude(self, is_exiting: bool) -> Failure | None:
        failure, last = self._judge_pending(), self._last
        if failure is None and is_exiting:
            failure = self._resolve_earlier(None)
        failure = failure or self.policy.conclude(is_exiting)
        if failure is None and last is not None and not (self._poisoned_by or last.error):
            reading = self.adapter.read_state(None)
            if is_exiting and reading.has("raised"):
                # The program raised on a value of its last step, after the call had returned.
                return self._judge(last, reading, is_new=False) or self.policy.conclude(True)
            failure = self._judge(last, reading, is_new=False) if self._fails(reading) else None
        return failure

    def _write(self, step: PastStep, seen: Reading, failure: Failure) -> None:
        reason, ignore = self.adapter.why_no_rerun, self._options.ignore
        try:
            if step.recorder is not None:
                failure.symptom = (
                    step.recorder.reading().ignoring(ignore).symptom or failure.symptom
                )
                return self.policy.write(step.recorder, failure)
            if self.adapter.can_rerun:
                with rerun(self.adapter, step, BAD_STEP) as run:
                    symptom = symptom_shown(run, step, seen, ignore)
                    if symptom is None and failure.is_handled:
                        return None
                    if symptom is None:
                        self._always_records = True
                        failure.notes.append(run.why_no_symptom())
                        warn(f"nanhunt: step {step.number} failed. {run.why_no_symptom()}")
                    failure.symptom = symptom or failure.symptom
                    return self.policy.write(run.recorder, failure)
        except Exception as problem:
            reason, self._always_records = repr(problem), True
        if failure.trace is None and not failure.is_handled:
            trace = batch_only_trace(self.adapter, step, failure, reason)
            return None if trace is None else self.policy.write(trace, failure)
        return None

    def _write_spike(self, step: PastStep, spike: Spike) -> Path | None:
        with recording_of(self.adapter, step, SPIKE) as recorder:
            return self.policy.write_spike(recorder, spike)

    def _keep(self, step: PastStep) -> None:
        try:
            with recording_of(self.adapter, step, RecorderOptions()) as recorder:
                self.policy.keep(recorder, step.number)
        except Exception as problem:
            warn(f"nanhunt could not record step {step.number}: {problem!r}")
