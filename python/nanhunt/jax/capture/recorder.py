"""Records one JAX step."""

import copy
import logging
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import jax

import nanhunt
from nanhunt.jax import internals
from nanhunt.jax.capture.analysis.interface import Declarations, StepInterface
from nanhunt.jax.capture.analysis.roles import OutputRoles
from nanhunt.jax.capture.analysis.step_program import StepProgram
from nanhunt.jax.capture.calls import value_errors
from nanhunt.jax.capture.calls.call_log import BlockLog, CallLog
from nanhunt.jax.capture.calls.logged import LoggedCall
from nanhunt.jax.capture.outcome import Outcome
from nanhunt.jax.capture.scalars.equations import EquationFlow
from nanhunt.jax.capture.scalars.reader import CallLogReader
from nanhunt.jax.core import annotations, trees
from nanhunt.step.recorder import RecorderOptions
from nanhunt.step.rule import Reading
from nanhunt.trace.graph import Intermediates
from nanhunt.trace.writer import write_trace

_logger = logging.getLogger("nanhunt")


class Recording:
    """The calls of a finished step. They are run op by op when the trace is first asked for."""

    def __init__(
        self,
        calls: Sequence[LoggedCall],
        declared: Declarations,
        is_block: bool = False,
        error: BaseException | None = None,
    ) -> None:
        """`error` is the exception that ended the step."""
        self.error, self._test = error, value_errors.find_read(calls, error)
        calls = calls if self._test is None or self._test in calls else [*calls, self._test]
        self._calls, self._declared, self._is_block = calls, declared, is_block
        self._structure: tuple[StepProgram, StepInterface, OutputRoles] | None = None
        self._outcome: Outcome | None = None

    def structure(self) -> tuple[StepProgram, StepInterface, OutputRoles]:
        """The analysis of the step, which runs no op."""
        if self._structure is None:
            with self._on_one_device():
                try:
                    self._structure = self._translate(None)
                except Exception as problem:
                    self._structure = self._translate(problem)
        return self._structure

    def equations(self) -> EquationFlow:
        return EquationFlow(*self.structure())

    def outcome(self) -> Outcome:
        if self._outcome is None:
            # A `with` block sees no later step, and so no falling scale. There a step that scales
            # its loss and tests the gradients is taken to use a loss scaler.
            roles = self.structure()[2]
            self._outcome = self._run(self._is_block and bool(roles.scale) and roles.is_guarded)
        return self._outcome

    def _on_one_device(self) -> AbstractContextManager[None]:
        """Chooses a device that ran the step, so that the same kernels are used."""
        own = [call for call in self._calls if call.gradient_part or call.is_users_function]
        local = (x for x in _devices(own or self._calls) if x.process_index == jax.process_index())
        device = min(local, key=lambda each: (each.platform == "cpu", each.id), default=None)
        return internals.on_one_device(device, x64=any(call.is_x64 for call in self._calls))

    def _translate(
        self, problem: Exception | None
    ) -> tuple[StepProgram, StepInterface, OutputRoles]:
        opaque_reason = None
        if problem is not None:
            _logger.debug("the step could not be run op by op", exc_info=problem)
            opaque_reason = f"the step could not be run op by op ({_first_line(problem)})"
        step = StepProgram(self._calls, opaque_reason, self._test)
        interface = StepInterface(step, self._declared)
        return step, interface, OutputRoles(step, interface)

    def _run(self, excuses_gradients: bool) -> Outcome:
        options = RecorderOptions(excuses_gradients=excuses_gradients)
        with self._on_one_device():
            try:
                return Outcome(*self.structure(), options)
            except Exception as problem:
                return Outcome(*self._translate(problem), options)

    def raised_on_value(self) -> bool:
        """Whether the exception that ended the step was about a value."""
        if self._test is None and not value_errors.may_be_about_value(self.error):
            return False
        outcome = self.outcome()
        if self._test is not None:
            # A program that stops on a bad loss or gradient has that as its symptom.
            return outcome.failed_test is not None and not outcome.reading.has(
                "loss", "gradient", "state"
            )
        # It is about no value only if the op-by-op run raised too, and found no failed test.
        return outcome.failed_test is not None or not outcome.has_raised

    def reading(self) -> Reading:
        reading = self.outcome().reading
        is_unexplained = not reading.faults and isinstance(self.error, Exception)
        if is_unexplained or self.raised_on_value():
            return reading.adding("raised", type(self.error).__name__)
        return reading

    def write(
        self,
        path: str | os.PathLike[str],
        summary: Mapping[str, Any] | None = None,
        history: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        outcome, reading = self.outcome(), self.reading()
        if reading.has("gradient") and (summary or {}).get("symptom", True) is None:
            # The step is written as a healthy one, so its skip was a loss scaler's.
            outcome = self._run(excuses_gradients=True)
        graph, notes = outcome.graph, [*outcome.notes, *internals.names.notes()]
        if self.error is not None and outcome.failed_test is not None and self.raised_on_value():
            graph.set_raised(outcome.failed_test.op, outcome.failed_test.error or self.error)
        elif self.error is not None:
            notes.append(f"The step ended early with {_first_line(self.error)}")
        graph.summary.update(
            framework="jax",
            framework_version=jax.__version__,
            device=", ".join(sorted(f"{x.platform}:{x.id}" for x in _devices(self._calls)))
            or "cpu",
            host=socket.gethostname(),
            recorder=f"nanhunt {nanhunt.__version__}",
            symptom=reading.symptom,
            notes=notes,
        )
        graph.amend(summary, history)
        rate = CallLogReader(self.equations()).read(self._calls).learning_rate
        graph.settings = [] if rate is None else [("learning_rate", rate)]
        # On a copy, since a cycle would keep the outcome's arrays alive.
        graph = copy.copy(graph)
        graph.intermediates = Intermediates(outcome.fetch)
        with internals.watching(False), self._on_one_device():
            write_trace(graph, path)


def _devices(calls: Sequence[LoggedCall]) -> set[Any]:
    shardings = {held.sharding for call in calls for held in call.made}
    return {device for own in shardings if own is not None for device in own.device_set}


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": ")


class JaxRecorder:
    """Implements `nanhunt.step.recorder.Recorder`.

    The step runs as it always does, with the same executables. So it computes the same bits.
    """

    def __init__(self, call_log: CallLog | None = None) -> None:
        internals.names.require("block")
        annotations.install()
        self.declared = Declarations()
        self.call_log = call_log or BlockLog()
        self._undo: ExitStack | None = None
        self._error: BaseException | None = None
        self._recording: Recording | None = None

    def start(self) -> None:
        if not self.declared.is_call:
            self.declared.before = trees.program_variables()
        with ExitStack() as undo:
            self.call_log.install(undo, in_all_threads=isinstance(self.call_log, BlockLog))
            self._undo = undo.pop_all()

    def stop(self, error: BaseException | None = None) -> None:
        if self._undo is None:
            return
        self._undo.close()
        self._undo, self._error, self._recording = None, error, None
        if not self.declared.is_call and self.call_log.calls:
            self.declared.after = trees.program_variables()

    def input(self, name: str, value: Any, batch_axis: int = 0) -> None:
        self.declared.batch += [(entry, batch_axis) for entry in self._entries(name, value)]

    def output(self, name: str, value: Any) -> None:
        self.declared.returned += self._entries(name, value)

    def loss(self, value: Any) -> None:
        self.declared.losses += self._entries("loss", value)

    def op_count(self) -> int:
        jaxprs = (call.params.get("jaxpr") for call in self.call_log.calls)
        return sum(len(getattr(jaxpr, "eqns", ())) or 1 for jaxpr in jaxprs)

    def reading(self) -> Reading:
        return self.recording().reading()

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
        if (failure := self.call_log.failure) is not None:
            raise RuntimeError(f"the recorder failed with {failure!r}") from failure
        if self._recording is None:
            is_block = not self.declared.is_call
            self._recording = Recording(self.call_log.calls, self.declared, is_block, self._error)
        return self._recording

    def _entries(self, name: str, value: Any) -> list[trees.NamedArray]:
        self._recording = None
        return trees.entries((name,), value)
