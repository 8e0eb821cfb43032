"""`with nanhunt.record(path)`: records one block of code."""

import functools
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from nanhunt.catch.options import as_trace_limit
from nanhunt.frameworks import choose_framework, imported_frameworks
from nanhunt.launch.session import current_session, suspended
from nanhunt.messages import say, warn
from nanhunt.private import Unsupported
from nanhunt.step.recorder import Recorder, make_recorder
from nanhunt.step.rule import Reading, Verdict, judge
from nanhunt.trace.graph import MAX_TRACE_BYTES
from nanhunt.trace.hdf5_writer import amend_summary


class Trace:
    """A recording in progress. Leaving its `with` block writes it to `path`.

    Frameworks import each other, so every imported one gets a recorder. The one that saw the most
    ops is written.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        framework: str | None = None,
        max_trace_bytes: int = MAX_TRACE_BYTES,
    ) -> None:
        self.path = Path(path).absolute()
        self._max_bytes = as_trace_limit(max_trace_bytes)
        self._frameworks = [choose_framework(framework)] if framework else imported_frameworks()
        self._open: list[Recorder] = []
        self._is_entered = False
        self._absent: dict[str, Exception] = {}
        self._undo = ExitStack()

    @property
    def _recorders(self) -> list[Recorder]:
        if not self._is_entered:
            raise RuntimeError(f"{self.path} is finished; use the trace inside its `with` block")
        return self._open

    def input(self, name: str, value: Any, batch_axis: int = 0) -> None:
        """Says that `value`, a tensor or lists and dicts of them, is the batch."""
        for recorder in self._recorders:
            recorder.input(name, value, batch_axis)

    def output(self, name: str, value: Any) -> None:
        """Adds `value`, a tensor or lists and dicts of them, to the outputs."""
        for recorder in self._recorders:
            recorder.output(name, value)

    def __enter__(self) -> "Trace":
        if _open_traces:
            raise RuntimeError("nanhunt is recording already, and recordings do not nest")
        self._undo.enter_context(suspended())
        for framework in self._frameworks:
            try:
                recorder = make_recorder(framework.name)
                recorder.start()
            except Exception as failure:
                # It matters only if the block turns out to use this framework.
                self._absent[framework.name] = failure
            else:
                self._open.append(recorder)
        if not self._open:
            self._undo.close()
            for problem in self._absent.values():
                if not isinstance(problem, Unsupported):
                    raise problem
        self._is_entered = True
        _open_traces.add(self)
        self._undo.callback(_open_traces.discard, self)
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # The recorders hold a copy of the model, and this object outlives its block.
        recorders, self._open, self._is_entered = self._open, [], False
        reading = None
        with self._undo:
            try:
                with ExitStack() as stopping:
                    for recorder in recorders:
                        stopping.callback(recorder.stop, error)
                recorder = self._busiest(recorders)
                reading = recorder.reading()
                self._write(recorder, reading)
            except Exception as failure:
                # Raising would end the training, or hide the exception that ended it.
                warn(f"nanhunt could not write {self.path}: {failure}")
        session = current_session()
        if session is not None and reading is not None and reading.trains:
            session.judge_block(reading, recorder)

    def _write(self, recorder: Recorder, reading: Reading) -> None:
        """Writes the trace. A block never stops a run, but marks the faults that were handled."""
        verdict = judge(reading)
        is_warning = reading.trains and verdict is Verdict.BAD_RESULT
        if self.path in _skipped:
            _skipped.remove(self.path)
        handled = {"handled": True} if is_warning else {}
        recorder.write(self.path, {**handled, "max_bytes": self._max_bytes})
        if is_warning:
            _tell_once("a recorded step gave NaN or Inf in a result, beside finite training")
        is_open = verdict is Verdict.SKIPPED or (verdict is Verdict.BAD_RESULT and not is_warning)
        if is_open and self.path.suffix != ".json":
            _skipped.append(self.path)
        elif reading.trains and verdict is not Verdict.FAILED:
            while _skipped:
                _tell_once("a recorded step was bad, but made no update, and the training went on")
                with suppress(OSError):
                    amend_summary(_skipped.pop(), (), handled=True)

    def _busiest(self, recorders: list[Recorder]) -> Recorder:
        if len(self._frameworks) == 1 and recorders:
            return recorders[0]
        if not any(recorder.op_count() for recorder in recorders):
            for name, failure in self._absent.items():
                raise RuntimeError(f"the recorder for {name} did not start: {failure}")
        return max(recorders, key=lambda recorder: recorder.op_count())


_open_traces: set[Trace] = set()
# The traces of bad steps that made no update, until a later block shows the training going on.
_skipped: list[Path] = []


@functools.cache
def _tell_once(text: str) -> None:
    say(f"nanhunt: warning: {text}. Its trace is marked as handled.")


def record(
    path: str | os.PathLike[str] = "trace.h5",
    *,
    framework: str | None = None,
    max_trace_bytes: int = MAX_TRACE_BYTES,
) -> Trace:
    """Records a `with` block and writes it, healthy or not, even if it raises.

    A path that ends in `.json` gets the text form. `framework` is needed only if the block runs
    more than one. A trace beyond `max_trace_bytes` keeps tensors only around the birth.
    """
    return Trace(path, framework, max_trace_bytes)
