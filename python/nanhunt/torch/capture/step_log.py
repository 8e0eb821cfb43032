"""The parts that together hold one recorded step."""

import os
import threading
from collections.abc import Callable, Container
from typing import Any

from nanhunt.step.guard import Guard
from nanhunt.step.recorder import RecorderOptions
from nanhunt.torch import internals
from nanhunt.torch.capture.attribution import Attribution
from nanhunt.torch.capture.batch import Batch
from nanhunt.torch.capture.call_logger import CallLogger
from nanhunt.torch.capture.compiled_runs import CompiledRuns
from nanhunt.torch.capture.gradients import Gradients
from nanhunt.torch.capture.memory import Memory
from nanhunt.torch.capture.state import State
from nanhunt.torch.core.log import Observed

# Guards the log against other threads. No op of the program runs under this lock.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


class _LockingGuard(Guard):
    def __call__(self, work: Callable[..., Any], *args: Any) -> Any:
        # This runs for every op, so it repeats the base class instead of calling it.
        try:
            with LOCK:
                return work(*args) if self.failure is None else None
        except Exception as failure:
            self.failure = failure
            return None


class StepLog:
    def __init__(self, options: RecorderOptions) -> None:
        self.options = options
        self.guard: Guard = _LockingGuard()
        self.attribution = Attribution()
        self.memory = Memory(options, self.attribution.here)
        self.state = State(self.memory)
        self.gradients = Gradients(self.memory, self.state)
        self.batch = Batch(self.memory, self.state, self.attribution.time_first)
        self.logger = CallLogger(options, self.memory, self.attribution, self.batch)
        self.collectives = self.logger.collectives
        self.runs = CompiledRuns(self.logger, self.memory, self.attribution, self.state)
        # The inliner of `compiled_ops.py`, once the step has needed one.
        self.inliner: Any = None
        self.returned: list[tuple[str, Observed]] = []
        self.named_losses: list[Observed] = []
        # Names for models and tensors, beside those that the stack shows.
        self.variables: list[tuple[str, Any]] = []
        # The keys of the buffers that ops of other steps have read.
        self.read_buffers: Container[Any] = ()
        self.runs_eagerly = not internals.can_record_compiled()
        self.ran_compiled_code = False
        # Called before compiled code runs eagerly, at a point where the recording can be stopped.
        self.on_compiled: Callable[[], None] | None = None
        self.error: BaseException | None = None

    def note(self, work: Callable[..., Any], *args: Any) -> Any:
        """Does the recorder's own work on tensors: unrecorded, and with its errors caught."""
        with internals.unrecorded():
            return self.guard(work, *args)
