"""A rank's last windows, of which one begins where one of every other rank's does."""

from dataclasses import dataclass
from typing import Any

from nanhunt.catch.options import WatchOptions
from nanhunt.catch.pace import FIRST_SHORT_STEPS, Pace
from nanhunt.catch.rerun import PastStep, Window

# A rank may be this many steps on before it hears of another's fault.
_LEAST_STEPS = 8
_SHORT_SECONDS = 0.04


@dataclass
class Stretch:
    # The index of its first step. A step's index is the number of calls before it.
    first: int
    window: Window
    # Whether all ranks took a snapshot here.
    is_shared: bool


class Timeline:
    """It holds two snapshots: a rank may take a new one before it hears of a fault in the old."""

    def __init__(self) -> None:
        self.stretches: list[Stretch] = []

    def make_room(self) -> Any:
        """Gives up a snapshot for the next one, if two are held."""
        held = [stretch for stretch in self.stretches if stretch.window.snapshot is not None]
        if len(held) < 2:
            return None
        older, newer = held
        # Where only this rank's state was disturbed, the others could not start from there.
        is_only_common_start = older.is_shared and not newer.is_shared
        given_up = newer if is_only_common_start and len(newer.window.steps) > 1 else older
        snapshot, given_up.window.snapshot = given_up.window.snapshot, None
        if given_up is older:
            del self.stretches[: self.stretches.index(newer)]
        return snapshot

    def starts(self) -> list[int]:
        return [stretch.first for stretch in self.stretches if stretch.window.snapshot is not None]

    def stretch_of(self, index: int) -> Stretch:
        return next(stretch for stretch in reversed(self.stretches) if stretch.first <= index)

    def step(self, index: int) -> PastStep:
        stretch = self.stretch_of(index)
        return stretch.window.steps[index - stretch.first]

    def end(self) -> int:
        last = self.stretches[-1] if self.stretches else None
        return 0 if last is None else last.first + len(last.window.steps)


class SharedPace(Pace):
    """Takes its snapshots at steps that the ranks have settled on, whatever its own clock says."""

    def __init__(self, options: WatchOptions) -> None:
        super().__init__(options)
        # Until the next shared snapshot. None while some ranks do not take part.
        self.steps_left: int | None = None

    def snapshot_is_due(self, steps: int, nbytes: int) -> bool:
        if self.steps_left is None:
            return super().snapshot_is_due(steps, nbytes)
        return self.steps_left <= 1

    def _is_cheap_start(self) -> bool:
        # Waiting for other ranks lengthens a short step, and shared snapshots are few.
        return self.steps_run < FIRST_SHORT_STEPS and self.step_cost.seconds < _SHORT_SECONDS

    def propose(self, bytes_per_step: int) -> int:
        """The number of steps until the next snapshot."""
        if isinstance(self._every, int):
            return self._every
        if self.steps_run == 0:
            return 1
        steps = _LEAST_STEPS
        if self.steps_run == 1:
            # The first step's time says little.
            return steps
        while not super().snapshot_is_due(steps, steps * bytes_per_step):
            steps *= 2
        return steps
