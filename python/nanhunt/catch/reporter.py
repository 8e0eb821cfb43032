"""What becomes of a failure once its trace is written."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanhunt.catch.diagnosis import Diagnosis, diagnose
from nanhunt.catch.options import WatchOptions
from nanhunt.messages import say

_SYMPTOM_WORDS = {"loss": "the loss", "gradient": "a gradient", "fetched": "a fetched value"}


class NonFiniteError(FloatingPointError):
    """A step gave NaN or Inf.

    `trace` is the path of its trace, and `report` is what `nanhunt bisect --format json` says of
    it. Either is None if it could not be made.
    """

    def __init__(
        self,
        message: str = "",
        trace: Path | None = None,
        report: dict[str, Any] | None = None,
        step: int | None = None,
    ) -> None:
        super().__init__(message)
        self.trace = trace
        self.report = report
        self.step = step


@dataclass
class Failure:
    step: int
    symptom: dict[str, str]
    notes: list[str] = field(default_factory=list)
    trace: Path | None = None
    # With several ranks: the traces of all, and the diagnosis if one rank made it for all.
    traces: list[Path] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    is_told_elsewhere: bool = False

    def all_traces(self) -> list[Path]:
        return self.traces or ([self.trace] if self.trace else [])

    def headline(self) -> str:
        kind, name = self.symptom["kind"], self.symptom.get("name", "")
        if kind == "raised":
            what = f"step {self.step} raised an exception"
        elif kind == "peer":
            what = f"step {self.step} failed on {name}"
        else:
            holder = _SYMPTOM_WORDS.get(kind) or name.removeprefix("new.") or "the state"
            what = f"step {self.step} put NaN or Inf into {holder}"
        return what + (f"; its trace is {self.trace}" if self.trace else "; no trace was written")


class Reporter:
    def __init__(self, options: WatchOptions) -> None:
        self._options = options

    def report(self, failure: Failure, may_raise: bool) -> None:
        """`may_raise` is false at exit, and while another exception is on its way."""
        diagnosis = failure.diagnosis or Diagnosis("")
        if failure.trace is not None and failure.diagnosis is None:
            diagnosis = diagnose(failure.all_traces(), self._options.diagnosis_seconds)
        # A report repeats the notes.
        notes = failure.notes if diagnosis.report is None else []
        text = "\n".join([failure.headline(), *notes, diagnosis.text]).rstrip()
        if may_raise and self._options.on_failure == "raise":
            raise NonFiniteError(text, failure.trace, diagnosis.report, failure.step)
        say(f"nanhunt: {failure.headline() if failure.is_told_elsewhere else text}")
