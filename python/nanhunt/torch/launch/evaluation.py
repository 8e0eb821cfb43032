"""The module calls between the steps of a training, and what is computed from their results."""

from collections.abc import Sequence
from typing import Any

from nanhunt.step.recorder import CHEAP
from nanhunt.torch.capture.step_log import StepLog
from nanhunt.torch.core.operators import OperatorInfo, tensors_in

_MAX_LATER_OPS = 256
# Each recorded bad result costs a re-execution, to tell it from a placeholder.
_MAX_REVIEWS = 8


class Evaluation:
    """Records at most as many ops as the training has run, until a bad result goes unrecorded."""

    def __init__(self) -> None:
        # The log of the last call, or of its results alone, and of the ops that have used them.
        self.log: StepLog | None = None
        self.is_running = False
        self._budget: float = 0
        self._reviews = self._call_ops = 0

    def note_step(self, step: StepLog | None) -> None:
        self._budget += 0 if step is None else len(step.memory.calls)

    def begin(self) -> StepLog | None:
        """A log for the call, if it is to be recorded."""
        self.log = None
        return StepLog(CHEAP) if self._budget > 0 and self._reviews < _MAX_REVIEWS else None

    def end(self, log: StepLog | None, is_bad: bool, was_recorded: bool) -> None:
        self.log, self._call_ops = None if is_bad else log, len(log.memory.calls) if log else 0
        self._budget -= self._call_ops
        self._reviews += is_bad and was_recorded
        if is_bad and not was_recorded:
            self._budget = float("inf")

    def log_for(self, info: OperatorInfo, args: Sequence[Any], kwargs: Any) -> StepLog | None:
        """The log for an op outside any step, if the op uses the last call's results."""
        log = self.log
        if log is None or len(log.memory.calls) > self._call_ops + _MAX_LATER_OPS:
            self.log = None
            return None
        # Logging a write to another tensor, such as one of all predictions, would copy that tensor.
        written = info.written_tensors(info.bind(args, kwargs)) if info.written else []
        is_known = log.memory.was_used
        return log if any(map(is_known, tensors_in(args))) and all(map(is_known, written)) else None
