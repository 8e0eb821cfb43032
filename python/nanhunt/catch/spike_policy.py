"""What follows from a spike: for the first few, a trace and a warning."""

from collections.abc import Callable
from pathlib import Path

from nanhunt.catch.host_memory import lack_of_memory
from nanhunt.catch.spike_detector import Spike, SpikeDetector
from nanhunt.catch.trace_store import TraceStore
from nanhunt.messages import say, warn
from nanhunt.step.rule import Reading

MAX_TRACES = 3
_MAX_STEPS_WITHOUT_LOSS = 24


class SpikePolicy:
    def __init__(self, store: TraceStore, detector: SpikeDetector) -> None:
        # With several ranks: whether this one writes the spike. It may be called twice for one.
        self.claims: Callable[[Spike], bool] = lambda spike: True
        # The size of the parameters and optimizer state.
        self.state_bytes: Callable[[], int] = lambda: 0
        self._store = store
        self._detector = detector
        self._steps_without_loss = self._tried = 0
        self._lack: tuple[int, str | None] | None = None

    def wants(self, number: int, reading: Reading) -> bool:
        """Whether the open step, as far as it has got, is a spike that will be written."""
        spike = self._detector.peek(number, reading)
        return spike is not None and self._is_wanted(spike) and not self._lack_at(number)

    def follow(
        self, spike: Spike | None, reading: Reading, write: Callable[[Spike], Path | None]
    ) -> None:
        """Called for each healthy training step. `write` raises if it cannot record the step."""
        self._steps_without_loss = self._steps_without_loss + 1 if reading.loss is None else 0
        if self._steps_without_loss == _MAX_STEPS_WITHOUT_LOSS:
            warn("nanhunt cannot see the loss, so spikes may go unseen. Return it from the step.")
        if spike is not None and self._is_wanted(spike):
            self._tried += 1
            say(f"nanhunt: warning: {spike.what()}. {self._outcome(spike, write)}")

    def _is_wanted(self, spike: Spike) -> bool:
        return self._tried < MAX_TRACES and self._store.has_room("spike") and self.claims(spike)

    def _lack_at(self, number: int) -> str | None:
        """Cached for a step, since the copy that follows takes some of the memory."""
        if self._lack is None or self._lack[0] != number:
            self._lack = number, lack_of_memory(self.state_bytes())
        return self._lack[1]

    def _outcome(self, spike: Spike, write: Callable[[Spike], Path | None]) -> str:
        reason = self._lack_at(spike.step)
        try:
            if reason is None and (trace := write(spike)) is not None:
                return f"The training goes on; `nanhunt bisect {trace}` explains it."
        except Exception as problem:
            reason = str(problem) or repr(problem)
        return f"The training goes on, and the step has no trace{f': {reason}' if reason else ''}."
