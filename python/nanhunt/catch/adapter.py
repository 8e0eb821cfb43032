"""What `watch` needs from a framework. An adapter reports facts, and decides nothing.

A step is: `snapshot` if one is due, `save_inputs`, `begin`, `invoke`, `end`. To record a past step,
inside `preserving_state`: `restore`, `load_inputs`, then the same between `start_recording` and
`stop_recording`.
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
    """One step."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


class StepAborted(BaseException):
    """Ends a step just before its update. The program's `except Exception` lets it pass."""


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
    """All that a step needs beyond the state that the step before it left."""

    content: Any
    nbytes: int = 0


class StepListener(Protocol):
    """The watcher, as an adapter sees it."""

    def must_hold(self, reading: Reading, is_late: bool = False) -> bool:
        """Asked before each update of a step that is not run again. It may raise `StepAborted`.

        A question that only this rank may have, after the update, `is_late`.
        """

    def wants_state(self, reading: Reading) -> bool:
        """Asked before each update too: whether the step is a spike, and so will be run again."""

    def resume(self) -> bool:
        """Opens the last step again, for an update outside of it. `end` closes it."""

    def end(self) -> Any: ...

    def check(self) -> None: ...


class Adapter(ABC):
    framework: str
    listener: StepListener
    # Whether a step can run under the recorder in place of running natively, with the same bits.
    # If not, a kept step is recorded by a re-run.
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
        """Shows the objects that the step can reach, before the first and some later steps."""
        return

    def bytes_to_copy(self, call: StepCall) -> int:
        """For a graph: what a snapshot costs. The more it is, the rarer they are.

        0 has one taken now, as it must be if the state is no longer what the last step left.
        """
        return 0

    @abstractmethod
    def snapshot(self, call: StepCall, is_full: bool) -> Any:
        """Saves what it takes to come back to the state before `call`.

        For Python that is no parameter or moment, unless `is_full`: their update is held back.
        With `snapshot_every=0` it is none for a graph either.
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
        """Checks, and waits for, all state before `call`, or else what the last step left."""

    def is_failure(self, error: Exception) -> bool:
        """Whether an exception may be the framework's answer to bad numbers."""
        return False

    def resolve_tentative(self, reading: Reading, recorder: Recorder, is_later: bool) -> Reading:
        """Corrects a tentative reading by a recording of its step, or else of the next one.

        The result is still tentative if the later step cannot tell. The adapter should keep what
        it learns, so that the same question needs no second recording.
        """
        return reading if is_later else recorder.reading()

    @abstractmethod
    def preserving_state(self, snapshot: Any) -> AbstractContextManager[None]:
        """Puts back, on leaving, all that re-runs from the snapshot change, the adapter too."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None:
        """Goes back to a snapshot, which must stay usable."""

    @abstractmethod
    def load_inputs(self, content: Any) -> StepCall:
        """Prepares the step that follows the snapshot or the last re-run. It may be asked twice."""

    def skipped_result(self, call: StepCall, result: Any) -> Any:
        """What an undone step returns. `call` comes from `load_inputs`, after `restore`."""
        return result

    def state_bytes(self) -> int:
        """Of the parameters and the optimizer's state, which recording a spike has to copy."""
        return 0

    def can_rewind(self, content: Any) -> bool:
        """False for a healthy step whose update has overwritten state of which there is no copy."""
        return True

    def needs_last_step(self) -> bool:
        """Whether the healthy step that has just been read may yet have to run again."""
        return True

    def release_result(self, result: Any) -> Any:
        """The last call of a step. It gives what the program gets, and takes None if that is none.

        Until then a re-run may take the place of the step's results on the device.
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
