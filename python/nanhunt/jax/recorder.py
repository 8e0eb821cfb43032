"""Records one JAX step."""

import logging
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import jax

import nanhunt
from nanhunt.jax import annotations, internals, trees
from nanhunt.jax.capture import Call, Capture
from nanhunt.jax.outcome import Outcome
from nanhunt.jax.outline import Declarations, Outline
from nanhunt.jax.translation import Translation
from nanhunt.step.recorder import RecorderOptions
from nanhunt.trace.writer import write_trace

_logger = logging.getLogger("nanhunt")


class Recording:
    """The calls of a finished step. They are run op by op when the trace is first asked for."""

    def __init__(
        self, calls: Sequence[Call], declared: Declarations, options: RecorderOptions
    ) -> None:
        self.error: BaseException | None = None
        self._calls = calls
        self._declared = declared
        self._options = options
        self._outcome: Outcome | None = None

    def outcome(self) -> Outcome:
        if self._outcome is None:
            with internals.on_one_device(x64=any(call.is_x64 for call in self._calls)):
                try:
                    self._outcome = self._run(None)
                except Exception as problem:
                    _logger.debug("the step could not be run op by op", exc_info=True)
                    reason = f"{type(problem).__name__}: {problem}".splitlines()[0]
                    self._outcome = self._run(f"the step could not be run op by op ({reason})")
        return self._outcome

    def _run(self, obstacle: str | None) -> Outcome:
        step = Translation(self._calls, obstacle)
        return Outcome(step, Outline(step, self._declared), self._options)

    def symptom(self) -> dict[str, str] | None:
        symptom = self.outcome().symptom
        if symptom is None and isinstance(self.error, Exception):
            return {"kind": "raised", "name": type(self.error).__name__}
        return symptom

    def write(
        self,
        path: str | os.PathLike[str],
        summary: Mapping[str, Any] | None = None,
        history: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        graph, notes = self.outcome().graph, [*self.outcome().notes, *internals.names.notes()]
        if self.error is not None:
            error = f"{type(self.error).__name__}: {self.error}".splitlines()[0].rstrip(": ")
            notes.append(f"The step ended early with {error}")
        graph.summary.update(
            framework="jax",
            framework_version=jax.__version__,
            device=", ".join(sorted(self._devices())) or "cpu",
            host=socket.gethostname(),
            recorder=f"nanhunt {nanhunt.__version__}",
            symptom=self.symptom(),
        )
        graph.summary.update(summary or {}, notes=notes + list((summary or {}).get("notes", ())))
        graph.history = list(history)
        with internals.watching(False):
            write_trace(graph, path)

    def _devices(self) -> set[str]:
        shardings = {held.array.sharding for call in self._calls for held in call.made}
        return {f"{each.platform}:{each.id}" for own in shardings for each in own.device_set}


class JaxRecorder:
    """Implements `nanhunt.step.recorder.Recorder`. It sees the thread that starts it.

    The step runs as it always does, with the same executables. So it computes the same bits.
    """

    def __init__(self, options: RecorderOptions | None = None) -> None:
        internals.names.require("block")
        annotations.install()
        self.declared = Declarations()
        self._options = options or RecorderOptions()
        self._capture = Capture()
        self._undo: ExitStack | None = None
        self._error: BaseException | None = None
        self._recording: Recording | None = None

    def start(self) -> None:
        if internals.is_watching():
            raise RuntimeError("nanhunt is recording already, and recordings do not nest")
        if not self.declared.is_call:
            self.declared.before = trees.program_variables()
        with ExitStack() as undo:
            self._capture.install(undo)
            self._undo = undo.pop_all()

    def stop(self, error: BaseException | None = None) -> None:
        if self._undo is None:
            return
        self._undo.close()
        self._undo, self._error = None, error
        if not self.declared.is_call and self._capture.calls:
            self.declared.after = trees.program_variables()

    def input(self, name: str, value: Any, batch_axis: int = 0) -> None:
        self.declared.batch += [(entry, batch_axis) for entry in self._entries(name, value)]

    def output(self, name: str, value: Any) -> None:
        self.declared.returned += self._entries(name, value)

    def loss(self, value: Any) -> None:
        self.declared.losses += self._entries("loss", value)

    def op_count(self) -> int:
        jaxprs = (call.params.get("jaxpr") for call in self._capture.calls)
        return sum(len(getattr(jaxpr, "eqns", ())) or 1 for jaxpr in jaxprs)

    def symptom(self) -> dict[str, str] | None:
        return self.recording().symptom()

    def write(
        self,
        path: str | os.PathLike[str],
        summary: Mapping[str, Any] | None = None,
        history: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self.recording().write(path, summary, history)

    def recording(self) -> Recording:
        if self._undo is not None:
            raise RuntimeError("stop the recorder first")
        if (failure := self._capture.failure) is not None:
            raise RuntimeError(f"the recorder failed with {failure!r}") from failure
        if self._recording is None:
            self._recording = Recording(self._capture.calls, self.declared, self._options)
            self._recording.error = self._error
        return self._recording

    def _entries(self, name: str, value: Any) -> list[trees.Entry]:
        self._recording = None
        return trees.entries((name,), value)
