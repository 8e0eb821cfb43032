"""What `watch` needs from a framework. An adapter reports facts, and decides nothing.

For each step the watcher calls `snapshot` (if one is due), `save_inputs`, `begin`, `invoke`, `end`
and `release_result`.

To run a past step again it enters `preserving_state`, and calls `restore`, `load_inputs`,
`start_recording`, `begin`, `invoke`, `stop_recording` and `end`.

A step is a "graph" if it is one compiled call, and otherwise a step "of Python".
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from nanhunt.catch.python_state import PythonState
from nanhunt.catch.reachable import ReachableObjects
from nanhunt.catch.world import World
from nanhunt.step.recorder import Recorder, RecorderOptions, Writable
from nanhunt.step.rule import Reading


@dataclass(slots=True)
class StepCall:
    """The function that makes a step, with that step's arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


class StepAborted(BaseException):
    """Ends a step early, as before a bad update. The program's `except Exception` misses it."""


class PendingReading:
    """The check of one step. Subclass it for one that a device has yet to compute."""

    def __init__(self, reading: Reading | None = None) -> None:
        self._reading = reading or Reading()

    def ready(self) -> bool:
        """Whether `read` would return without waiting. If not, it is read one step later."""
        return True

    def read(self) -> Reading:
        return self._reading


class SavedInputs(NamedTuple):
    """A step's batch and random state: all that a re-run needs beside the snapshot."""

    content: Any
    nbytes: int = 0


class StepListener(Protocol):
    """The watcher, as an adapter sees it."""

    def must_hold(self, reading: Reading, is_late: bool = False) -> bool:
        """Whether to hold an update back. Asked before each one, except in a re-run.

        It may raise `StepAborted`. `is_late` marks a call after the update, which the other ranks
        may not make, so that they are not asked to vote.
        """

    def wants_state(self, reading: Reading) -> bool:
        """Whether to copy the state before this update: the step is a spike, to be run again."""

    def resume(self) -> bool:
        """Opens the last step again, for an update outside of it. `end` closes it."""

    def end(self) -> Any: ...

    def check(self) -> None: ...


class Adapter(ABC):
    framework: str
    listener: StepListener
    # Whether a recorded step computes the same bits as an unrecorded one. If not, a kept step is
    # recorded by a re-run.
    records_live = True
    # False where a re-run could hang or do harm. A failure is then saved by `batch_only_trace`.
    can_rerun = True
    why_no_rerun = "in this set-up a re-run could hang"

    def world(self) -> World | None:
        """The ranks that take part in each step, if there are several."""
        return None

    def accepts(self, call: StepCall) -> bool:
        """False for a call that is no step, such as one that a compiler is tracing."""
        return True

    def is_graph(self, call: StepCall) -> bool:
        """Whether the call runs none of the user's Python, so that it may run again freely."""
        return False

    def needs_recording(self, call: StepCall) -> bool:
        """Whether the step must be recorded as it runs, for the adapter to check it."""
        return False

    def is_unknown_state(self, value: Any) -> bool:
        """Whether an argument, or a variable's new value, is state that `discover` has not seen."""
        return False

    def discover(self, reachable: ReachableObjects, python_state: PythonState) -> None:
        """Gets the objects that the step can reach, before the first and some later steps."""
        return

    def bytes_to_copy(self, call: StepCall) -> int:
        """For a graph: the cost of a snapshot. Larger ones are taken more rarely.

        0 asks for one now, as is needed if the state is no longer what the last step left.
        """
        return 0

    @abstractmethod
    def snapshot(self, call: StepCall, is_full: bool) -> Any:
        """Saves what it takes to return to the state before `call`.

        A step of Python needs no copy of parameters or optimizer state unless `is_full`, since its
        bad update is held back. With `snapshot_every=0` a graph gets none either.
        """

    @abstractmethod
    def save_inputs(self, call: StepCall) -> SavedInputs:
        """Copies the batch and the framework's random state. It must not wait for a device."""

    def begin(self, call: StepCall) -> None:
        return

    def invoke(self, call: StepCall) -> Any:
        return call.function(*call.args, **call.kwargs)

    @abstractmethod
    def end(self, result: Any) -> PendingReading:
        """Starts the check of the step. `result` is None if the step raised or was held."""

    @abstractmethod
    def read_state(self, call: StepCall | None) -> Reading:
        """Checks all state, and waits for the result: that before `call`, or else the latest."""

    def is_failure(self, error: Exception) -> bool:
        """Whether an exception may have been caused by a bad value."""
        return False

    def resolve_tentative(self, reading: Reading, recorder: Recorder, is_later: bool) -> Reading:
        """Settles a tentative reading by a recording of its step, or if `is_later`, of the next.

        The result stays tentative if the later step cannot tell. The adapter should keep what it
        learns, so that the same doubt needs no second recording.
        """
        return reading if is_later else recorder.reading()

    @abstractmethod
    def preserving_state(self, snapshot: Any) -> AbstractContextManager[None]:
        """On exit, undoes all that a re-run has changed, the adapter's own state included."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None:
        """Goes back to a snapshot, which must stay usable."""

    @abstractmethod
    def load_inputs(self, content: Any) -> StepCall:
        """Gives the call of the step after the snapshot or the last re-run. It may be repeated."""

    def skipped_result(self, call: StepCall, result: Any) -> Any:
        """What an undone step returns. `call` comes from `load_inputs`, after `restore`."""
        return result

    def state_bytes(self) -> int:
        """The size of the parameters and optimizer state, which recording a spike copies."""
        return 0

    def can_rewind(self, content: Any) -> bool:
        """False for a healthy step whose update has overwritten state of which there is no copy."""
        return True

    def needs_last_step(self) -> bool:
        """Whether the healthy step that has just been read may yet have to run again."""
        return True

    def release_result(self, result: Any) -> Any:
        """Gives what the program gets as the step's result. `result` is None if it gets none.

        Until this call, a re-run may move the step's results off the device to make room.
        """
        return result

    @abstractmethod
    def start_recording(self, call: StepCall, options: RecorderOptions) -> Recorder:
        """Starts a recorder and names the batch. `begin`, `invoke` and `end` follow.

        If a live recording cannot keep the step's bits, the adapter gives it up and sets
        `records_live` to false.
        """

    @abstractmethod
    def stop_recording(self, recorder: Recorder, result: Any, error: BaseException | None) -> None:
        """Stops the recorder and names the results. It comes before `end`."""

    def batch_only_trace(self, snapshot: Any, content: Any) -> Writable | None:
        """A trace of the batch and state alone, for a step that cannot be run again."""
        return None
