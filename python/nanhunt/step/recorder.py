"""What the recorder of every framework offers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nanhunt.frameworks import choose_framework
from nanhunt.step.rule import Reading


@dataclass(frozen=True)
class RecorderOptions:
    """`counts`, pins and `outside_writes` each cost a pass over each tensor."""

    counts: bool = True
    # The budget for pins, which need the counts. 0 stores none.
    pin_bytes: int = 256 << 20
    outside_writes: bool = True
    # Whether the gradients of a loss scaler's routine skip are no faults. Off for a bad step.
    excuses_gradients: bool = True
    # Off if the log need only show what was read. It cannot then be written as a trace.
    keeps_overwritten: bool = True


CHEAP = RecorderOptions(counts=False, pin_bytes=0, outside_writes=False)


class Writable(Protocol):
    def write(
        self,
        path: str | os.PathLike[str],
        summary: Mapping[str, Any] | None = None,
        history: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """Writes a trace. `summary` adds to or replaces the recorder's own fields."""


class Recorder(Writable, Protocol):
    """Records one step. To discard the step, stop the recorder and drop it.

    Naming, `reading` and `write` read the live tensors, so call them before training goes on.
    """

    def start(self) -> None: ...

    def stop(self, error: BaseException | None = None) -> None:
        """`error` is the exception that ended the step, if one did."""

    def input(self, name: str, value: Any, batch_axis: int = 0) -> None:
        """Names the tensors in `value` as the batch."""

    def output(self, name: str, value: Any) -> None:
        """Names the tensors in `value` as returned values."""

    def loss(self, value: Any) -> None:
        """Names the loss, in place of the one that the recorder would choose."""

    def op_count(self) -> int:
        """Roughly how many ops ran, to tell the framework in use from those only imported."""

    def reading(self) -> Reading:
        """The faults of the stopped step, of which the first is the trace's symptom."""


def make_recorder(framework: str | None = None, options: RecorderOptions | None = None) -> Recorder:
    return choose_framework(framework).load().make_recorder(options or RecorderOptions())
