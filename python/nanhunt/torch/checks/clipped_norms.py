"""The norm of each gradient, for the history, where the check uses only the clipping's total."""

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
    """Measures them every few updates, and whenever the total is well above the recent ones."""

    def __init__(self) -> None:
        self._updates = 0
        self._totals: deque[float] = deque(maxlen=_EVERY)

    def sample(
        self, clipped: Iterable[tuple[str, torch.Tensor | None]], total: float
    ) -> dict[str, float] | None:
        """The norms from before the clipping, which scaled all by one factor. None if not due."""
        is_due = self._updates % _EVERY == 0
        self._updates += 1
        if not (is_due or total > _RISE * median(self._totals)):
            return None
        self._totals.append(total)
        sizes = measure(clipped, is_state=True)
        factor = total / sizes.norm if sizes.norm else 1
        return {name: x * factor for name, x in zip(sizes.names, sizes.norms, strict=True)}


def undo_clipping(reading: Reading, total: float | None) -> None:
    """Scales norms that were measured after clipping back up, or the history would be flat."""
    norm = reading.gradient_norm
    if norm and total and norm < total < math.inf:
        norms = reading.gradient_norms or {}
        reading.gradient_norm = total
        reading.gradient_norms = {name: x * total / norm for name, x in norms.items()}
