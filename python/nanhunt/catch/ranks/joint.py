"""The search for the step of birth, by all ranks in lockstep."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from nanhunt.catch.adapter import Adapter
from nanhunt.catch.investigator import is_artefact
from nanhunt.catch.ranks.channel import Absent
from nanhunt.catch.ranks.muster import Muster
from nanhunt.catch.ranks.timeline import Timeline
from nanhunt.catch.ranks.world import World
from nanhunt.catch.reporter import Failure
from nanhunt.catch.rerun import Rerun, Run
from nanhunt.step.recorder import Recorder, RecorderOptions


@dataclass
class Found:
    step: int
    recorder: Recorder
    # This rank's own, if it has one.
    symptom: dict[str, str] | None
    # The ranks that have one. If there are none, the failure did not recur.
    failing: list[int]
    strayed_at: int | None
    # Set if some ranks were lost while the step was recorded.
    absence: Absent | None = None


class JointSearch:
    """Every branch here goes by what all ranks have said, so that they run the same steps."""

    def __init__(
        self,
        adapter: Adapter,
        world: World,
        muster: Muster,
        timeline: Timeline,
        seconds: float,
    ) -> None:
        self._adapter = adapter
        self._world = world
        self._muster = muster
        self._timeline = timeline
        self._seconds = seconds
        self._reruns = {x.first: Rerun(adapter, x.window) for x in timeline.stretches}
        self._start = 0
        self._next: int | None = None
        self._connections = 0
        self._is_connected = False

    @contextlib.contextmanager
    def excursion(self, quiet: bool) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for stretch in self._timeline.stretches[:-1]:
                python_state = stretch.window.python_state
                undo.callback(python_state.load, python_state.save())
            undo.enter_context(list(self._reruns.values())[-1].excursion(quiet))
            undo.callback(self._world.disconnect)
            yield

    def find(self, noticed: int, seen: Failure, recording: RecorderOptions) -> Found:
        """`noticed` is the index of the first step at which any rank saw a fault."""
        for index in self._suspects(noticed):
            self._go_to(index)
            run = self._run(thorough=True, recording=recording)
            assert run.recorder is not None
            step, symptom = self._timeline.step(index), run.recorder.symptom()
            was_cut_off = symptom and symptom["kind"] == "raised" and self._is_cut_off(run)
            if symptom is not None and (was_cut_off or is_artefact(symptom, step, seen)):
                symptom = None
            try:
                said = self._exchange(run, fails=symptom is not None)
            except Absent as absence:
                if symptom is None:
                    raise
                return Found(step.number, run.recorder, symptom, [self._world.rank], None, absence)
            failing = [message["rank"] for message in said if message["fails"]]
            if failing:
                break
        assert run.recorder is not None
        strays = [x.strayed_at for x in self._reruns.values() if x.strayed_at is not None]
        return Found(step.number, run.recorder, symptom, failing, min(strays, default=None))

    def _is_cut_off(self, run: Run) -> bool:
        return self._world.has_lost_peer(run.error)

    def _suspects(self, noticed: int) -> range:
        timeline = self._timeline
        first = min(noticed, timeline.end())
        while first > timeline.stretches[0].first and not timeline.step(first - 1).is_proven:
            first -= 1
        said = self._muster.exchange(first=first, starts=timeline.starts(), end=timeline.end())
        common = set.intersection(*(set(message["starts"]) for message in said))
        usable = [start for start in common if start <= noticed]
        if not usable or any(message["end"] <= noticed for message in said):
            raise Absent("the ranks have no snapshot of the same step")
        first = max(min(message["first"] for message in said), min(usable))
        self._start = max(start for start in usable if start <= first)
        if first == noticed:
            return range(noticed, noticed + 1)
        self._go_to(first)
        for index in range(first, noticed + 1):
            run = self._run(thorough=True)
            reading = run.probe.read()
            fails = run.error is not None or reading.symptom is not None
            said = self._exchange(run, fails=fails, doubtful=reading.doubtful_gradients)
            if any(message["fails"] for message in said):
                return range(first, index + 1)
            if not any(message["doubtful"] for message in said):
                first = min(index + 1, noticed)
        return range(first, noticed + 1)

    def _exchange(self, run: Run, **details: bool) -> list[dict[str, int]]:
        said = self._muster.exchange(raised=run.error is not None, **details)
        if any(message["raised"] for message in said):
            self._world.recover(everywhere=True)
            self._is_connected = False
        return said

    def _go_to(self, index: int) -> None:
        if self._next is None or self._next > index:
            self._next = self._start
        while self._next < index:
            self._run()

    def _run(self, thorough: bool = False, recording: RecorderOptions | None = None) -> Run:
        assert self._next is not None
        if not self._is_connected:
            self._connections += 1
            name = f"{self._muster.name()}/connections-{self._connections}"
            self._world.connect(name, self._seconds)
            self._is_connected = True
        first = self._timeline.stretch_of(self._next).first
        if self._next == first:
            self._reruns[first].rewind()
        self._next += 1
        with self._world.together(self._seconds):
            run = self._reruns[first].run(thorough, recording)
        if run.error is not None:
            # The others may be waiting for this rank in the rest of the step.
            self._world.abandon_step()
            self._world.recover(everywhere=False)
        return run
