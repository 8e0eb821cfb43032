"""Notices when the program changes its state between steps."""

from operator import sub

from nanhunt.torch.internals import version_of
from nanhunt.torch.watch.objects import Objects, Signature

# After so many ordinary steps in a row, looking once for each step is enough.
_STEPS_TO_TRUST = 8
_MAX_HABITS = 16


class Disturbance:
    """At first it compares the signature after one step with that before the next.

    Most steps change the signature by the same amounts. Once those are known, it looks only before
    a step, and takes any other change for a disturbance.
    """

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._before: Signature = ()
        self._after: Signature | None = None
        self._gradients: list[tuple[int, int] | None] = []
        self._habits: set[Signature] = set()
        self._ordinary_steps = 0

    def before_step(self) -> bool:
        """Whether the state differs from what the last step left."""
        earlier, self._before = self._before, self._objects.signature()
        if self._after is None:
            is_disturbed = tuple(map(sub, self._before, earlier)) not in self._habits
        else:
            pairs = zip(self._mark_gradients(), self._gradients, strict=False)
            # Clearing a gradient is no disturbance, since that is noted for every step.
            is_disturbed = self._before != self._after or any(a and a != b for a, b in pairs)
        if is_disturbed:
            self._ordinary_steps = 0
        return is_disturbed

    def after_step(self) -> None:
        if self._ordinary_steps >= _STEPS_TO_TRUST:
            self._after = None
            return
        before = self._before
        self.accept()
        change = tuple(map(sub, self._before, before))
        self._ordinary_steps = self._ordinary_steps + 1 if change in self._habits else 0
        if len(self._habits) >= _MAX_HABITS:
            self._habits.clear()
        self._habits.add(change)

    def accept(self) -> None:
        """Takes the state as it is now for the one to go on from."""
        self._before = self._after = self._objects.signature()
        self._gradients = self._mark_gradients()

    def insist(self) -> None:
        """Makes the next step count as disturbed."""
        self._after = ()

    def _mark_gradients(self) -> list[tuple[int, int] | None]:
        return [None if x is None else (id(x), version_of(x)) for x in self._objects.gradients()]
