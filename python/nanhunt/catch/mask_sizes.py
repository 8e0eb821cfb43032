"""When the count of Inf in a step's result shows that it holds only a known mask."""

from collections.abc import Hashable

from nanhunt.catch.policy import Policy

_MAX_SIZES = 16


class MaskSizes:
    """The counts that a result has had. One more than a mask has may be a real fault."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def note(self, size: Hashable) -> Hashable:
        """Gives `size`, or None for each new one once there have been too many to record."""
        if len(self._seen) < _MAX_SIZES:
            self._seen.add(size)
        return size if size in self._seen else None

    @property
    def may_hide_failure(self) -> bool:
        """If a mask varies, no count rules a fault out. In a training that is only a warning."""
        return len(self._seen) > 1 and not Policy.has_trained
