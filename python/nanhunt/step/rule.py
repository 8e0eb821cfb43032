"""The one rule for failure. A framework reports facts in a `Reading`, and `judge` decides."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from nanhunt.trace.counts import Counts
from nanhunt.trace.names import matches

# What holds NaN or Inf, as a trace's summary has it: {"kind": "gradient", "name": "grad.bias"}.
Symptom = dict[str, str]

# The first kind that a step has is its symptom. "peer" is a failure on another rank.
_KINDS = ("raised", "loss", "gradient", "state", "peer", "returned", "fetched")
_IGNORABLE = ("state", "returned", "fetched")


class Verdict(enum.Enum):
    HEALTHY = enum.auto()
    FAILED = enum.auto()
    # A bad loss, a bad gradient or an exception led to no update. It is handled if the training
    # goes on, and a failure if not.
    SKIPPED = enum.auto()
    # Only a result is bad. It is a warning if the program trains, and a failure if it never does.
    BAD_RESULT = enum.auto()


@dataclass(slots=True)
class Reading:
    """The facts of one step, as a framework's check or recorder found them.

    A NaN or Inf that is only a placeholder, such as a mask, is not among the faults.
    """

    faults: Sequence[Symptom] = ()
    # Whether it computed gradients, or changed parameters.
    trains: bool = False
    # Whether the program went ahead with an update, even if nanhunt then held that back.
    updates: bool = False
    # Whether the bad loss or gradient is an earlier step's, and was accumulated into this one.
    is_inherited: bool = False
    # Whether a healthy update followed the skip, within the step.
    has_recovered: bool = False
    # Whether nothing of the step could be seen, so that it is no evidence of a clean run.
    is_empty: bool = False
    # Whether only a recording can tell what the faults are, or that they are placeholders.
    is_tentative: bool = False
    # Whether a framework's loss scaler is in use. A hand-written one shows only in `loss_scale`.
    has_scaler: bool = False
    # Whether it trains no parameter that an earlier step did, as in the next fold or trial.
    is_new_model: bool = False
    # For the history, as far as they are known. The loss and the norm are not scaled.
    loss: float | None = None
    gradient_norm: float | None = None
    parameter_norm: float | None = None
    learning_rate: float | None = None
    # The rates of the parameter groups after the first.
    group_rates: list[float] | None = None
    loss_scale: float | None = None
    batch_bytes: int | None = None
    # By the names of the parameters.
    parameter_norms: Mapping[str, float] | None = None
    gradient_norms: Mapping[str, float] | None = None

    @property
    def symptom(self) -> Symptom | None:
        return min(self.faults, key=lambda fault: _KINDS.index(fault["kind"]), default=None)

    def has(self, *kinds: str) -> bool:
        return any(fault["kind"] in kinds for fault in self.faults)

    def adding(self, kind: str, name: str) -> "Reading":
        return replace(self, faults=[*self.faults, {"kind": kind, "name": name}])

    def without(self, *kinds: str) -> "Reading":
        return replace(self, faults=[x for x in self.faults if x["kind"] not in kinds])

    def ignoring(self, patterns: Sequence[str]) -> "Reading":
        if not (patterns and self.faults):
            return self
        ignored = [
            x for x in self.faults if x["kind"] in _IGNORABLE and matches(x["name"], patterns)
        ]
        return replace(self, faults=[x for x in self.faults if x not in ignored])


def judge(reading: Reading) -> Verdict:
    if not reading.faults:
        return Verdict.HEALTHY
    if reading.has("state", "peer") or (reading.updates and reading.has("loss", "gradient")):
        return Verdict.FAILED
    return Verdict.SKIPPED if reading.has("raised", "loss", "gradient") else Verdict.BAD_RESULT


def spoils_state(role: str, before: Counts | None, after: Counts | None, is_used: bool) -> bool:
    """Whether a piece of state is a fault, as a step has left it.

    `is_used` matters for a buffer: it is false if no op reads the buffer, or if its NaN and Inf
    were set from a constant. An infinity that was there before the step does not count.
    """
    if after is None or not after.bad or (role == "buffer" and not is_used):
        return False
    return after.nan > 0 or after.inf > (before.inf if before else 0)


class RecordedOutput(Protocol):
    """What a recording says of one result of its step."""

    @property
    def name(self) -> str: ...
    @property
    def role(self) -> str: ...
    @property
    def is_symptom(self) -> bool: ...


def read_outputs(
    outputs: Iterable[RecordedOutput],
    raising_op: str | None,
    error: BaseException | None,
    **facts: Any,
) -> Reading:
    """The reading of a recorded step. An exception outside any op counts if nothing else does."""
    faults = [{"kind": output.role, "name": output.name} for output in outputs if output.is_symptom]
    if raising_op is not None or (not faults and isinstance(error, Exception)):
        faults.append({"kind": "raised", "name": raising_op or type(error).__name__})
    return Reading(faults, **facts)
