"""What the policy needs from a framework.

A healthy step is: `disturbed`, now and then `snapshot`, `remember`, `begin`, `invoke`, `end`.
After a failure, inside `excursion`: `restore`, then for each step since the snapshot `recall`,
`begin`, `invoke`, `end`; the bad step runs between `start_recording` and `stop_recording`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nanhunt.catch.python_state import PythonState
from nanhunt.catch.ranks.world import World
from nanhunt.catch.reach import Reach
from nanhunt.step.recorder import Recorder, RecorderOptions, Writable


@dataclass(slots=True)
class Call:
    """One step."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Reading:
    """What a check found. The numbers go into the history, as far as they are known."""

    # As in a trace's summary: {"kind": "loss", "name": "loss"}.
    symptom: dict[str, str] | None = None
    # NaN, or a new Inf, in state, whatever the symptom. Only a thorough check has to know.
    bad_state: bool = False
    # Non-finite gradients that are no symptom, since a loss scaler may discard them.
    doubtful_gradients: bool = False
    loss: float | None = None
    gradient_norm: float | None = None
    parameter_norm: float | None = None
    learning_rate: float | None = None
    loss_scale: float | None = None
    parameter_norms: Mapping[str, float] | None = None


class Probe:
    """A check of one step. Subclass it for one that a device has yet to compute."""

    # Time that the check takes outside of `Adapter.end`: inside the step, or on a device.
    hidden_seconds = 0.0

    def __init__(self, reading: Reading | None = None) -> None:
        self._reading = reading or Reading()

    def ready(self) -> bool:
        """Whether `read` would return without waiting."""
        return True

    def read(self) -> Reading:
        return self._reading


class Remembered(NamedTuple):
    """All that a step needs beyond the state that the step before it left."""

    content: Any
    nbytes: int = 0


class Adapter(ABC):
    # Whether a step can run under the recorder in place of running natively, with the same bits.
    # If not, a kept step is recorded by a re-run.
    records_live = False
    # False where a re-run could hang or do harm. A failure is then saved by `salvage`.
    can_rerun = True
    # Whether this rank or any other says yes. All ranks must ask at the same points.
    anyone: Callable[[bool], bool] = bool

    def world(self) -> World | None:
        """The ranks that take part in each step, if there are several."""
        return None

    def accepts(self, call: Call) -> bool:
        """False for a call that is no step, such as one that a compiler is tracing."""
        return True

    def is_stranger(self, value: Any) -> bool:
        """Whether an argument, or a variable's new value, is state that `discover` has not seen."""
        return False

    def discover(self, reach: Reach, python_state: PythonState) -> None:
        """Shows the objects that the step can reach, before the first and some later snapshots."""
        return

    def disturbed(self, call: Call) -> bool:
        """Whether the state is no longer what the last step left. It forces a snapshot."""
        return False

    @abstractmethod
    def snapshot(self, call: Call, recycled: Any) -> Any:
        """Copies the state as it is before `call`, and waits until that is done.

        `recycled` is None, or a snapshot that is no longer needed, whose memory may be reused.
        With `snapshot_every=0` this runs before each step, and must not copy the parameters.
        """

    @abstractmethod
    def remember(self, call: Call) -> Remembered:
        """Copies the batch and the framework's random state. It must not wait for a device."""

    def begin(self, call: Call, thorough: bool) -> None:
        """A thorough check covers gradients and all state; any other at least the loss."""
        return

    def invoke(self, call: Call) -> Any:
        return call.function(*call.args, **call.kwargs)

    @abstractmethod
    def end(self, result: Any, thorough: bool) -> Probe:
        """Starts the check of the step, without waiting. `result` is None if the step raised."""

    @abstractmethod
    def state_is_bad(self, call: Call | None) -> bool:
        """Checks, and waits for, the state before `call`, or else what the last step left."""

    def is_failure(self, error: Exception) -> bool:
        """Whether an exception may be the framework's answer to bad numbers."""
        return False

    @abstractmethod
    def excursion(self) -> AbstractContextManager[None]:
        """Puts back, on leaving, all that the re-runs inside it change, the adapter included."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None:
        """Goes back to a snapshot, which must stay usable."""

    @abstractmethod
    def recall(self, content: Any) -> Call:
        """Prepares the step that follows the snapshot or the last re-run. It may be asked twice."""

    def skipped_result(self, call: Call, result: Any) -> Any:
        """What a skipped step returns. `restore` and `recall`, which gave `call`, have just run."""
        return result

    @abstractmethod
    def start_recording(self, call: Call, options: RecorderOptions) -> Recorder:
        """Starts a recorder and names the batch. `begin`, `invoke` and `end` follow."""

    @abstractmethod
    def stop_recording(self, recorder: Recorder, result: Any, error: BaseException | None) -> None:
        """Stops the recorder and names the results. It comes before `end`."""

    def recording_altered(self, recorder: Recorder) -> bool:
        """Whether, despite `records_live`, the step may have given other bits than natively."""
        return False

    def excuses(self, recorder: Recorder) -> bool:
        """Whether the recording shows that the symptom which a check reported is harmless.

        The adapter should then stop reporting that symptom.
        """
        return False

    def salvage(self, snapshot: Any, content: Any) -> Writable | None:
        """A trace of the batch and state alone, for a step that cannot be run again."""
        return None
