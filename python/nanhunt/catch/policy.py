"""The one policy: what follows from each step's verdict, under `watch` and `nanhunt record`.

A policy follows one sequence of steps. It is in one of three states, and keeps the step that put
it there:

    state       | HEALTHY step     | SKIPPED step     | BAD_RESULT step | FAILED  | program ends
    ------------+------------------+------------------+-----------------+---------+-------------
    clean       | clean            | -> skipping      | warning, or (*) | failure | clean
    skipping    | handled -> clean | skipping, or (+) | as HEALTHY      | failure | failure (#)
    bad result  | bad result       | -> skipping      | bad result      | failure | failure

    (*) -> bad result, if nothing in the process has trained. Once something does, that state
        becomes a warning.
    (+) failure, if the skips never end: see `SkipLimit`.
    (#) But handled, if the program ends well, and either has gone on after as many skips before,
        or has caught an exception outside the training.

A loss scaler's routine skips take the same way, in silence. A spike is a healthy step, and changes
no state.
"""

import itertools
import os
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nanhunt import runlog
from nanhunt.catch import exits
from nanhunt.catch.failure import Failure
from nanhunt.catch.history import History
from nanhunt.catch.history_log import HistoryLog
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.skip_limit import SkipLimit
from nanhunt.catch.spike_detector import Spike, SpikeDetector
from nanhunt.catch.spike_policy import SpikePolicy
from nanhunt.catch.trace_store import Kind, trace_store_for
from nanhunt.messages import say
from nanhunt.step.recorder import Writable
from nanhunt.step.rule import Reading, Verdict, judge

# How many handled steps or warnings of each kind get a trace, if traces are wanted.
_FIRST_FEW = 3
_MAX_LOGGED = 100
# Each restart begins a new curve in the history, and a program may number steps in any way.
_MAX_RESTARTS = 100
# A skip counts as handled after this many updates by other watchers. One is too few: a GAN may
# update its other model once more before it stops.
_UPDATES_THAT_GO_ON = 2

_policies: weakref.WeakSet["Policy"] = weakref.WeakSet()
_ids = itertools.count()


@dataclass(slots=True)
class CheckedStep:
    number: int
    reading: Reading
    # Makes the step's trace and gives it to `Policy.write`. It may correct the failure.
    write: Callable[[Failure], None]
    # The same for a spike, and `Policy.write_spike`.
    write_spike: Callable[[Spike], Path | None] = lambda spike: None


@dataclass
class _Undecided:
    """A bad step that is a failure or not, depending on what the program does next."""

    step: CheckedStep
    failure: Failure
    # The length of the run of skips that it ends, and other watchers' updates since.
    length: int = 1
    updates_since: int = 0
    id: int | None = None
    is_routine: bool = False
    # The first skip of that run, unless it is this one, and the earlier ones that have traces.
    first: "_Undecided | None" = None
    written: list[Failure] = field(default_factory=list)


class Policy:
    # Whether anything in this process has trained.
    has_trained = False

    def __init__(self, options: WatchOptions, framework: str, name: str = "step") -> None:
        self.options = options
        self.framework = framework
        self.history = History()
        self.store = trace_store_for(str(options.path), options.max_traces)
        # The history shows spikes even where none is to be written.
        self._detector = SpikeDetector()
        self.spikes = SpikePolicy(self.store, self._detector) if options.spikes else None
        # Replaces a healthy step's trace before it is written. A rank may write only an outline.
        self.as_kept: Callable[[Writable], Writable] = lambda trace: trace
        self._name = name
        self._history_log: HistoryLog | None = None
        self._limit = SkipLimit()
        self._skipping: _Undecided | None = None
        self._bad_result: _Undecided | None = None
        self._longest_skip = self._restarts = 0
        self._told: set[str] = set()
        self._written: Counter[str] = Counter()
        # A handled step gets a trace if that takes no re-run, or if the user has asked for it.
        self._writes_handled = bool(runlog.record_settings()) or options.on_failure == "continue"
        _policies.add(self)

    @property
    def log(self) -> runlog.RunLog:
        return runlog.log_for(str(self.options.path))

    @property
    def is_undecided(self) -> bool:
        return self._skipping is not None or self._bad_result is not None

    def verdict(self, reading: Reading) -> Verdict:
        return judge(reading.ignoring(self.options.ignore))

    def judge(self, step: CheckedStep, is_new: bool = True) -> Failure | None:
        """Gives the step's failure, if any, once that is logged and written.

        `is_new` is false for a step that has been judged before.
        """
        reading = step.reading = step.reading.ignoring(self.options.ignore)
        verdict = judge(reading)
        if is_new and reading.is_empty:
            # It is not counted, but a log must show that the run was watched.
            runlog.log_for(str(self.options.path))
        elif is_new:
            self._count(step)
        elif reading.updates:
            self._current_history_log().amend(step.number, reading)
        if reading.trains and (reading.updates or not Policy.has_trained):
            self._note_updates(reading)
        if verdict is Verdict.FAILED:
            inherited = self._skipping if reading.is_inherited else None
            return self._fail(inherited or _Undecided(step, _failure_of(step)))
        if verdict is Verdict.SKIPPED and reading.has_recovered:
            self._limit = SkipLimit()
            self._skip(step)
            self._close_skips(Reading())
            return None
        if verdict is Verdict.SKIPPED:
            return None if reading.is_inherited and self._skipping else self._skip(step)
        skipping = self._skipping
        if skipping is not None and (reading.trains or not skipping.step.reading.trains):
            self._close_skips(reading)
        self._limit.note_healthy(step.number, reading)
        if verdict is Verdict.BAD_RESULT:
            self._note_bad_result(step)
        if is_new and reading.trains:
            self._look_for_spike(step)
        return None

    def conclude(self, is_exiting: bool) -> Failure | None:
        """Decides what is still open. Unless `is_exiting`, the training may yet go on."""
        skipping = self._skipping
        if skipping is not None and is_exiting:
            reading = skipping.step.reading
            is_aside = reading.has("raised") and not reading.trains
            # A scaler's skips are not the program's choice, and a second one shows that it went on.
            is_scalers = reading.has_scaler and skipping.length > 1
            is_handled = is_aside or is_scalers or skipping.length <= self._longest_skip
            if not (skipping.is_routine or (is_handled and not exits.is_abrupt())):
                # Blame the exception that ended the program, or else the first of the skips.
                self._skipping = skipping if reading.has("raised") else skipping.first or skipping
                self._skipping.failure.notes.append("The training did not go on after this step.")
                return self._fail(self._skipping)
            self._close_skips(Reading())
        if self._bad_result is not None and self.log.shows_training():
            Policy.note_training()
        return None if self._bad_result is None else self._fail(self._bad_result)

    def keeps(self, number: int) -> bool:
        return self.options.keeps(number) and self.store.has_room("kept")

    def keep(self, trace: Writable, number: int) -> None:
        summary = {"step": number, "symptom": None, **self._contents()}
        self.store.write(self.as_kept(trace), summary, self.history.before(number), "kept")

    def write_spike(self, trace: Writable, spike: Spike) -> Path | None:
        summary = {"step": spike.step, "symptom": {"kind": "spike", "name": spike.measure}}
        fields = {name: value for name, value in spike._asdict().items() if name != "step"}
        summary |= {"spike": fields, **self._contents()}
        history = self.history.before(spike.step, with_all_norms=True)
        return self.store.write(trace, summary, history, "spike")

    def write(self, trace: Writable, failure: Failure) -> None:
        summary = {"step": failure.step, "symptom": failure.symptom, "notes": failure.notes}
        summary |= {"handled": failure.is_handled, "is_held": True, **self._contents()}
        kind: Kind = "handled" if failure.is_handled else "failure"
        history = self.history.before(failure.step, with_all_norms=not failure.is_handled)
        failure.trace = self.store.write(trace, summary, history, kind)

    def _contents(self) -> dict[str, Any]:
        return {"ignored": list(self.options.ignore), "max_bytes": self.options.max_trace_bytes}

    def _current_history_log(self) -> HistoryLog:
        """A forked child has a log of its own."""
        log = self.log
        if self._history_log is None or self._history_log.log is not log:
            facts = {"name": self._name, "framework": self.framework}
            self._history_log = HistoryLog(log, self.history, self, self.store.rank_fields, **facts)
        return self._history_log

    def _count(self, step: CheckedStep) -> None:
        logged, reading = self._current_history_log(), step.reading
        if not logged.is_followed_by(step.number, reading) and self._restarts < _MAX_RESTARTS:
            logged.close()
            self.history, self._history_log = History(), None
            self._restarts += 1
            logged = self._current_history_log()
        log = logged.log
        log.checked += 1
        if log.checked == 1 or (reading.trains and self.framework not in log.trains_with):
            facts = {"checked": log.checked, "trains": reading.trains, "framework": self.framework}
            log.write("step", step=step.number, **facts)
            log.trains_with |= {self.framework} if reading.trains else set()
        logged.add(step.number, reading)

    def _look_for_spike(self, step: CheckedStep) -> None:
        spike = self._detector.add(step.number, step.reading)
        if spike is not None:
            details = {**spike._asdict(), "message": spike.what(), "quiet": self.spikes is None}
            self._current_history_log().write_event("spike", **details)
        if self.spikes is not None:
            self.spikes.follow(spike, step.reading, step.write_spike)

    @staticmethod
    def note_training() -> None:
        Policy.has_trained = True
        for policy in list(_policies):
            if (result := policy._bad_result) is not None:
                policy._bad_result = None
                policy._log_as("warning", result)

    def _note_updates(self, reading: Reading) -> None:
        Policy.note_training()
        for policy in list(_policies):
            if (skipping := policy._skipping) is not None and policy is not self:
                skipping.updates_since += reading.updates and not reading.faults
                if skipping.updates_since >= _UPDATES_THAT_GO_ON:
                    policy._close_skips(Reading())

    def _skip(self, step: CheckedStep) -> Failure | None:
        earlier, reading = self._skipping, step.reading
        is_routine = self._limit.is_routine(reading, reading)
        if earlier is not None and earlier.is_routine != is_routine:
            self._close_skips(reading, is_recovery=False)
            earlier = None
        skipping = self._skipping = _Undecided(step, _failure_of(step), is_routine=is_routine)
        if earlier is not None:
            skipping.length, skipping.id = earlier.length + 1, earlier.id
            skipping.first = earlier.first or earlier
            skipping.written = earlier.written + [earlier.failure] * bool(earlier.failure.trace)
        if (sentence := self._limit.note_skip(step.number, reading)) is not None:
            skipping.failure.notes.append(sentence)
            return self._fail(skipping)
        if not is_routine:
            self._log_undecided(skipping)
        return None

    def _close_skips(self, later: Reading, is_recovery: bool = True) -> None:
        skipping, self._skipping = self._skipping, None
        assert skipping is not None
        if skipping.is_routine or self._limit.is_routine(skipping.step.reading, later):
            # A hand-written scaler is recognised only now, by its lowered scale.
            for failure in (*skipping.written, skipping.failure):
                self.store.remove(failure.trace)
            if skipping.id is not None:
                self.log.write("dismissed", id=skipping.id)
            return
        if is_recovery:
            self._longest_skip = max(self._longest_skip, skipping.length)
        first = replace(skipping, failure=(skipping.first or skipping).failure)
        self._log_as("handled", first)
        self._warn_once(first.failure, "The program dealt with it, and the training goes on.")

    def _note_bad_result(self, step: CheckedStep) -> None:
        result = _Undecided(step, _failure_of(step))
        if Policy.has_trained:
            self._write_if_wanted(result)
            self._log_as("warning", result)
            self._warn_once(result.failure, "The training itself is finite.")
        elif self._bad_result is None:
            self._bad_result = result
            self._log_undecided(result)
            self._warn_once(
                result.failure, "That is a failure, unless the program goes on to train."
            )

    def _log_undecided(self, undecided: _Undecided) -> None:
        if undecided.id is None and self.log.handled < _MAX_LOGGED:
            undecided.id = next(_ids)
            self.log.write("undecided", id=undecided.id, **undecided.failure.for_log())
        self._write_if_wanted(undecided)

    def _write_if_wanted(self, undecided: _Undecided) -> None:
        kind = undecided.failure.symptom["kind"]
        is_wanted = self._writes_handled and self._written[kind] < _FIRST_FEW
        if is_wanted and self.store.has_room("handled"):
            self._written[kind] += 1
            undecided.failure.is_handled = True
            undecided.step.write(undecided.failure)

    def _log_as(self, event: str, undecided: _Undecided) -> None:
        log = self.log
        count = log.handled if event == "handled" else log.warnings
        if undecided.id is not None or count < _MAX_LOGGED:
            settles = {} if undecided.id is None else {"id": undecided.id}
            log.write(
                event,
                watcher=self._current_history_log().id,
                **settles,
                **undecided.failure.for_log(),
            )
        log.handled += undecided.length * (event == "handled")
        log.warnings += event == "warning"

    def _warn_once(self, failure: Failure, sentence: str) -> None:
        if failure.symptom["kind"] not in self._told:
            self._told.add(failure.symptom["kind"])
            where = 'For a trace, watch with on_failure="continue", or use `nanhunt record`.'
            if self._writes_handled:
                where = f"Its trace is {failure.trace}." if failure.trace else "It has no trace."
            say(f"nanhunt: warning: {failure.what()}. {sentence} {where} More go to the run log.")

    def _fail(self, culprit: _Undecided) -> Failure:
        if self._skipping not in (None, culprit):
            self._close_skips(Reading(), is_recovery=False)
        self._skipping, self._limit = None, SkipLimit()
        self._bad_result = None if self._bad_result is culprit else self._bad_result
        failure, log = culprit.failure, self.log
        settles = {} if culprit.id is None else {"id": culprit.id}
        self._current_history_log().write_event(
            "failure", **settles, **failure.for_log(), checked=log.checked
        )
        failure.is_handled = False
        if failure.trace is not None:
            self.store.mark_failed(failure.trace, failure.step, failure.notes)
        elif self.store.has_room("failure"):
            say(f"nanhunt: {failure.what()}; making its trace")
            culprit.step.write(failure)
        return failure


def _forget_undecided() -> None:
    """In a forked child: undecided steps are the parent's to decide."""
    for policy in _policies:
        policy._skipping = policy._bad_result = None


os.register_at_fork(after_in_child=_forget_undecided)


def _failure_of(step: CheckedStep) -> Failure:
    symptom = step.reading.symptom
    assert symptom is not None
    return Failure(step.number, symptom)
