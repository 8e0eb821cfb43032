"""What the hook of each framework shares under `nanhunt record`: options, steps and the stop."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanhunt import runlog
from nanhunt.catch import exits
from nanhunt.catch.adapter import Adapter
from nanhunt.catch.failure import Failure
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.policy import CheckedStep, Policy
from nanhunt.catch.spike_detector import Spike
from nanhunt.catch.watcher import Watcher
from nanhunt.catch.world import World
from nanhunt.messages import say, warn, warn_unchecked
from nanhunt.ranks.timeouts import termination_deferred
from nanhunt.ranks.watcher import make_watcher
from nanhunt.ranks.writer import SECONDS_AFTER_LOSS, RankWriter
from nanhunt.step.recorder import Recorder, Writable
from nanhunt.step.rule import Reading

_CAUGHT = 4


class Hook:
    """A framework's hook under `nanhunt record`, as its `install` returns it."""

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        """Steps aside for a `nanhunt.record` block. `Session.is_suspended` is true meanwhile."""
        return contextlib.nullcontext()

    def finish(self) -> None:
        """Judges the last step, at exit. The session then decides what is still open."""


class Session:
    """The state of `nanhunt record` in one process.

    A hook calls `claim` before it treats anything as a step. It then passes a graph to a `watcher`,
    or a step that it logged as it ran to `judge`.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        shared = ("path", "on_failure", "keep_every", "keep_tensors", "ignore", "max_trace_bytes")
        given = {name: settings[name] for name in (*shared, "spikes") if name in settings}
        self.options = WatchOptions(max_traces=sys.maxsize, diagnosis_seconds=0, **given)
        # Earlier steps are counted, but run unrecorded and unchecked.
        self.from_step: int = settings.get("from_step", 0)
        self.hooks: list[Hook] = []
        self.is_suspended = False
        self.policy = Policy(self.options, "", "the command")
        # Set by `join`, in a distributed run whose steps go through `judge`.
        self.rank_writer: RankWriter | None = None
        self._owner: tuple[str, bool] | None = None
        self._has_skipped = self._has_checked = False
        self._is_exiting = self._is_stopping = False

    def claim(self, framework: str, trains: bool = True) -> bool:
        """Whether the steps of this process are this framework's.

        The first to ask gets them, but one that trains takes them from one that does not, such
        as a framework that only loads the data.
        """
        if self._is_stopping and not self._is_exiting:
            # The program has swallowed the request to exit.
            exits.exit_now(_CAUGHT)
        if self._owner is None or (trains and not self._owner[1]):
            self._owner = framework, trains
            self.policy.framework = framework
        if not self._is_exiting:
            exits.before_exit(self.finish)
        return self._owner[0] == framework

    def skips(self, step: int) -> bool:
        """Whether a step that has run, or is running, comes before `--from-step`."""
        is_early = step < self.from_step
        self._has_skipped |= is_early
        self._has_checked |= not is_early
        return is_early

    def warn_unseen_read(self, framework: str) -> None:
        """NumPy reads an array's memory without a call that a hook could see."""
        text = "nanhunt cannot tell whether NumPy has read a result that holds NaN or Inf"
        warn_unchecked(text, framework)

    def join(self, world: World) -> None:
        self.rank_writer = RankWriter(world, self.policy, "record")
        self.rank_writer.channel.listen()

    def watcher(self, adapter: Adapter, first_step: int = 0, name: str = "step") -> Watcher:
        """A watcher that writes where the command was told to, and stops the process."""
        options = replace(self.options, first_step=first_step)
        return make_watcher(adapter, options, name, self._report)

    def judge(
        self,
        number: int,
        reading: Reading,
        record: Callable[[bool], Recorder] | None,
        is_new: bool = True,
    ) -> bool:
        """Takes a step through the policy, and says whether the hook must undo or leave out its
        update. A failure stops the process, unless `--on-failure` says otherwise.

        `record` gives the step's recording, and is told whether the step is a bad one. It may be
        called as late as at exit.
        """

        def write(failure: Failure) -> None:
            try:
                if record is not None:
                    recorder = record(True)
                    shown = recorder.reading().ignoring(self.options.ignore).symptom
                    failure.symptom = shown or failure.symptom
                    self.write(recorder, failure)
            except Exception as problem:
                warn(f"nanhunt could not record step {number}: {problem!r}")

        def write_spike(spike: Spike) -> Path | None:
            return None if record is None else policy.write_spike(record(False), spike)

        policy = self.policy
        failure = policy.judge(CheckedStep(number, reading, write, write_spike), is_new)
        if failure is not None:
            self._report(failure, self.options, True)
        elif is_new and record and policy.keeps(number) and not policy.store.has_step(number):
            policy.keep(record(False), number)
        return failure is not None and self.options.on_failure == "skip"

    def judge_block(self, reading: Reading, recorder: Recorder) -> None:
        """Judges the step of a `with` block, during which the hooks were suspended."""
        self.judge(self.policy.log.checked, reading, lambda is_bad: recorder)

    def write(self, trace: Writable, failure: Failure) -> None:
        """With several ranks, it returns once all have written a failed step."""
        rank_writer = self.rank_writer
        if rank_writer is None or failure.is_handled:
            self.policy.write(trace, failure)
            return
        with termination_deferred():
            rank_writer.announce(failure, is_mid_step=self._is_exiting)
            rank_writer.write(trace, failure)
            is_lost = failure.symptom["kind"] == "peer"
            rank_writer.await_others(
                failure, SECONDS_AFTER_LOSS if is_lost else self.options.rank_timeout
            )

    def finish(self) -> None:
        self._is_exiting = True
        with termination_deferred():
            for hook in self.hooks:
                if not self._is_stopping:
                    hook.finish()
            if not self._is_stopping and (failure := self.policy.conclude(is_exiting=True)):
                self._report(failure, self.options, False)
        if self._has_skipped and not self._has_checked:
            runlog.note_blind(f"the run ended before --from-step {self.from_step}")
        if self.rank_writer is not None:
            self.rank_writer.linger(until=lambda: self._is_stopping)
            self.rank_writer.channel.leave()

    def _report(self, failure: Failure, options: WatchOptions, may_raise: bool) -> None:
        """The command prints the diagnosis, once the training has let go of its devices."""
        if self.rank_writer is not None and not failure.traces:
            # The trace was written while the step looked handled, so the other ranks do not know
            # yet.
            self.rank_writer.announce(failure, is_mid_step=True)
            self.rank_writer.await_others(failure, self.rank_writer.answer_seconds)
        if options.on_failure != "raise":
            say(f"nanhunt: {failure.headline()}. The training goes on.")
            if options.on_failure == "continue":
                # The state is spoiled, so later steps have nothing new to tell.
                self._owner = "nobody", True
            return
        self._is_stopping = True
        self.policy.log.write("stop", pid=os.getpid())
        if may_raise and not self._is_exiting:
            if threading.current_thread() is not threading.main_thread():
                exits.exit_now(_CAUGHT)
            raise SystemExit(_CAUGHT)


_current: Session | None = None


def open_session(settings: Mapping[str, Any]) -> Session:
    global _current
    _current = Session(settings)
    return _current


def current_session() -> Session | None:
    return _current


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if _current is not None:
            _current.is_suspended = True
            undo.callback(setattr, _current, "is_suspended", False)
            for hook in _current.hooks:
                undo.enter_context(hook.suspended())
        yield
