"""Each gradient's norm for the history, where the check itself needs only the program's total."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import median

import torch

from nanhunt.step.rule import Reading
from nanhunt.torch.core.measure import measure

_EVERY = 8
_RISE = 2


class ClippedNorms:
    """They are measured now and then, and whenever the total has risen well above the last few."""

    def __init__(self) -> None:
        self._updates = 0
        self._totals: deque[float] = deque(maxlen=_EVERY)

    def sample(
        self, clipped: Iterable[tuple[str, torch.Tensor | None]], total: float
    ) -> dict[str, float] | None:
        """As they were before the clipping, which scales all by one factor."""
        is_due = self._updates % _EVERY == 0
        self._updates += 1
        if not (is_due or total > _RISE * median(self._totals)):
            return None
        self._totals.append(total)
        sizes = measure(clipped, is_state=True)
        factor = total / sizes.norm if sizes.norm else 1
        return {name: x * factor for name, x in zip(sizes.names, sizes.norms, strict=True)}


def undo_clipping(reading: Reading, total: float | None) -> None:
    """For gradients that were measured after it. A norm that sticks to its limit says nothing."""
    norm = reading.gradient_norm
    if norm and total and norm < total < math.inf:
        norms = reading.gradient_norms or {}
        reading.gradient_norm = total
        reading.gradient_norms = {name: x * total / norm for name, x in norms.items()}
