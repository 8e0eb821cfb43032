"""What the hook of each framework shares under `nanhunt record`: options, steps and the stop."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from nanhunt.catch.adapter import Adapter, Reading
from nanhunt.catch.history import History, ScaleWatch
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.ranks.crew import SECONDS_AFTER_LOSS, Crew
from nanhunt.catch.ranks.patience import termination_deferred
from nanhunt.catch.ranks.watcher import make_watcher
from nanhunt.catch.ranks.world import World
from nanhunt.catch.reporter import Failure, Reporter
from nanhunt.catch.store import Store
from nanhunt.catch.watcher import Watcher
from nanhunt.launch import mailbox
from nanhunt.messages import say
from nanhunt.step.recorder import Writable

_CAUGHT = 4


class Hook:
    """What `install` gives back."""

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        """Steps aside for a `nanhunt.record` block. `Session.is_suspended` is true meanwhile."""
        return contextlib.nullcontext()

    def finish(self) -> None:
        """Judges the last step, at exit. The session finishes its watchers by itself."""


class Session(Reporter):
    """A hook that has a function to call uses `watcher`. One that records live uses `note`,
    `keep` and `fail`. Either asks `claim` before it takes anything for a step.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.options = WatchOptions(
            path=settings["path"],
            keep_every=settings.get("keep_every"),
            max_traces=sys.maxsize,
            diagnosis_seconds=0,
            keep_tensors=settings.get("keep_tensors", "all"),
        )
        # Earlier steps are counted, but run unrecorded and unchecked.
        self.from_step: int = settings.get("from_step", 0)
        self.hooks: list[Hook] = []
        self.is_suspended = False
        # The other ranks, for a hook that records live.
        self.crew: Crew | None = None
        self._store = Store(self.options.path, self.options.max_traces)
        self._store.identity = {"run": settings["run"], "started": settings["started"]}
        self._history = History()
        self._scale = ScaleWatch()
        self._watchers: list[Watcher] = []
        self._owner: tuple[str, bool] | None = None
        self._has_skipped = self._has_checked = False
        self._is_exiting = False
        self._has_failed = False

    def claim(self, framework: str, trains: bool = True) -> bool:
        """Whether the steps of this process are this framework's.

        The first to ask gets them, but one that trains takes them from one that does not, such
        as a framework that only loads the data.
        """
        if self._has_failed:
            # The program has swallowed the request to exit.
            self._exit_now()
        if self._owner is None or (trains and not self._owner[1]):
            self._owner = framework, trains
            mailbox.tell("stepped", framework=framework, trains=trains)
        return self._owner[0] == framework

    def skips(self, step: int) -> bool:
        """Whether a step that has run, or is running, comes before `--from-step`."""
        is_early = step < self.from_step
        self._has_skipped |= is_early
        self._has_checked |= not is_early
        return is_early

    def join(self, world: World) -> None:
        self.crew = Crew(world, self._store, self.options, "record")
        self.crew.channel.listen()

    def watcher(self, adapter: Adapter, first_step: int = 0) -> Watcher:
        """A watcher that writes where the command was told to, and stops the process."""
        options = replace(self.options, first_step=first_step)
        self._watchers.append(make_watcher(adapter, options, self, self._store))
        return self._watchers[-1]

    def release(self, watcher: Watcher) -> None:
        """Lets go of a watcher that has finished."""
        self._watchers.remove(watcher)

    def note(self, step: int, reading: Reading) -> str | None:
        """Adds a step to the history. Gives a sentence if the loss scale has collapsed."""
        self._history.add(step, reading)
        return self._scale.collapse(step, reading)

    def keep(self, trace: Writable, step: int) -> None:
        """Writes a healthy step for which `options.keeps(step)` holds."""
        trace = trace if self.crew is None else self.crew.as_stored(trace, failed=False)
        self._store.write(trace, {"step": step}, self._history.before(step), failed=False)

    def fail(self, trace: Writable, failure: Failure, may_raise: bool = True) -> None:
        """Writes a bad step, and stops the process unless an exception is about to."""
        with termination_deferred():
            self.write(trace, failure)
            self.report(failure, may_raise)

    def write(self, trace: Writable, failure: Failure) -> None:
        """With several ranks, it returns once all have written the step."""
        history, crew = self._history.before(failure.step), self.crew
        if crew is None:
            summary = {"step": failure.step, "symptom": failure.symptom, "notes": failure.notes}
            failure.trace = self._store.write(trace, summary, history, failed=True)
            return
        crew.announce(failure, is_mid_step=self._is_exiting)
        crew.write(trace, failure, history)
        is_lost = failure.symptom["kind"] == "peer"
        crew.await_others(failure, SECONDS_AFTER_LOSS if is_lost else self.options.rank_timeout)

    def report(self, failure: Failure, may_raise: bool) -> None:
        """The command prints the diagnosis, once the training has let go of its devices."""
        if failure.trace is None:
            # With nothing to show for it, stopping the training would only do harm.
            say(f"nanhunt: {failure.headline()}. The training goes on unrecorded.")
            mailbox.tell("blind", reason=f"{failure.headline()}, and left no trace")
            self._owner = "nobody", True
            return
        self._has_failed = True
        mailbox.tell(
            "caught", headline=failure.headline(), traces=list(map(str, failure.all_traces()))
        )
        if may_raise and not self._is_exiting:
            if threading.current_thread() is not threading.main_thread():
                self._exit_now()
            raise SystemExit(_CAUGHT)

    def finish(self) -> None:
        self._is_exiting = True
        with termination_deferred():
            for hook in self.hooks:
                if not self._has_failed:
                    hook.finish()
        for watcher in self._watchers:
            if not self._has_failed:
                watcher.close()
        if self._has_skipped and not self._has_checked:
            mailbox.tell("blind", reason=f"the run ended before --from-step {self.from_step}")
        if self.crew is not None:
            self.crew.linger(until=lambda: self._has_failed)
            self.crew.channel.leave()

    def _exit_now(self) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(_CAUGHT)


_current: Session | None = None


def open_session(settings: Mapping[str, Any]) -> Session:
    global _current
    _current = Session(settings)
    return _current


def is_under_record() -> bool:
    """If so, `watch` and the callbacks leave the steps to the command."""
    return _current is not None


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if _current is not None:
            _current.is_suspended = True
            undo.callback(setattr, _current, "is_suspended", False)
            for hook in _current.hooks:
                undo.enter_context(hook.suspended())
        yield
