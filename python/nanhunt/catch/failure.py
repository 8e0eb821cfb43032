"""A bad step, and how the user is told of it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanhunt.catch import exits
from nanhunt.catch.diagnosis import Diagnosis, diagnose
from nanhunt.catch.options import WatchOptions
from nanhunt.messages import say
from nanhunt.step.rule import Symptom

_HOLDERS = {"loss": "the loss", "gradient": "a gradient", "fetched": "a value that Python read"}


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
    symptom: Symptom
    notes: list[str] = field(default_factory=list)
    # Whether the program has dealt with it, or may yet.
    is_handled: bool = False
    trace: Path | None = None
    # With several ranks: the traces of all, the diagnosis, and whether another rank prints that.
    traces: list[Path] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    is_told_elsewhere: bool = False

    def what(self) -> str:
        kind, name = self.symptom["kind"], self.symptom.get("name", "")
        if kind == "raised":
            return f"step {self.step} raised an exception"
        if kind == "peer":
            return f"step {self.step} failed on {name}"
        holder = _HOLDERS.get(kind) or name.removeprefix("new.") or "the state"
        return f"step {self.step} put NaN or Inf into {holder}"

    def headline(self) -> str:
        where = f"its trace is {self.trace}" if self.trace else "no trace was written"
        return f"{self.what()}; {where}"

    def for_log(self) -> dict[str, Any]:
        return {"step": self.step, "symptom": self.symptom, "message": self.what()}


def report(failure: Failure, options: WatchOptions, may_raise: bool) -> None:
    """Raises or prints a failure. `may_raise` is false at exit, and during another exception."""
    if failure.trace is not None and failure.diagnosis is None:
        failure.diagnosis = diagnose(failure.traces or [failure.trace], options.diagnosis_seconds)
    diagnosis = failure.diagnosis or Diagnosis("")
    # A report repeats the notes.
    notes = failure.notes if diagnosis.report is None else []
    text = "\n".join([failure.headline(), *notes, diagnosis.text]).rstrip()
    if options.on_failure == "raise":
        if may_raise:
            raise NonFiniteError(text, failure.trace, diagnosis.report, failure.step)
        exits.fail_at_exit()
    say(f"nanhunt: {failure.headline() if failure.is_told_elsewhere else text}")
