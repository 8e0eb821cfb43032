"""Finds the steps of an unmodified program, for `nanhunt record`.

All calls are logged as they run. A step begins with a gradient computation, compiled or not, and
takes in the update that follows. It is run op by op only if it is kept, or holds NaN or Inf.
"""

import contextlib
import sys
import threading
import traceback
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp

from nanhunt.catch import exits
from nanhunt.jax import internals
from nanhunt.jax.capture.analysis.interface import Declarations
from nanhunt.jax.capture.calls import value_errors
from nanhunt.jax.capture.calls.call_log import CallLog
from nanhunt.jax.capture.calls.logged import HeldArray, LoggedCall
from nanhunt.jax.capture.recorder import Recording
from nanhunt.jax.checks import caller_variables
from nanhunt.jax.core import annotations, trees
from nanhunt.jax.launch.logged_steps import (
    CheckerCache,
    LoggedStep,
    OpenStep,
    declarations,
    has_birth,
    is_bad,
    unmasked_nan_results,
)
from nanhunt.launch.session import Hook, Session
from nanhunt.messages import warn_unchecked
from nanhunt.step.raises import RaiseSite
from nanhunt.step.rule import Reading
from nanhunt.trace.source import is_user_file

# The limits on what is kept while waiting for a step.
_MAX_IDLE_CALLS = 4096
_MAX_IDLE_BYTES = 1 << 30
_MAX_KNOWN_ERRORS = 256
# How many results with NaN are tracked, in case the program still holds one at its end.
_MAX_UNMASKED = 16
# How many calls it may take to ask whether a number is finite.
_TEST_CALLS = 4
_LOCK_SECONDS = 60
_MISSED = "nanhunt has missed a call of JAX, which ran while that of another thread did"


class JaxHook(CallLog, Hook):
    def __init__(self, session: Session) -> None:
        internals.names.require("record")
        super().__init__()
        annotations.install()
        self._session = session
        self._step: OpenStep | None = None
        self._has_trained = self._has_changed_state = self._has_dropped = self._has_missed = False
        # The number of the next step, and the steps without gradients that are not yet counted.
        self._count = self._uncounted = 0
        # What `bytes_seen` was when only the step's own calls were last kept.
        self._busy_bytes = 0
        self._checkers = CheckerCache()
        # The values outside the training that have been judged, and the last bad one.
        self._judged: set[HeldArray] = set()
        self._bad_result: LoggedStep | None = None
        self._known_errors: set[Hashable] = set()
        self._lock, self._thread = threading.Lock(), threading.get_ident()
        self._hooks = contextlib.ExitStack()
        self.install(self._hooks, in_all_threads=True)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self._hooks.close()
        try:
            yield
        finally:
            self.install(self._hooks, in_all_threads=True)

    @contextlib.contextmanager
    def should_log(self, call: LoggedCall) -> Iterator[bool]:
        """Logs the thread that trains. The others load data, or run XLA's callbacks."""
        trains, thread = call.gradient_part is not None, threading.get_ident()
        is_wanted = thread == self._thread or (call.is_users_function and not self._has_trained)
        has_lock = (trains or is_wanted) and self._lock.acquire(timeout=trains * _LOCK_SECONDS)
        if not has_lock:
            self._has_missed |= call.is_users_function
            if trains:
                warn_unchecked(_MISSED, "jax")
            yield False
            return
        try:
            self._thread = thread
            yield True
        finally:
            self._lock.release()

    def finish(self) -> None:
        self._hooks.close()
        self._guarded(self._finish_on_error)
        self._guarded(self._close, [], True)
        self._guarded(self._finish_results)

    def failed(self) -> None:
        text = f"nanhunt has stopped recording JAX, and the training goes on: {self.failure!r}"
        warn_unchecked(text, "jax")

    def starting(self, call: LoggedCall) -> None:
        part, step = call.gradient_part, self._step
        if part is None or part == "transpose" or (step and not step.ends_before(call, part)):
            return
        if not self._session.claim("jax"):
            self._step = None
            return
        variables = [] if part == "whole" else trees.program_variables()
        if not self._has_trained:
            # All that came before made the starting state.
            self._has_trained, self._count = True, 0
            self.keep_only([] if part == "whole" else self._forward_calls())
        self._close(variables)
        self.keep_only(self._preparation(call))
        self._step = OpenStep(self._count, variables, part == "whole")
        self._count, self._bad_result, self._judged = self._count + 1, None, set()

    def ended(self, call: LoggedCall) -> Mapping[HeldArray, Any] | None:
        part, step, others = call.gradient_part, self._step, None
        if step is not None:
            step.add(call, part)
        if step is not None and step.last is call:
            if part != "transpose" and not self._session.skips(step.number):
                others = self._judge_early(step, call) if any(map(is_bad, call.made)) else None
        elif call.kind == "fetch":
            self._judge_fetch(call)
        elif part is None and call.is_users_function:
            self._judge_function(call)
        if len(self.calls) > _MAX_IDLE_CALLS and part is None and self._is_idle():
            self._close([])
            self.keep_only(self.calls[-_MAX_IDLE_CALLS // 2 :])
        if step is not None and step.last is call:
            self._busy_bytes = self.bytes_seen
        elif self.bytes_seen - self._busy_bytes > _MAX_IDLE_BYTES:
            self._drop_idle_calls()
        return others

    def _drop_idle_calls(self) -> None:
        """Drops calls outside any step, such as an evaluation's, unless they made NaN or Inf."""
        last = self._step and self._step.last
        start = self.calls.index(last) + 1 if last in self.calls else 0
        idle = self.calls[start : -_TEST_CALLS - 1]
        dropped = {x for x in idle if x.gradient_part is None and not any(map(is_bad, x.made))}
        self.keep_only([call for call in self.calls if call not in dropped])
        self._busy_bytes = self.bytes_seen

    def raised(self, call: LoggedCall, error: Exception) -> None:
        if value_errors.may_be_about_value(error):
            self._judge_value_error(call, error)

    def _finish_on_error(self) -> None:
        error = getattr(sys, "last_value", None)
        if (test := value_errors.find_read(self.calls, error)) is not None:
            self._judge_value_error(test, error)

    def _judge_value_error(self, call: LoggedCall, error: Any) -> None:
        """Judges an exception from the call itself, or from Python's test of the value it read."""
        step, calls = self._step, self._calls_before(call)
        # Once the exception has ended the program, only its traceback has the frames.
        frames = [x for x, _ in traceback.walk_tb(error.__traceback__) if call.error is None]
        read = {id(held.array) for each in calls for held in each.read}
        variables = [x for x in trees.program_variables(*frames[-1:]) if id(x.array) in read]
        recording = Recording(calls, Declarations(before=variables), error=error)
        # A program may catch the same error time and again.
        key = call.params.get("jaxpr"), call.primitive, str(error)
        if not (self._claims() and (key in self._known_errors or recording.raised_on_value())):
            return
        self._known_errors = (
            {key} if len(self._known_errors) >= _MAX_KNOWN_ERRORS else self._known_errors | {key}
        )
        if self._has_trained:
            is_own = step is not None and (step.last is None or step.last in calls)
            is_check = step is not None and step.last in calls and call.kind == "fetch"
            if is_check and RaiseSite(error).is_users and not recording.reading().has("fetched"):
                # The program's verdict on its finite results, such as too low an accuracy.
                return
        else:
            is_own = any(each.is_users_function and each is not call for each in calls)
        self._close([])
        self._count_steps()
        reading = Reading(trains=self._has_trained).adding("raised", type(error).__name__)
        self._judge(max(self._count - is_own, 0), reading, recording, call.is_users_function)
        self._judged.update(held for each in calls for held in each.made)

    def _calls_before(self, last: LoggedCall) -> list[LoggedCall]:
        """The calls that `last` depends on, and itself."""
        calls, needed = [last], set(last.read)
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.made):
                calls.append(call)
                needed.update(call.read)
        return calls[::-1]

    def _count_steps(self) -> None:
        """Logs the steps without gradients. They count only if the program never trains."""
        for number in range(0 if self._has_trained else self._uncounted):
            self._session.judge(self._session.from_step + number, Reading(), None)
        self._uncounted = 0

    def _claims(self) -> bool:
        return self._session.claim("jax", self._has_trained)

    def _judge(self, number: int, reading: Reading, recording: Recording, new: bool = True) -> None:
        if not self._session.skips(number):
            self._session.judge(number, reading, lambda _: recording, new)  # type: ignore[arg-type, return-value]

    def _is_idle(self) -> bool:
        step = self._step
        return step is None or (step.in_backward and step.last not in self.calls[-_MAX_IDLE_CALLS:])

    def _forward_calls(self) -> list[LoggedCall]:
        return [call for call in self.calls if call.gradient_part == "jvp"]

    def _preparation(self, *firsts: LoggedCall) -> list[LoggedCall]:
        """The earlier calls that belong to a step: its forward pass so far, and any birth of NaN.

        The results of all other earlier calls count as the batch, so that reports can give rows.
        """
        forward = set(self._forward_calls())
        bad = set(filter(is_bad, {held for call in (*firsts, *forward) for held in call.read}))
        behind = []
        for call in reversed(self.calls if bad else ()):
            if call not in forward and not bad.isdisjoint(call.made):
                behind.append(call)
                bad.update(filter(is_bad, call.read))
        kept = forward.union(behind if has_birth(behind) else (), firsts)
        return [call for call in self.calls if call in kept]

    def _calls_behind(self, results: list[HeldArray]) -> list[LoggedCall]:
        return self._preparation(*(x for x in self.calls if not set(x.made).isdisjoint(results)))

    def _logged(self, step: OpenStep, variables: list[trees.NamedArray]) -> LoggedStep:
        calls = self.calls[: self.calls.index(step.last) + 1]  # type: ignore[arg-type]
        logged = LoggedStep(
            calls, step.results, declarations(step, calls, variables), self._checkers
        )
        # Python may have left the update out.
        logged.checker.is_guarded |= not step.is_compiled
        return logged

    def _judge_early(self, step: OpenStep, call: LoggedCall) -> Mapping[HeldArray, Any] | None:
        """Judges a step with a bad result at once, if the program cannot drop its update any more.

        Under `--on-failure skip` it gives the arrays that the program gets in place of the results.
        """
        skips = self._session.options.on_failure == "skip"
        caller_variables.before_saving(partial(self._guarded, self._judge_if_taken))
        if not (skips or call.gradient_part == "whole"):
            return None
        if not step.is_judged:
            step.variables = step.variables or _variables_for(call)
            logged = self._logged(step, [])
            reading = logged.reading
            if reading.has("state") and (
                skips or not caller_variables.may_drop(logged.versions()[0])
            ):
                self._judge_step(step, reading, logged)
                return logged.undone() if skips else None
            is_routine = logged.checker.has_scale or not reading.has("gradient")
            if not skips or is_routine or logged.checker.earlier:
                return None
            self._judge_step(step, replace(reading, updates=True), logged)
        # An update outside the compiled call gets zero gradients.
        bad = (held for held in call.made if held.shape and is_bad(held))
        return {held: jnp.zeros_like(held.array) for held in bad} if skips else None

    def _judge_if_taken(self) -> None:
        if (step := self._step) is not None and not step.is_judged:
            with internals.watching(False):
                logged = self._logged(step, [] if step.is_compiled else trees.program_variables())
                if logged.reading.has("state") and caller_variables.has_taken(*logged.versions()):
                    self._judge_step(step, logged.reading, logged)

    def _judge_step(self, step: OpenStep, reading: Reading, logged: LoggedStep) -> None:
        step.is_judged = True
        caller_variables.before_saving(None)
        if (spikes := self._session.policy.spikes) is not None:
            nbytes = logged.state_bytes()
            spikes.state_bytes = lambda: nbytes
        self._judge(step.number, reading, logged.recording)

    def _close(self, variables: list[trees.NamedArray], is_exiting: bool = False) -> None:
        step, self._step = self._step, None
        if step is None or step.last is None:
            return
        if not (step.is_judged or self._session.skips(step.number)):
            logged = self._logged(step, variables)
            reading = logged.reading
            may_drop = reading.has("state") and not reading.is_inherited
            if may_drop and (
                caller_variables.holders(logged.versions()[0]) or is_exiting & self._has_dropped
            ):
                reading, self._has_dropped = caller_variables.as_skipped(reading), True
            self._judge_step(step, reading, logged)
        self.calls = self.calls[self.calls.index(step.last) + 1 :]

    def _judge_function(self, call: LoggedCall) -> None:
        """Before any training, each compiled call is a step, or only those that return state."""
        changes_state, is_kept = _returns_state(call), False
        if not self._has_trained and self._claims():
            if changes_state and not self._has_changed_state:
                self._has_changed_state, self._count, self._uncounted = True, 0, 0
            if changes_state == self._has_changed_state:
                is_kept = changes_state and self._session.options.keeps(self._count)
                self._uncounted += not (is_kept or self._session.skips(self._count))
                self._count += 1
        if is_kept or call.bad_print_count or any(map(is_bad, call.made)):
            self._judge_results(self._preparation(call), call.made, Declarations(), is_kept)
        if self._step is None and not self._has_trained:
            unmasked = [
                held for held in unmasked_nan_results(self.calls) if held not in self._judged
            ]
            kept = {*self._preparation(call), *self._calls_behind(unmasked[-_MAX_UNMASKED:])}
            self.keep_only([each for each in self.calls if each in kept])

    def _judge_fetch(self, call: LoggedCall) -> None:
        (held,), step = call.read, self._step
        last = self.calls[-_TEST_CALLS - 1 :] if held.dtype == bool and not held.shape else [call]
        # Where nothing trains, an array counts like a number, unless it holds missing data.
        read = (x for each in last for x in each.read)
        read = (x for x in read if x is held or not (x.shape and self._has_trained))
        bad = [x for x in read if is_bad(x) and x not in self._judged]
        bad = [x for x in bad if x is held or not x.shape or has_birth(self._calls_behind([x]))]
        if bad := [x for x in bad if step is None or x not in step.results]:
            self._judge_results(self._preparation(*last), bad, Declarations())

    def _judge_results(
        self,
        calls: list[LoggedCall],
        results: list[HeldArray],
        declared: Declarations,
        is_new: bool = False,
    ) -> None:
        if not self._claims():
            return
        self._judged.update(filter(is_bad, results))
        logged = LoggedStep(calls, results, declared, self._checkers)
        # The open step's loss, gradients and state are judged with that step.
        own = ("loss", "gradient", "state") if self._has_trained else ()
        reading = replace(logged.reading.without(*own), trains=False)
        if reading.faults or is_new:
            self._bad_result = logged if reading.faults else None
            self._judge(max(self._count - 1, 0), reading, logged.recording, is_new)

    def _finish_results(self) -> None:
        session, last = self._session, self._bad_result
        if self._has_trained and last is not None and exits.is_abrupt():
            # The program stopped after a forward pass, before that step's gradients.
            self._judge(self._count, Reading(trains=True).adding("loss", "loss"), last.recording)
        if self._has_trained or not (self.calls and self._claims()):
            return
        read = {held for call in self.calls for held in call.read} | self._judged
        unread = {held for call in self.calls for held in call.made if held not in read}
        left = [*filter(is_bad, unread), *set(unmasked_nan_results(self.calls)) - self._judged]
        variables = trees.main_variables() if left else []
        bad = {path: x for path, array in variables for x in left if x.has_contents_of(array)}
        if bad and self._bad_result is None:
            named = Declarations(returned=[trees.NamedArray(x, y.array) for x, y in bad.items()])
            results = list(bad.values())
            self._judge_results(self._calls_behind(results), results, named)
        self._uncounted += not (self._count or self._known_errors or session.skips(0))
        self._count_steps()
        if self._has_missed:
            warn_unchecked(_MISSED, "jax")
        elif self._bad_result is None and self._holds_fault(unread - self._judged):
            session.warn_unseen_read("jax")

    def _holds_fault(self, results: set[HeldArray]) -> bool:
        bad = list(filter(is_bad, results))
        if not bad or any(held.counts().nan for held in bad):
            return bool(bad)
        # An infinity may be a mask's.
        named = Declarations(returned=[trees.NamedArray(("result",), held.array) for held in bad])
        return bool(LoggedStep(self._calls_behind(bad), bad, named, self._checkers).reading.faults)


def _variables_for(call: LoggedCall) -> list[trees.NamedArray]:
    """The variables that a library's function is given, as under `pmap`: its own argument names say
    little.
    """
    if call.kind != "jit" or is_user_file(internals.file_of(call.params["jaxpr"].jaxpr)):
        return []
    given = {id(held.array) for held in call.read}
    return [entry for entry in trees.program_variables() if id(entry.array) in given]


def _returns_state(call: LoggedCall) -> bool:
    first = next(iter(call.read), None)
    return first is not None and any(
        (held.shape, held.dtype) == (first.shape, first.dtype) for held in call.made
    )
