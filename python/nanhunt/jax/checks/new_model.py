"""Tells when a program starts on another model, as in the next fold of a cross-validation."""

from collections import deque
from collections.abc import Sequence

# Models that take turns, as in a GAN, each recur within this many steps.
_RECENT_STEPS = 16


class NewModelDetector:
    """Compares norms, not identities, since a program may move or copy its arrays."""

    def __init__(self) -> None:
        self._recent: deque[set[float]] = deque(maxlen=_RECENT_STEPS)
        self._went_on = False

    def is_new(self, norms: Sequence[tuple[float, float]]) -> bool:
        """`norms` has (before, after) for a sample of the step's parameters and optimizer state.

        A model is new if no recent step had any of its norms. A program that changes all its state
        between every two steps is taken to have one model.
        """
        if not norms:
            return False
        goes_on = any(old in known for known in reversed(self._recent) for old, _ in norms)
        if changed := {norm for pair in norms if pair[0] != pair[1] for norm in pair if norm}:
            self._recent.append(changed)
        is_new, self._went_on = self._went_on and not goes_on, goes_on
        return is_new
