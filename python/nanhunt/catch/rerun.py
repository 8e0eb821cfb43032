"""Runs the steps since the last snapshot again, to record the one in which a failure was born."""

import contextlib
import io
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nanhunt.catch.adapter import Adapter, Call, Probe, Reading
from nanhunt.catch.python_state import PythonState, SavedPython
from nanhunt.step.recorder import Recorder, RecorderOptions

_thread = threading.local()


def replaying() -> bool:
    """Whether nanhunt is running a step again. Test it to leave out logging and checkpoints."""
    return getattr(_thread, "replaying", False)


@contextlib.contextmanager
def replay(quiet: bool = False) -> Iterator[None]:
    """`quiet` is for a healthy run, which has to print what it prints alone."""
    before, _thread.replaying = replaying(), True
    try:
        with contextlib.redirect_stdout(io.StringIO()) if quiet else contextlib.nullcontext():
            yield
    finally:
        _thread.replaying = before


@dataclass(slots=True)
class PastStep:
    number: int
    content: Any
    python: SavedPython
    thorough: bool
    reading: Reading | None = None

    @property
    def is_proven(self) -> bool:
        """Whether all was finite when it ended."""
        reading = self.reading
        return bool(
            self.thorough and reading and not (reading.symptom or reading.doubtful_gradients)
        )


@dataclass
class Window:
    """A snapshot, and the steps that have run since."""

    snapshot: Any
    python_state: PythonState
    steps: list[PastStep] = field(default_factory=list)
    nbytes: int = 0


class Run(NamedTuple):
    probe: Probe
    result: Any
    error: Exception | None
    recorder: Recorder | None


class Rerun:
    def __init__(self, adapter: Adapter, window: Window) -> None:
        # The first step whose loss differed from what it had been.
        self.strayed_at: int | None = None
        self._adapter = adapter
        self._window = window
        self._position: int | None = None

    @contextlib.contextmanager
    def excursion(self, quiet: bool = False) -> Iterator[None]:
        python_state = self._window.python_state
        present = python_state.save()
        try:
            with self._adapter.excursion(), replay(quiet):
                yield
        finally:
            python_state.load(present)

    def suspects(self, noticed: int) -> range:
        """The positions of the steps that may have borne a failure seen at position `noticed`."""
        steps = self._window.steps
        first = noticed
        while first > 0 and not steps[first - 1].is_proven:
            first -= 1
        if first == noticed:
            return range(noticed, noticed + 1)
        self.go_to(first)
        for position in range(first, noticed + 1):
            run = self.run(thorough=True)
            reading = run.probe.read()
            if run.error is not None or reading.symptom is not None:
                return range(first, position + 1)
            # Bad gradients may be waiting for an update, which is when they show.
            if not reading.doubtful_gradients:
                first = min(position + 1, noticed)
        return range(first, noticed + 1)

    def go_to(self, position: int) -> None:
        """Brings the state to where it was before the step at `position`."""
        if self._position is None or self._position > position:
            self.rewind()
        assert self._position is not None
        while self._position < position:
            self.run()

    def rewind(self) -> None:
        """A window without a snapshot starts from the state as it is."""
        if self._window.snapshot is not None:
            self._adapter.restore(self._window.snapshot)
        self._position = 0

    def prepare(self) -> Call:
        assert self._position is not None
        step = self._window.steps[self._position]
        self._window.python_state.load(step.python)
        return self._adapter.recall(step.content)

    def run(self, thorough: bool = False, recording: RecorderOptions | None = None) -> Run:
        assert self._position is not None
        adapter, step, call = self._adapter, self._window.steps[self._position], self.prepare()
        self._position += 1
        recorder = None if recording is None else adapter.start_recording(call, recording)
        result, error = None, None
        try:
            adapter.begin(call, thorough)
            result = adapter.invoke(call)
        except Exception as raised:
            error = raised
        finally:
            if recorder is not None:
                adapter.stop_recording(recorder, result, error)
            probe = adapter.end(result, thorough)
        if self.strayed_at is None and recorder is None and step.reading is not None:
            before, now = step.reading.loss, probe.read().loss
            if repr(before) != repr(now):
                self.strayed_at = step.number
        return Run(probe, result, error, recorder)
