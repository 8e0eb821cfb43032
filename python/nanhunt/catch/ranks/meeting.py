"""What the ranks do once they have come to a halt: find the step, write it and diagnose it."""

from dataclasses import dataclass, replace

from nanhunt.catch.adapter import Adapter
from nanhunt.catch.diagnosis import Diagnosis, diagnose
from nanhunt.catch.investigator import OUTSIDE_WRITE, Investigator, note_on_straying
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.ranks.channel import Absent, Message
from nanhunt.catch.ranks.crew import Crew, peer_symptom, traces_in
from nanhunt.catch.ranks.joint import Found, JointSearch
from nanhunt.catch.ranks.muster import Muster
from nanhunt.catch.ranks.timeline import Timeline
from nanhunt.catch.reporter import Failure
from nanhunt.catch.rerun import Rerun, Window
from nanhunt.messages import warn
from nanhunt.step.recorder import Writable

_NOT_REPRODUCED = (
    "The failure did not reproduce when the ranks ran the step again. Name what the step changes "
    "out of nanhunt's sight in state=, or run the training under `nanhunt record`."
)


class Interrupted(Absent):
    """Ranks were lost, but only after this one had recorded its failure."""

    def __init__(self, absence: Absent, failure: Failure) -> None:
        super().__init__(str(absence))
        self.failure = failure


@dataclass
class Suspicion:
    """A fault that this rank has seen."""

    index: int
    seen: Failure
    collapsed: bool = False


@dataclass
class Inquiry:
    """All that a rank needs to look into a failure, with the others or without them."""

    adapter: Adapter
    options: WatchOptions
    crew: Crew
    muster: Muster
    timeline: Timeline
    investigator: Investigator

    def together(self, own: Suspicion | None, said: list[Message]) -> Failure | None:
        """`said` has the suspicions of all ranks. None if they turn out to be groundless."""
        first = min((x for x in said if x["index"] is not None), key=lambda x: x["index"])
        is_own = own is not None and own.index == first["index"]
        failure = Failure(first["step"], peer_symptom(f"rank {first['rank']}"))
        failure = own.seen if own is not None and is_own else failure
        if not all(message["has_room"] for message in said):
            return failure
        world, seconds = self.crew.world, self.options.rank_timeout
        search = JointSearch(self.adapter, world, self.muster, self.timeline, seconds)
        collapsed = any(message["collapsed"] for message in said)
        recording = replace(self.investigator.recording, excuses_gradients=not collapsed)
        with search.excursion(quiet=first["kind"] == "gradient"):
            found = search.find(first["index"], failure, recording)
            if not found.failing and self._is_excused(found, failure if is_own else None):
                return None
            _describe(found, failure)
            self.crew.claim(failure.step)
            self._write(found.recorder, failure)
        if found.absence is not None:
            raise Interrupted(found.absence, failure)
        is_origin = found.symptom is not None and world.is_origin(found.recorder)
        self._share_diagnosis(failure, is_origin)
        return failure

    def alone(self, suspicion: Suspicion, is_unfinished: bool, insists: bool) -> bool:
        """Runs the step again without the other ranks, and says whether it wrote a trace.

        Unless it `insists`, it writes only one that shows a failure.
        """
        stretch, failure = self.timeline.stretch_of(suspicion.index), suspicion.seen
        snapshot = stretch.window.snapshot if stretch.first == suspicion.index else None
        world = self.crew.world
        if snapshot is None and (not is_unfinished or self.adapter.state_is_bad(None)):
            return False
        world.recover(everywhere=False)
        step = self.timeline.step(suspicion.index)
        rerun = Rerun(self.adapter, Window(snapshot, stretch.window.python_state, [step]))
        with rerun.excursion():
            rerun.rewind()
            with world.alone():
                run = rerun.run(thorough=True, recording=self.investigator.recording)
            world.recover(everywhere=False)
            assert run.recorder is not None
            symptom = run.recorder.symptom()
            if symptom is not None and symptom["kind"] == "raised":
                is_same = failure.symptom == {"kind": "raised", "name": type(run.error).__name__}
                symptom = symptom if is_same and not world.has_lost_peer(run.error) else None
            if symptom is None and not insists:
                return False
            failure.symptom = symptom or failure.symptom
            failure.notes.append("This rank ran the step again alone, as far as it could.")
            self._write(run.recorder, failure)
        return True

    def salvage(self, suspicion: Suspicion, reason: str) -> None:
        failure, stretch = suspicion.seen, self.timeline.stretch_of(suspicion.index)
        held = [x.window for x in self.timeline.stretches if x.window.snapshot and x.window.steps]
        window = stretch.window if stretch.window.snapshot is not None else held[0]
        warn(f"nanhunt could not run step {failure.step} again, to reproduce it: {reason}")
        failure.notes.append(
            f"The step could not be run again ({reason}). The trace holds its batch, and the "
            f"state from before step {window.steps[0].number}."
        )
        trace = self.adapter.salvage(window.snapshot, self.timeline.step(suspicion.index).content)
        if trace is not None:
            self._write(trace, failure)

    def _write(self, trace: Writable, failure: Failure) -> None:
        self.crew.write(trace, failure, self.investigator.history.before(failure.step))

    def _is_excused(self, found: Found, own: Failure | None) -> bool:
        excuses = self.adapter.excuses(found.recorder)
        stands = own is not None and not excuses and own.symptom != OUTSIDE_WRITE
        return not any(message["stands"] for message in self.muster.exchange(stands=stands))

    def _share_diagnosis(self, failure: Failure, is_origin: bool) -> None:
        """One rank makes it: one that is sure to have the origin's trace on its own disk."""
        seconds = self.options.diagnosis_seconds
        try:
            trace = failure.trace and str(failure.trace)
            said = self.muster.exchange(trace=trace, is_origin=is_origin)
            failure.traces = traces_in(said)
            speaker = max(said, key=lambda message: message["is_origin"])["rank"]
            is_speaker = speaker == self.crew.world.rank and bool(failure.traces)
            diagnosis = diagnose(failure.traces, seconds) if is_speaker else None
            said = self.muster.exchange(seconds, diagnosis=diagnosis)
        except (Absent, RuntimeError) as problem:
            failure.notes.append(f"Not all ranks finished writing: {problem}.")
            return
        shared = said[speaker]["diagnosis"]
        failure.diagnosis = shared and Diagnosis(*shared)
        failure.is_told_elsewhere = not is_speaker and shared is not None


def _describe(found: Found, failure: Failure) -> None:
    if found.step != failure.step:
        failure.notes.append(f"The failure was noticed at step {failure.step}.")
    if found.strayed_at is not None and found.strayed_at < found.step:
        failure.notes.append(note_on_straying(found.strayed_at))
    failure.step = found.step
    if found.failing:
        failure.symptom = found.symptom or peer_symptom(f"rank {found.failing[0]}")
    else:
        failure.notes.append(_NOT_REPRODUCED)
