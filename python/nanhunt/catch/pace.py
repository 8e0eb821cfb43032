"""When to check all state and when to take a snapshot, so that both stay cheap."""

from collections import deque

from nanhunt.catch.options import WatchOptions

# Of the training's time, for thorough checks and again for snapshots.
_SHARE = 0.001
# Shorter steps get the allowance of a step of this length.
_NOMINAL_SECONDS = 0.05
# Many failures are born at the start. A run of short steps can afford a longer close look.
_FIRST_STEPS = 3
FIRST_SHORT_STEPS = 256
_SHORT_SECONDS = 0.02
# The limits on what has to be kept, and re-run, between two snapshots.
_MAX_STEPS = 2000
_MAX_BYTES = 1 << 30


class _Cost:
    """The least of the last few timings, since a busy machine only ever adds to them."""

    def __init__(self) -> None:
        self._timings: deque[float] = deque(maxlen=4)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self._timings.append(seconds)
        self.seconds = min(self._timings)


class Pace:
    def __init__(self, options: WatchOptions) -> None:
        self.step_cost = _Cost()
        self.check_cost = _Cost()
        self.snapshot_cost = _Cost()
        self.steps_run = 0
        self._every = options.snapshot_every

    def check_is_due(self, unchecked_steps: int) -> bool:
        if self.steps_run < _FIRST_STEPS or self._is_cheap_start():
            return True
        return self._can_afford(self.check_cost.seconds, unchecked_steps)

    def snapshot_is_due(self, steps: int, nbytes: int) -> bool:
        """`steps` have run since the last snapshot, and their batches take `nbytes`."""
        if isinstance(self._every, int):
            return steps >= self._every
        if steps >= _MAX_STEPS or nbytes >= _MAX_BYTES or self._is_cheap_start():
            return True
        # After the first step, because that makes the optimizer's state.
        return self.steps_run == 1 or self._can_afford(self.snapshot_cost.seconds, steps)

    def snapshots_are_costly(self) -> bool:
        """Whether one for each step would be felt."""
        return self.snapshot_cost.seconds > 0.05 * max(self.step_cost.seconds, _NOMINAL_SECONDS)

    def _is_cheap_start(self) -> bool:
        if self.steps_run >= FIRST_SHORT_STEPS:
            return False
        # A step that only queues work for a device looks short, but a snapshot waits for it.
        return self.step_cost.seconds + self.snapshot_cost.seconds < _SHORT_SECONDS

    def _can_afford(self, seconds: float, steps: int) -> bool:
        return seconds <= _SHARE * steps * max(self.step_cost.seconds, _NOMINAL_SECONDS)
