"""Turns a suspicion into a trace of the step of birth."""

import math
from collections.abc import Callable
from dataclasses import replace

from nanhunt.catch.adapter import Adapter
from nanhunt.catch.history import History
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.reporter import Failure
from nanhunt.catch.rerun import PastStep, Rerun, Window
from nanhunt.catch.store import Store
from nanhunt.messages import warn
from nanhunt.step.recorder import Recorder, RecorderOptions, Writable

# Bad state that was found after the program changed it between steps, so perhaps no step's doing.
OUTSIDE_WRITE = {"kind": "state", "name": "state that was changed between steps"}
_NOT_REPRODUCED = (
    "The failure did not reproduce when the step was run again. The trace holds the batch, and "
    "the state as the re-run found it; the next failure will be traced live. Name what the step "
    "changes out of nanhunt's sight in state=, or run the training under `nanhunt record`."
)


class Investigator:
    def __init__(self, adapter: Adapter, options: WatchOptions, store: Store) -> None:
        self.history = History()
        # Set once a re-run has failed to show a failure.
        self.distrusts_reruns = False
        # What is written of a healthy step.
        self.as_kept: Callable[[Writable], Writable] = lambda trace: trace
        self._adapter = adapter
        self._store = store
        # Without a snapshot's worth of memory, the recorder must not copy the leaves either.
        self.recording = RecorderOptions(outside_writes=options.copies_parameters)

    def write(self, trace: Writable, failure: Failure) -> Failure:
        summary = {"step": failure.step, "symptom": failure.symptom, "notes": failure.notes}
        history = self.history.before(failure.step)
        failure.trace = self._store.write(trace, summary, history, failed=True)
        return failure

    def keep(self, recorder: Recorder, step: int) -> None:
        trace = self.as_kept(recorder)
        self._store.write(trace, {"step": step}, self.history.before(step), failed=False)

    def keep_by_rerun(self, window: Window) -> None:
        """Writes the window's last step, which was healthy."""
        step, rerun = window.steps[-1].number, Rerun(self._adapter, window)
        try:
            with rerun.excursion(quiet=True):
                rerun.go_to(len(window.steps) - 1)
                run = rerun.run(recording=self.recording)
                if run.error is not None:
                    raise run.error
                assert run.recorder is not None
                self.keep(run.recorder, step)
        except Exception as problem:
            warn(f"nanhunt could not record step {step}: {problem!r}")

    def investigate(
        self, window: Window, noticed: int, failure: Failure, collapsed: bool = False
    ) -> Failure | None:
        """`failure` is as it was seen, at position `noticed`. None if it turns out to be none."""
        if not self._store.has_room(failed=True):
            return failure
        reason = "in this set-up a re-run could hang"
        if self._adapter.can_rerun:
            rerun = Rerun(self._adapter, window)
            recording = replace(self.recording, excuses_gradients=not collapsed)
            try:
                with rerun.excursion(quiet=failure.symptom["kind"] == "gradient"):
                    return self._find_birth(rerun, window, noticed, failure, recording)
            except Exception as problem:
                reason = repr(problem)
        if failure.trace is None:
            self._salvage(window, noticed, failure, reason)
        return failure

    def _find_birth(
        self,
        rerun: Rerun,
        window: Window,
        noticed: int,
        failure: Failure,
        recording: RecorderOptions,
    ) -> Failure | None:
        for position in rerun.suspects(noticed):
            rerun.go_to(position)
            recorder = rerun.run(thorough=True, recording=recording).recorder
            assert recorder is not None
            symptom, step = recorder.symptom(), window.steps[position].number
            if symptom is not None and not is_artefact(symptom, window.steps[position], failure):
                if step != failure.step:
                    failure.notes.append(f"The failure was noticed at step {failure.step}.")
                if rerun.strayed_at is not None and rerun.strayed_at < step:
                    failure.notes.append(note_on_straying(rerun.strayed_at))
                failure.step, failure.symptom = step, symptom
                return self.write(recorder, failure)
        assert recorder is not None
        if symptom is not None:
            # A trace of this re-run would blame what the run never did.
            self._salvage(window, noticed, failure, "the re-run failed in another way")
            return failure
        if failure.symptom == OUTSIDE_WRITE or self._adapter.excuses(recorder):
            return None
        self.distrusts_reruns = True
        failure.step = step
        failure.notes.append(_NOT_REPRODUCED)
        warn(f"nanhunt: step {step} failed. {_NOT_REPRODUCED}")
        return self.write(recorder, failure)

    def _salvage(self, window: Window, noticed: int, failure: Failure, reason: str) -> None:
        self.distrusts_reruns = True
        warn(f"nanhunt could not run step {failure.step} again, to reproduce it: {reason}")
        failure.notes.append(
            f"The step could not be run again ({reason}). The trace holds its batch, and the "
            f"state from before step {window.steps[0].number}."
        )
        try:
            trace = self._adapter.salvage(window.snapshot, window.steps[noticed].content)
        except Exception as problem:
            warn(f"nanhunt could not save the batch of step {failure.step}: {problem!r}")
        else:
            if trace is not None:
                self.write(trace, failure)


def note_on_straying(step: int) -> str:
    return (
        f"From step {step} on, the re-run's losses differed from the run's, so the state in the "
        "trace is not exactly the run's."
    )


def is_artefact(symptom: dict[str, str], step: PastStep, seen: Failure) -> bool:
    """A re-run may fail for reasons of its own: a spent iterator, state that was not restored."""
    if symptom["kind"] == "raised":
        return seen.symptom["kind"] != "raised" or step.number != seen.step
    reading = step.reading
    had_finite_loss = (
        reading is not None and reading.loss is not None and math.isfinite(reading.loss)
    )
    return symptom["kind"] == "loss" and had_finite_loss
