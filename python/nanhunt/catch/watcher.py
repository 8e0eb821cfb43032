"""The policy: when to check, take a snapshot, re-run and write."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nanhunt.catch.adapter import Adapter, Call, Probe
from nanhunt.catch.history import ScaleWatch
from nanhunt.catch.investigator import OUTSIDE_WRITE, Investigator
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.pace import Pace
from nanhunt.catch.python_state import PythonState, SavedPython
from nanhunt.catch.reach import Reach, bytes_in
from nanhunt.catch.reporter import Failure, Reporter
from nanhunt.catch.rerun import PastStep, Rerun, Window, replay, replaying
from nanhunt.catch.store import Store
from nanhunt.messages import warn, warn_unchecked
from nanhunt.step.recorder import CHEAP, Recorder

# How many checks a device may still owe before the oldest is waited for.
_MAX_LAG = 8
_MANY_STEPS = 20
_MAX_PENDING_STEPS = 256
# About what the states of the random generators take.
_BYTES_PER_STEP = 40_000
_BAD_STATE = {"kind": "state", "name": "the state"}


@dataclass(slots=True)
class _OpenStep:
    past: PastStep
    is_kept: bool
    recorder: Recorder | None
    began: float
    cpu_began: float


class Watcher:
    """Watches the steps of one training.

    `run` makes a step. A trainer that runs the step itself calls `begin` and `end` around it, and
    gives `begin` a call that would do the same again. `finish` comes after the last step.
    """

    def __init__(
        self,
        adapter: Adapter,
        options: WatchOptions,
        reporter: Reporter | None = None,
        store: Store | None = None,
    ) -> None:
        self.adapter = adapter
        self.next_step = options.first_step
        self._options = options
        self._reporter = reporter or Reporter(options)
        self._store = store or Store(options.path, options.max_traces)
        self._investigator = Investigator(adapter, options, self._store)
        self._pace = Pace(options)
        self._scale = ScaleWatch()
        self._window: Window | None = None
        self._open: _OpenStep | None = None
        self._owed: deque[tuple[int, Probe]] = deque()
        self._unchecked_steps = 0
        self._disturbed_steps = 0
        self._python = SavedPython([], [])
        self._next_discovery = 0
        self._last_kept: int | None = None
        self._wants_snapshot = True
        self._unreported: Failure | None = None
        # The failure whose NaN the state still holds. Later steps have nothing new to tell.
        self._poisoned_by: Failure | None = None
        self._is_broken = False

    def run(self, call: Call, step: int | None = None) -> Any:
        if self._open is not None or replaying() or not self.adapter.accepts(call):
            return call.function(*call.args, **call.kwargs)
        self.begin(call, step)
        try:
            result = self.adapter.invoke(call)
        except BaseException as error:
            self.end(error=error)
            raise
        return self.end(result)

    def begin(self, call: Call, step: int | None = None) -> None:
        number = self.next_step if step is None else step
        if not self._is_broken:
            self._guarded(self._make_window, call, number)
        if self._unreported is not None:
            self._report(may_raise=True)
        self.next_step = number + 1
        if self._poisoned_by is None:
            if not self._is_broken:
                self._guarded(self._open_step, call, number)
        elif self._options.on_failure == "raise":
            self._reporter.report(self._poisoned_by, may_raise=True)

    def end(self, result: Any = None, error: BaseException | None = None) -> Any:
        """Gives what the step should return. The caller raises `error` again."""
        result = self._conclude(result, error)
        if self._unreported is not None:
            self._report(may_raise=error is None)
        return result

    def finish(self, may_raise: bool = True, everywhere: bool = False) -> None:
        """Waits for the checks that are owed, and checks all state.

        `everywhere` promises that all ranks call it at this point.
        """
        if self._open is None and not self._is_broken:
            self._guarded(self._settle_all, None, False)
            self._report(may_raise)

    def close(self) -> None:
        """No step will follow."""
        self.finish(may_raise=False)

    def retire(self) -> bool:
        """Whether it can go without `close`. It runs none of the user's code."""
        if self._is_broken or self._window is None or not self._window.steps:
            return True
        return not self._guarded(self._looks_bad)

    def _conclude(self, result: Any, error: BaseException | None) -> Any:
        step, self._open = self._open, None
        if step is not None:
            try:
                return self._close_step(step, result, error)
            except Exception as problem:
                self._break(problem)
        return result

    def _looks_bad(self) -> bool:
        if any(probe.read().symptom for _, probe in self._owed):
            return True
        return self._unchecked_steps > 0 and self.adapter.state_is_bad(None)

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception as problem:
            self._break(problem)
            return None

    def _break(self, problem: Exception) -> None:
        self._is_broken, self._window = True, None
        warn_unchecked(f"nanhunt has stopped watching, and the training goes on: {problem!r}")

    def _report(self, may_raise: bool) -> None:
        failure, self._unreported = self._unreported, None
        if failure is not None:
            self._reporter.report(failure, may_raise)

    def _is_kept(self, number: int) -> bool:
        # A trainer gives the batches of one accumulated update the same number.
        is_new = number != self._last_kept
        return is_new and self._options.keeps(number) and self._store.has_room(failed=False)

    def _make_window(self, call: Call, number: int) -> None:
        """Takes a snapshot if one is due, once the steps since the last are known to be good."""
        window, news = self._window, []
        if window is not None:
            self._python = window.python_state.save(with_generators=len(window.steps) < 2)
            news = window.python_state.news_in(self._python)
            window.nbytes += sum(map(bytes_in, news))
        if any(map(self.adapter.is_stranger, (*news, *call.args, *call.kwargs.values()))):
            self._wants_snapshot, self._next_discovery = True, 0
        disturbed = window is not None and self.adapter.disturbed(call)
        self._count_disturbance(disturbed)
        if not (disturbed or self._wants_snapshot or self._is_kept(number)):
            return
        if self._options.copies_parameters:
            self._settle_all(call, disturbed)
        if self._poisoned_by is not None:
            if self.adapter.state_is_bad(call):
                return
            self._poisoned_by = None
        began = time.perf_counter()
        if window is None or self._pace.steps_run >= self._next_discovery:
            self._next_discovery = self._pace.steps_run * 4 + 1
            reach = Reach(call.function, [*call.args, *call.kwargs.values()], self._options.state)
            python_state = PythonState(reach, self._options.state)
            python_state.draws |= window is not None and window.python_state.draws
            self.adapter.discover(reach, python_state)
            began = time.perf_counter()
        else:
            python_state = window.python_state
        self._renew_window(call, python_state, None if window is None else window.snapshot)
        self._python = python_state.save()
        python_state.news_in(self._python)
        self._wants_snapshot = False
        self._pace.snapshot_cost.add(time.perf_counter() - began)

    def _renew_window(self, call: Call, python_state: PythonState, recycled: Any) -> None:
        self._window = None
        self._window = Window(self.adapter.snapshot(call, recycled), python_state)

    def _count_disturbance(self, disturbed: bool) -> None:
        self._disturbed_steps = self._disturbed_steps + 1 if disturbed else 0
        if self._disturbed_steps == _MANY_STEPS and self._pace.snapshots_are_costly():
            warn(
                "nanhunt takes a snapshot at every step, because the training's state changes "
                "between steps. Move that change, such as the update, into the watched function."
            )

    def _open_step(self, call: Call, number: int) -> None:
        window, options, adapter = self._window, self._options, self.adapter
        assert window is not None
        is_kept = self._is_kept(number)
        is_live = self._investigator.distrusts_reruns and self._store.has_room(failed=True)
        content, nbytes = adapter.remember(call)
        window.nbytes += nbytes + _BYTES_PER_STEP
        self._wants_snapshot = options.is_prompt or self._pace.snapshot_is_due(
            len(window.steps) + 1, window.nbytes
        )
        last = window.steps[-1].reading if window.steps else None
        thorough = (
            is_kept
            or is_live
            or ((self._wants_snapshot or self._disturbed_steps > 0) and options.copies_parameters)
            or (last is not None and last.doubtful_gradients)
            or self._pace.check_is_due(self._unchecked_steps + 1)
        )
        past = PastStep(number, content, self._python, thorough)
        window.steps.append(past)
        recorder = None
        if is_kept and (is_live or adapter.records_live or not self._can_repeat()):
            recorder = adapter.start_recording(call, self._investigator.recording)
        elif is_live:
            recorder = adapter.start_recording(call, CHEAP)
        cpu_began = time.process_time() if thorough else 0
        self._open = _OpenStep(past, is_kept, recorder, time.perf_counter(), cpu_began)
        adapter.begin(call, thorough)

    def _can_repeat(self) -> bool:
        return self._options.copies_parameters and self.adapter.can_rerun

    def _close_step(self, step: _OpenStep, result: Any, error: BaseException | None) -> Any:
        window, adapter, recorder = self._window, self.adapter, step.recorder
        assert window is not None
        if recorder is not None:
            adapter.stop_recording(recorder, result, error)
        ended = time.perf_counter()
        probe = adapter.end(result, step.past.thorough)
        self._time(step, ended, probe)
        window.python_state.note_draws(step.past.python)
        position = len(window.steps) - 1
        self._owed.append((position, probe))
        if error is not None and not isinstance(error, Exception):
            self._wants_snapshot = True
            return result

        raised = None
        if error is not None and adapter.is_failure(error):
            raised = {"kind": "raised", "name": type(error).__name__}
        waits = bool(error or recorder or step.is_kept or self._options.is_prompt)
        failure = self._settle(0 if waits else _MAX_LAG, recorder, raised)
        if failure is not None and self._options.on_failure == "skip":
            result = self._undo(window, result)
        if failure is not None:
            self._start_afresh(failure)
        elif error is not None:
            # Only a part of the step ran.
            self._wants_snapshot = True
        elif step.is_kept:
            self._last_kept = step.past.number
            result = self._keep(window, recorder, result)
        return result

    def _time(self, step: _OpenStep, ended: float, probe: Probe) -> None:
        pace = self._pace
        pace.steps_run += 1
        if step.past.thorough and step.recorder is None:
            # A busy machine stretches a step, but not the short checks that it is compared with.
            pace.step_cost.add(min(ended - step.began, time.process_time() - step.cpu_began))
        if step.past.thorough:
            pace.check_cost.add(time.perf_counter() - ended + probe.hidden_seconds)
        self._unchecked_steps = 0 if step.past.thorough else self._unchecked_steps + 1

    def _settle(
        self, lag: int, live: Recorder | None = None, raised: dict[str, str] | None = None
    ) -> Failure | None:
        """Reads the checks that are ready, or too old. `live` and `raised` are the last step's."""
        window = self._window
        while window and self._owed and (len(self._owed) > lag or self._owed[0][1].ready()):
            position, probe = self._owed.popleft()
            past, is_last = window.steps[position], not self._owed
            try:
                reading = past.reading = probe.read()
            except Exception as problem:
                # A device reports its errors late, and after some it answers no more.
                raised = raised or {"kind": "raised", "name": type(problem).__name__}
                return self._investigate(position, Failure(past.number, raised))
            self._investigator.history.add(past.number, reading)
            collapse = self._scale.collapse(past.number, reading)
            symptom = (raised if is_last else None) or reading.symptom
            if symptom is None and collapse is None:
                # The birth would be lost if these gradients went on to spoil an update.
                if reading.doubtful_gradients and len(window.steps) < _MAX_PENDING_STEPS:
                    self._wants_snapshot = self._options.is_prompt
                continue
            seen = Failure(past.number, symptom or {"kind": "gradient", "name": "gradients"})
            seen.notes += [collapse] if collapse else []
            if live is not None and is_last and symptom and self._store.has_room(failed=True):
                failure = self._from_live(live, seen)
            else:
                failure = self._investigate(position, seen, collapsed=symptom is None)
            if failure is not None:
                return failure
        return None

    def _from_live(self, recorder: Recorder, seen: Failure) -> Failure | None:
        try:
            symptom = recorder.symptom()
            if symptom is None and self.adapter.excuses(recorder):
                return None
        except Exception as problem:
            warn(f"nanhunt could not record step {seen.step}: {problem!r}")
        else:
            seen.symptom = symptom or seen.symptom
            self._investigator.write(recorder, seen)
        self._unreported = seen
        return seen

    def _investigate(self, position: int, seen: Failure, collapsed: bool = False) -> Failure | None:
        assert self._window is not None
        self._unreported = self._investigator.investigate(self._window, position, seen, collapsed)
        return self._unreported

    def _settle_all(self, call: Call | None, disturbed: bool) -> None:
        window = self._window
        if window is None or not window.steps:
            return
        failure, last = self._settle(0), window.steps[-1]
        if failure is None and not last.is_proven and self.adapter.state_is_bad(call):
            seen = Failure(last.number, OUTSIDE_WRITE if disturbed else _BAD_STATE)
            failure = self._investigate(len(window.steps) - 1, seen)
        self._unchecked_steps = 0
        if failure is not None:
            self._start_afresh(failure)

    def _start_afresh(self, failure: Failure) -> None:
        assert self._window is not None
        self._window.steps.clear()
        self._owed.clear()
        self._wants_snapshot = True
        try:
            self._poisoned_by = failure if self.adapter.state_is_bad(None) else None
        except Exception:
            # The device is lost, and the failure has said so.
            self._is_broken = True

    def _undo(self, window: Window, result: Any) -> Any:
        rerun = Rerun(self.adapter, window)
        rerun.go_to(0)
        return self.adapter.skipped_result(rerun.prepare(), result)

    def _keep(self, window: Window, recorder: Recorder | None, result: Any) -> Any:
        if recorder is None:
            self._investigator.keep_by_rerun(window)
            return result
        self._investigator.keep(recorder, window.steps[-1].number)
        if self._must_repeat(recorder):
            # The training has to go on from the bits that it computes alone.
            self.adapter.records_live = False
            rerun = Rerun(self.adapter, window)
            with replay(quiet=True):
                rerun.go_to(len(window.steps) - 1)
                return rerun.run().result
        return result

    def _must_repeat(self, recorder: Recorder) -> bool:
        must_match = self._can_repeat() and not self._investigator.distrusts_reruns
        return must_match and self.adapter.recording_altered(recorder)
