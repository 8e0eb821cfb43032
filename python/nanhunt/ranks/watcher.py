"""The watcher of one rank among several. All hold back the same update, and re-run its step."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nanhunt.catch.adapter import Adapter, PendingReading, StepCall
from nanhunt.catch.diagnosis import Diagnosis, diagnose
from nanhunt.catch.failure import Failure, report
from nanhunt.catch.host_memory import lack_of_memory
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.rerun import (
    SPIKE,
    PastStep,
    Rerun,
    batch_only_trace,
    recording_of,
    rerun,
)
from nanhunt.catch.spike_detector import Spike
from nanhunt.catch.watcher import Report, Watcher
from nanhunt.catch.world import World
from nanhunt.messages import warn
from nanhunt.ranks.channel import RanksAbsent
from nanhunt.ranks.consensus import Consensus
from nanhunt.ranks.timeouts import termination_deferred
from nanhunt.ranks.writer import SECONDS_AFTER_LOSS, RankWriter, peer_symptom, traces_in
from nanhunt.step.recorder import Recorder
from nanhunt.step.rule import Reading, Symptom

# How long a failed rank waits at the barrier, before it takes the others to be stuck.
_SECONDS_BEFORE_HANGING_UP = 3
# Another rank may need any step since the last update to be run again.
_MAX_ACCUMULATED_STEPS = 64

_open_watchers: list["RankWatcher"] = []


def make_watcher(
    adapter: Adapter, options: WatchOptions, name: str = "step", report: Report = report
) -> Watcher:
    """`name` tells watched functions apart, since not every rank need call each of them."""
    world = adapter.world()
    if world is not None:
        for watcher in [watcher for watcher in _open_watchers if watcher.is_retired]:
            watcher.close()
        try:
            return RankWatcher(world, adapter, options, name, report)
        except Exception as problem:
            warn(f"nanhunt cannot reach the other ranks, so it will run no step again: {problem!r}")
            adapter.can_rerun = False
    return Watcher(adapter, options, name, report)


class RankWatcher(Watcher):
    def __init__(
        self, world: World, adapter: Adapter, options: WatchOptions, name: str, report: Report
    ) -> None:
        super().__init__(adapter, options, name, report)
        self.is_retired = False
        self._world = world
        self._rank_writer = RankWriter(world, self.policy, name)
        self._consensus = Consensus(self._rank_writer.channel, options.rank_timeout)
        # The steps since the last update, by the number of calls before each.
        self._recent: dict[int, PastStep] = {}
        self._has_updated = True
        # Whether all ranks know that the open step has failed.
        self._is_agreed = False
        # How many spikes the ranks have claimed, and whether the open step is one of them.
        self._spikes = 0
        self._is_spike = False
        # Why the ranks no longer act together, once they do not.
        self._why_alone: str | None = None
        self._rank_writer.channel.listen()
        world.before_shutdown(_close_all)
        _open_watchers.append(self)

    def end(self, result: Any = None, error: BaseException | None = None) -> Any:
        if error is None:
            return super().end(result)
        with termination_deferred():
            return super().end(result, error)

    def retire(self) -> None:
        """Another rank may yet need this one, so it stays until a new watcher takes its place."""
        self.is_retired = True

    def close(self) -> None:
        if self in _open_watchers:
            _open_watchers.remove(self)
            last = self._last
            with termination_deferred():
                super().close()
                if last is not None and not self._why_alone:
                    self._rank_writer.linger(until=lambda: self._consensus.is_alarmed)
                    if self._consensus.is_alarmed:
                        reading = Reading([peer_symptom("another rank")])
                        self._report_if_any(self._guarded(self._judge, last, reading, False), False)
            self._recent.clear()
            self._rank_writer.channel.leave()

    def wants_state(self, reading: Reading) -> bool:
        if not self._shares_spikes():
            return super().wants_state(reading)
        return self._is_spike and not lack_of_memory(self.adapter.state_bytes() * _ranks_on_host())

    def _shares_spikes(self) -> bool:
        """Whether a spike is run again by all ranks. Only replicas can do that alone."""
        return self._options.spikes and not (self._why_alone or self._world.is_replicated())

    def _judge(self, step: PastStep, reading: Reading, is_new: bool) -> Failure | None:
        failure = super()._judge(step, reading, is_new)
        if self._is_spike and failure is None and step is self._last:
            with contextlib.suppress(Exception), self._rerun_spike_together(step):
                pass
        return failure

    def _write_spike(self, step: PastStep, spike: Spike) -> Path | None:
        alone = partial(self._world.alone, skips_all_reduce=True)
        if self._is_spike:
            recording = self._rerun_spike_together(step)
        elif step.recorder is not None or not self._world.is_sharded():
            recording = recording_of(self.adapter, step, SPIKE, alone)
        else:
            raise RuntimeError("shards run only a step with an update again; use `nanhunt record`")
        with recording as recorder:
            return self.policy.write_spike(recorder, spike)

    @contextlib.contextmanager
    def _rerun_spike_together(self, step: PastStep) -> Iterator[Recorder]:
        """Runs a spike again on all ranks, of which one writes it."""
        world, seconds, self._is_spike = self._world, self._options.rank_timeout, False
        is_able = self.adapter.can_rerun and self.adapter.can_rewind(step.content)
        try:
            messages = self._consensus.all_gather(is_able=is_able and step.error is None)
        except RanksAbsent as problem:
            self._leave_consensus(problem)
            raise
        if not all(message["is_able"] for message in messages):
            raise RuntimeError("not every rank has a copy of the state from before its update")
        try:
            world.recover(everywhere=True)
            world.connect(f"{self._rank_writer.channel.name}/spike-{self._spikes}", seconds)
            together = partial(world.together, seconds)
            with recording_of(
                self.adapter, replace(step, recorder=None), SPIKE, together
            ) as recorder:
                yield recorder
        except Exception:
            # The others may be waiting for this rank in the rest of the step.
            world.abandon_step()
            raise
        finally:
            world.recover(everywhere=True)
            world.disconnect()

    def _open_step(self, call: StepCall, number: int) -> None:
        if self._has_updated:
            self._recent.clear()
        self._is_agreed = self._is_spike = False
        super()._open_step(call, number)
        assert self._last is not None
        self._recent[self._steps_run] = self._last
        self._recent.pop(self._steps_run - _MAX_ACCUMULATED_STEPS, None)

    def _holds(self, reading: Reading) -> bool:
        fails = super()._holds(reading)
        shares_spikes = self._shares_spikes()
        if shares_spikes:
            # A claim that is made before the vote is known to all ranks after it.
            super().wants_state(reading)
        if not self._is_agreed:
            self._is_agreed = self._vote(fails) if self._needs_votes() else reading.has("gradient")
        if shares_spikes and not self._why_alone:
            with contextlib.suppress(RuntimeError):
                earlier, self._spikes = self._spikes, self._rank_writer.spikes_claimed()
                self._is_spike |= self._spikes > earlier
        return fails or self._is_agreed

    def _is_poisoned(self, call: StepCall | None) -> bool:
        """One shard that keeps its NaN spoils the next step of every rank."""
        is_own = super()._is_poisoned(call)
        goes_on = self._options.on_failure == "continue" and self._is_agreed
        return (goes_on and not self._why_alone and self._vote(is_own)) or is_own

    def _needs_votes(self) -> bool:
        """Replicas all see the same gradients, and so stop at the same update by themselves."""
        is_needless = self._world.is_replicated() and self._options.on_failure == "raise"
        return not (is_needless or self._why_alone)

    def _vote(self, has_failed: bool) -> bool:
        try:
            return self._consensus.vote(has_failed)
        except (RanksAbsent, RuntimeError) as problem:
            self._leave_consensus(problem)
            return False

    def _leave_consensus(self, problem: Exception) -> None:
        self._why_alone = str(problem) if isinstance(problem, RanksAbsent) else repr(problem)
        warn(f"nanhunt now watches rank {self._world.rank} by itself: {self._why_alone}")

    def _read(self, step: PastStep, pending: PendingReading) -> Reading:
        reading = super()._read(step, pending)
        self._has_updated = reading.updates or not reading.trains
        if self._world.has_lost_peer(step.error):
            return self._read_after_lost_peer(step, reading.without("raised"))
        if reading.updates and step.error is None and self._needs_votes() and not self._is_agreed:
            # An update, or what follows it, may spoil a single shard.
            self._is_agreed = self._vote(self._fails(reading))
        if self._is_agreed and not self._fails(reading):
            return replace(reading, faults=[peer_symptom("another rank")], is_tentative=False)
        return reading

    def _read_after_lost_peer(self, step: PastStep, reading: Reading) -> Reading:
        """Another rank has ended, or has hung up to bring this one to the barrier."""
        if self._consensus.is_alarmed:
            # In a ring, a third rank may be waiting for this one rather than for the lost one.
            self._world.hang_up()
            self._is_agreed = True
            return reading.adding("peer", "another rank")
        self._why_alone = "another rank was lost"
        if reading.faults:
            return replace(reading, updates=True)
        if not self._rank_writer.has_stood_in(step.number):
            # Without a NaN this is no failure of nanhunt's kind, but the step is still written.
            notes = ["Another rank ended, or stopped answering, in this step."]
            self._write_alone(step, Failure(step.number, peer_symptom("a lost rank"), notes))
        return reading

    def _write(self, step: PastStep, seen: Reading, failure: Failure) -> None:
        if failure.is_handled:
            # The training goes on, so the other ranks cannot be asked.
            return
        needs_others = self._is_agreed or self._world.is_sharded()
        with termination_deferred():
            if needs_others and self.adapter.can_rerun and not self._why_alone:
                try:
                    self._write_together(step, failure)
                except Exception as problem:
                    self._leave_consensus(problem)
                finally:
                    self._world.disconnect()
                    self._consensus.next_round()
            if failure.trace is None:
                self._write_alone(step, failure)

    def _write_together(self, step: PastStep, failure: Failure) -> None:
        consensus, world, seconds = self._consensus, self._world, self._options.rank_timeout
        consensus.raise_alarm()
        if not consensus.barrier(_SECONDS_BEFORE_HANGING_UP) and not self._is_agreed:
            world.hang_up()
        own = next((index for index, past in self._recent.items() if past is step), 0)
        messages = consensus.all_gather(index=own, first=min(self._recent))
        index = min(message["index"] for message in messages)
        if any(message["first"] > index for message in messages):
            raise RanksAbsent("some ranks have made the update already")
        step = self._recent[index]
        failure.step = step.number
        world.recover(everywhere=True)
        world.connect(f"{self._rank_writer.channel.name}/{consensus.key('connections')}", seconds)
        with rerun(self.adapter, step, within=lambda: world.together(seconds)) as run:
            if run.error is not None:
                # The others may be waiting for this rank in the rest of the step.
                world.abandon_step()
            symptom, absence = self._symptom_in(run, step), None
            try:
                failing = [
                    x["rank"] for x in consensus.all_gather(fails=bool(symptom)) if x["fails"]
                ]
            except RanksAbsent as problem:
                failing, absence = [world.rank] if symptom else [], problem
            if failing:
                failure.symptom = symptom or peer_symptom(f"rank {failing[0]}")
            else:
                failure.notes.append(run.why_no_symptom())
            self._rank_writer.claim(failure.step)
            self._rank_writer.write(run.recorder, failure)
            is_origin = symptom is not None and world.is_origin(run.recorder)
        world.recover(everywhere=True)
        if absence is not None:
            raise absence
        self._share_diagnosis(failure, is_origin)

    def _symptom_in(self, run: Rerun, step: PastStep) -> Symptom | None:
        reading = run.recorder.reading().ignoring(self._options.ignore)
        # After a lost peer, the re-run may trip over what the broken step left behind.
        is_lost = any(map(self._world.has_lost_peer, (step.error, run.error)))
        is_own = type(run.error) is type(step.error) and not is_lost
        return (reading if is_own else reading.without("raised")).symptom

    def _share_diagnosis(self, failure: Failure, is_origin: bool) -> None:
        """One rank diagnoses for all: that of the birth, whose trace is surely on its own disk."""
        seconds = self._options.diagnosis_seconds
        messages = self._consensus.all_gather(
            trace=failure.trace and str(failure.trace), is_origin=is_origin
        )
        failure.traces = traces_in(messages)
        diagnosing_rank = max(messages, key=lambda message: message["is_origin"])["rank"]
        diagnoses = diagnosing_rank == self._world.rank and bool(failure.traces)
        diagnosis = diagnose(failure.traces, seconds) if diagnoses else None
        shared = self._consensus.all_gather(seconds, diagnosis=diagnosis)[diagnosing_rank][
            "diagnosis"
        ]
        failure.diagnosis = shared and Diagnosis(*shared)
        failure.is_told_elsewhere = not diagnoses and shared is not None

    def _write_alone(self, step: PastStep, failure: Failure) -> None:
        rank_writer, world, reason = self._rank_writer, self._world, "this set-up is not supported"
        rank_writer.announce(failure, is_mid_step=True)
        try:
            if self.adapter.can_rerun:
                world.recover(everywhere=False)
                with rerun(self.adapter, step, within=world.alone) as run:
                    world.recover(everywhere=False)
                    failure.symptom = self._symptom_in(run, step) or failure.symptom
                    failure.notes.append("This rank ran the step again alone, as far as it could.")
                    rank_writer.write(run.recorder, failure)
        except Exception as problem:
            reason = repr(problem)
        if failure.trace is None and (
            trace := batch_only_trace(self.adapter, step, failure, reason)
        ):
            rank_writer.write(trace, failure)
        is_lost = world.has_lost_peer(step.error)
        rank_writer.await_others(
            failure, SECONDS_AFTER_LOSS if is_lost else rank_writer.answer_seconds
        )


def _ranks_on_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _close_all() -> None:
    for watcher in list(_open_watchers):
        watcher.close()
