"""Tells when a program starts on another model, as in the next fold of a cross-validation."""

from collections import deque
from collections.abc import Sequence

# Models that take turns, as in a GAN, each come again within so many steps.
_RECENT_STEPS = 16


class Models:
    """It goes by norms, since a program may move or copy its arrays between steps."""

    def __init__(self) -> None:
        self._recent: deque[set[float]] = deque(maxlen=_RECENT_STEPS)
        self._went_on = False

    def is_new(self, norms: Sequence[tuple[float, float]]) -> bool:
        """Takes those of some parameters and optimizer state, before and after each step.

        A program that changes all its state between any two steps has only one model.
        """
        if not norms:
            return False
        goes_on = any(old in known for known in reversed(self._recent) for old, _ in norms)
        if changed := {norm for pair in norms if pair[0] != pair[1] for norm in pair if norm}:
            self._recent.append(changed)
        is_new, self._went_on = self._went_on and not goes_on, goes_on
        return is_new
