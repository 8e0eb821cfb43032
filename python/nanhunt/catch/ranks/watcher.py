"""The watcher of one rank among several."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nanhunt.catch.adapter import Adapter, Call
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.python_state import PythonState
from nanhunt.catch.ranks.channel import Absent
from nanhunt.catch.ranks.crew import SECONDS_AFTER_LOSS, Crew, peer_symptom
from nanhunt.catch.ranks.meeting import Inquiry, Interrupted, Suspicion
from nanhunt.catch.ranks.muster import Muster
from nanhunt.catch.ranks.patience import termination_deferred
from nanhunt.catch.ranks.timeline import SharedPace, Stretch, Timeline
from nanhunt.catch.ranks.world import World
from nanhunt.catch.reporter import Failure, Reporter
from nanhunt.catch.rerun import Window
from nanhunt.catch.store import Store
from nanhunt.catch.watcher import Watcher
from nanhunt.messages import warn
from nanhunt.step.recorder import Recorder

# How long a rank that can go no further waits for the others, before it takes them to be stuck.
_SECONDS_BEFORE_HANGING_UP = 3

_open_watchers: list["RankWatcher"] = []


def make_watcher(
    adapter: Adapter,
    options: WatchOptions,
    reporter: Reporter | None = None,
    store: Store | None = None,
    name: str = "step",
) -> Watcher:
    """`name` tells a program's watched functions apart, for ranks that do not all call each."""
    world = adapter.world()
    if world is None:
        return Watcher(adapter, options, reporter, store)
    for watcher in [watcher for watcher in _open_watchers if watcher.is_retired]:
        watcher.close()
    try:
        return RankWatcher(world, adapter, options, reporter, store, name)
    except Exception as problem:
        warn(f"nanhunt cannot reach the other ranks, so it will run no step again: {problem!r}")
        adapter.can_rerun = False
        return Watcher(adapter, options, reporter, store)


class RankWatcher(Watcher):
    """A fault that it sees is only a suspicion, until all ranks have come to a halt."""

    def __init__(
        self,
        world: World,
        adapter: Adapter,
        options: WatchOptions,
        reporter: Reporter | None,
        store: Store | None,
        name: str,
    ) -> None:
        super().__init__(adapter, options, reporter, store)
        self.is_retired = False
        self._pace: SharedPace = SharedPace(options)
        self._world = world
        self._crew = Crew(world, self._store, options, name)
        self._channel = self._crew.channel
        self._muster = Muster(self._channel, self._crew.answer_seconds, options.rank_timeout)
        self._timeline = Timeline()
        self._inquiry = Inquiry(
            adapter, options, self._crew, self._muster, self._timeline, self._investigator
        )
        self._investigator.as_kept = lambda trace: self._crew.as_stored(trace, failed=False)
        self._suspicion: Suspicion | None = None
        self._calls = 0
        self._next_shared = 0
        # Why the ranks no longer act together, once they do not.
        self._estrangement: str | None = None
        adapter.anyone = self._anyone
        self._channel.listen()
        world.before_shutdown(_close_all)
        _open_watchers.append(self)

    def begin(self, call: Call, step: int | None = None) -> None:
        self._calls += 1
        super().begin(call, step)

    def end(self, result: Any = None, error: BaseException | None = None) -> Any:
        if error is not None:
            with termination_deferred():
                self._conclude(result, error)
                if not self._is_broken:
                    self._guarded(self._end_broken_step, error)
                self._report(may_raise=False)
            return result
        result = self._conclude(result, None)
        try:
            result = result if self._is_broken else self._end_whole_step(result)
        except Exception as problem:
            self._break(problem)
        self._report(may_raise=True)
        return result

    def finish(self, may_raise: bool = True, everywhere: bool = False) -> None:
        if self._open is None and not self._is_broken:
            self._guarded(self._settle_all, None, False)
            self._guarded(self._halt_between_steps, may_raise, everywhere)
            self._report(may_raise)

    def retire(self) -> bool:
        """Another rank may yet need this one, so it stays until a new watcher takes its place."""
        self.is_retired = True
        return False

    def close(self) -> None:
        if self in _open_watchers:
            _open_watchers.remove(self)
            if self._open is None and not self._is_broken:
                self._guarded(self._take_leave)
                self._report(may_raise=False)
            self._stop()

    def _stop(self) -> None:
        self._is_broken, self._window = True, None
        self._timeline.stretches.clear()
        self._channel.leave()

    def _break(self, problem: Exception) -> None:
        super()._break(problem)
        self._stop()

    def _make_window(self, call: Call, number: int) -> None:
        index = self._calls - 1
        self._wants_snapshot |= index >= self._next_shared and self._pace.steps_left is not None
        super()._make_window(call, number)
        if self._pass_gate(2 * index, unfinished=None):
            super()._make_window(call, number)
        if self._pace.steps_left is not None:
            self._pace.steps_left = self._next_shared - (self._calls - 1)

    def _renew_window(self, call: Call, python_state: PythonState, recycled: Any) -> None:
        if self._suspicion is not None and self._timeline.stretches:
            # The state is no longer worth a copy, and the older copies are needed.
            self._window = self._timeline.stretches[-1].window
            return
        index, stretches = self._calls - 1, self._timeline.stretches
        earlier = stretches[-1].window if stretches else None
        bytes_per_step = earlier.nbytes // max(len(earlier.steps), 1) if earlier else 0
        if self._options.is_prompt:
            # All ranks have judged the last step.
            stretches.clear()
        else:
            recycled = self._timeline.make_room()
        super()._renew_window(call, python_state, recycled)
        assert self._window is not None
        is_shared = index >= self._next_shared
        stretches.append(Stretch(index, self._window, is_shared))
        if is_shared and not self._options.is_prompt:
            self._settle_next_snapshot(index, bytes_per_step)

    def _settle_next_snapshot(self, index: int, bytes_per_step: int) -> None:
        # At the first step, the others may be about to join.
        if self._estrangement or (index > 0 and not self._channel.is_whole()):
            self._pace.steps_left = None
            return
        key = self._muster.key(f"snapshot-after-{index}")
        period = self._channel.settle(key, self._pace.propose(bytes_per_step))
        # Multiples bring a rank that has fallen out of step back in.
        self._next_shared = (index // period + 1) * period
        self._pace.steps_left = self._next_shared - index

    def _investigate(self, position: int, seen: Failure, collapsed: bool = False) -> None:
        if self._suspicion is None:
            index = self._timeline.stretches[-1].first + position
            self._suspicion = Suspicion(index, seen, collapsed)

    def _from_live(self, recorder: Recorder, seen: Failure) -> None:
        assert self._window is not None
        self._investigate(len(self._window.steps) - 1, seen)

    def _keep(self, window: Window, recorder: Recorder | None, result: Any) -> Any:
        # A re-run for the kept step needs all ranks, even one that has no use for it.
        if self._suspicion is not None and recorder and not self._must_repeat(recorder):
            return result
        return super()._keep(window, recorder, result)

    def _anyone(self, objects: bool) -> bool:
        try:
            return objects if self._estrangement else self._muster.anyone(objects)
        except (Absent, RuntimeError) as problem:
            self._part_ways(problem)
            return objects

    def _part_ways(self, problem: Exception) -> None:
        self._estrangement = str(problem) if isinstance(problem, Absent) else repr(problem)
        warn(f"nanhunt now watches rank {self._world.rank} by itself: {self._estrangement}")

    def _pass_gate(self, gate: int, unfinished: BaseException | None) -> bool:
        """Says whether a failure was looked into."""
        if self._suspicion is None and (self._estrangement or self._muster.lets_pass(gate)):
            return False
        return self._halt(lambda: gate >= self._muster.meeting_gate(), unfinished)

    def _end_whole_step(self, result: Any) -> Any:
        window = self._window
        if self._options.is_prompt and self._anyone(self._suspicion is not None):
            # No rank has gone on, so all can take back this very step.
            window = window and replace(window, steps=list(window.steps))
            self._halt(lambda: True, None)
            if self._unreported and window and window.steps and self._options.on_failure == "skip":
                self._poisoned_by = None
                return self._undo(window, result)
            return result
        self._pass_gate(2 * self._calls - 1, unfinished=None)
        return result

    def _end_broken_step(self, error: BaseException) -> None:
        suspicion, index = self._suspicion, self._calls - 1
        is_own = suspicion is not None and suspicion.index == index
        if self._world.has_lost_peer(error) and not self._muster.is_alarmed:
            self._go_on_alone(error)
        elif self._world.has_lost_peer(error):
            self._suspicion = None if is_own and _was_raised(suspicion) else suspicion
            # In a ring, another rank may be waiting for this one rather than for the lost one.
            self._world.hang_up()
            self._halt(lambda: True, error)
        elif suspicion is None:
            self._pass_gate(2 * index + 1, unfinished=error)
        elif not (is_own and not self._muster.is_alarmed and self._write_alone(error, False)):
            self._halt(lambda: True, error, is_stranded=True)

    def _go_on_alone(self, error: BaseException) -> None:
        """Another rank is gone."""
        self._estrangement = "another rank was lost"
        suspicion = self._suspicion
        if suspicion is not None and _was_raised(suspicion):
            suspicion.seen.symptom = peer_symptom("a lost rank")
            suspicion.seen.notes.append("Another rank ended, or stopped answering, in this step.")
            if self._crew.has_stood_in(suspicion.seen.step):
                self._suspicion = None
        if self._suspicion is not None:
            self._write_alone(error, insists=True)

    def _halt_between_steps(self, may_raise: bool, everywhere: bool) -> None:
        if everywhere:
            if self._anyone(self._suspicion is not None or self._muster.is_alarmed):
                self._halt(lambda: True, None)
        elif self._suspicion is not None and may_raise and self._options.on_failure == "raise":
            self._halt(lambda: True, None, is_stranded=True)

    def _take_leave(self) -> None:
        self._settle_all(None, False)
        muster = self._muster
        if self._suspicion is None and not muster.is_alarmed and not self._estrangement:
            self._crew.linger(until=lambda: muster.is_alarmed)
        if self._suspicion is not None or muster.is_alarmed:
            self._halt(lambda: True, None, is_stranded=True)

    def _halt(
        self,
        is_due: Callable[[], bool],
        unfinished: BaseException | None,
        is_stranded: bool = False,
    ) -> bool:
        """Meets the other ranks if `is_due`. A stranded rank cannot go on to where they wait."""
        with termination_deferred():
            if self._estrangement is None and self.adapter.can_rerun:
                try:
                    self._muster.sound()
                    if not is_due():
                        return False
                    self._meet(unfinished, is_stranded)
                    return True
                except Interrupted as interruption:
                    self._part_ways(interruption)
                    self._close_case(interruption.failure)
                    return True
                except Exception as problem:
                    self._part_ways(problem)
            return self._suspicion is not None and self._write_alone(unfinished, insists=True)

    def _meet(self, unfinished: BaseException | None, is_stranded: bool) -> None:
        muster = self._muster
        muster.meeting_gate()
        if not muster.arrive(_SECONDS_BEFORE_HANGING_UP) and is_stranded:
            self._world.hang_up()
        muster.await_arrivals()
        self._settle(0)
        own = self._suspicion
        said = muster.exchange(
            index=own and own.index,
            step=own and own.seen.step,
            kind=own and own.seen.symptom["kind"],
            collapsed=own and own.collapsed,
            calls=self._calls,
            raised=unfinished is not None,
            is_poisoned=self._poisoned_by is not None,
            has_room=self._store.has_room(failed=True),
        )
        if any(message["raised"] for message in said):
            self._world.recover(everywhere=True)
        failure = None
        if any(message["is_poisoned"] for message in said):
            # What an earlier failure left on another rank has now spread to this one.
            if self._poisoned_by is None and own is not None:
                self._poisoned_by = own.seen
        elif any(message["index"] is not None for message in said):
            failure = self._inquiry.together(own, said)
        self._calls = max(message["calls"] for message in said)
        muster.dismiss(2 * self._calls - 2)
        self._close_case(failure)

    def _write_alone(self, unfinished: BaseException | None, insists: bool) -> bool:
        suspicion, crew = self._suspicion, self._crew
        assert suspicion is not None
        failure = suspicion.seen
        if self._store.has_room(failed=True) and failure.trace is None:
            is_unfinished = unfinished is not None and suspicion.index == self._calls - 1
            reason = self._estrangement or "this set-up is not supported"
            try:
                is_written = self.adapter.can_rerun and self._inquiry.alone(
                    suspicion, is_unfinished, insists
                )
            except Exception as problem:
                is_written, reason = False, repr(problem)
            if not (is_written or insists):
                return False
            crew.announce(failure, is_mid_step=True)
            if not is_written:
                self._inquiry.salvage(suspicion, reason)
            is_lost = self._world.has_lost_peer(unfinished)
            crew.await_others(failure, SECONDS_AFTER_LOSS if is_lost else crew.answer_seconds)
        self._close_case(failure)
        return True

    def _close_case(self, failure: Failure | None) -> None:
        self._suspicion, self._unreported = None, failure
        self._timeline.stretches.clear()
        self._next_shared, self._wants_snapshot = 0, True
        self._owed.clear()
        if self._window is not None:
            self._window.steps.clear()
            if failure is not None:
                self._start_afresh(failure)


def _was_raised(suspicion: Suspicion | None) -> bool:
    return suspicion is not None and suspicion.seen.symptom["kind"] == "raised"


def _close_all() -> None:
    for watcher in list(_open_watchers):
        watcher.close()
