"""The options that `watch` and the callbacks share."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nanhunt.trace.graph import MAX_TRACE_BYTES

_ON_FAILURE = ("raise", "skip", "continue")


@dataclass(frozen=True)
class WatchOptions:
    path: str | os.PathLike[str] = "nanhunt-traces"
    on_failure: Literal["raise", "skip", "continue"] = "raise"
    keep_every: int | None = None
    max_traces: int = 100
    first_step: int = 0
    snapshot_every: int | Literal["auto"] = "auto"
    state: Sequence[Any] = ()
    # The limit on the diagnosis that is made inside the run. 0 makes none.
    diagnosis_seconds: float = 60
    # Which ranks write their tensors. The others write an outline.
    keep_tensors: Literal["all", "origin"] = "all"
    # The longest that one rank waits for another, in seconds.
    rank_timeout: float = 60
    # Patterns of the names of outputs and state that never count.
    ignore: Sequence[str] = ()
    # A larger trace keeps tensors only around the birth.
    max_trace_bytes: int = MAX_TRACE_BYTES
    # Whether to write the step at which a finite run goes wrong.
    spikes: bool = False

    def __post_init__(self) -> None:
        if self.on_failure not in _ON_FAILURE:
            raise ValueError(f"on_failure must be one of {_ON_FAILURE}, not {self.on_failure!r}")
        if self.keep_tensors not in ("all", "origin"):
            raise ValueError(f"keep_tensors must be 'all' or 'origin', not {self.keep_tensors!r}")
        if not (isinstance(self.rank_timeout, int | float) and 0 < self.rank_timeout < 1e6):
            raise ValueError(f"rank_timeout must be a number of seconds, not {self.rank_timeout!r}")
        if not isinstance(self.spikes, bool):
            raise ValueError(f"spikes must be True or False, not {self.spikes!r}")
        _require_integer("max_traces", self.max_traces, least=0)
        object.__setattr__(self, "max_trace_bytes", as_trace_limit(self.max_trace_bytes))
        _require_integer("first_step", self.first_step, least=0)
        if self.keep_every is not None:
            _require_integer("keep_every", self.keep_every, least=1)
        if self.snapshot_every != "auto":
            _require_integer("snapshot_every", self.snapshot_every, least=0)
        if not isinstance(self.state, list | tuple):
            object.__setattr__(self, "state", (self.state,))
        patterns = (self.ignore,) if isinstance(self.ignore, str) else self.ignore
        if not (isinstance(patterns, Collection) and all(isinstance(x, str) for x in patterns)):
            raise ValueError(f"ignore must be patterns of names, such as 'val_*', not {patterns!r}")
        object.__setattr__(self, "ignore", tuple(patterns))
        # The training may change its directory.
        object.__setattr__(self, "path", os.path.abspath(self.path))

    @property
    def may_copy_parameters(self) -> bool:
        return self.snapshot_every != 0

    def needs_full_snapshot(self, step: int) -> bool:
        """Whether the options ask for a copy of the parameters too, as undoing a step needs."""
        if self.snapshot_every == "auto":
            return self.on_failure == "skip"
        return self.snapshot_every > 0 and (
            self.on_failure == "skip" or step % self.snapshot_every == 0
        )

    def keeps(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0


def as_trace_limit(value: Any) -> int:
    """A size is often written as a float, such as 4e9."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    _require_integer("max_trace_bytes", value, least=1)
    return value


def _require_integer(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
