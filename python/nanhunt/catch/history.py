"""The numbers of earlier steps, in bounded memory, and the watch on the loss scale."""

from collections import deque
from dataclasses import replace
from typing import Any

from nanhunt.catch.adapter import Reading

_FIELDS = (
    "loss",
    "gradient_norm",
    "parameter_norm",
    "learning_rate",
    "loss_scale",
    "parameter_norms",
)
_RECENT_STEPS = 256
_FIRST_STEPS = 16
_OLDER_STEPS = 256
# Gradients that overflow float16 at this scale are themselves beyond 6e7.
_LEAST_SCALE = 2.0**-10
_MAX_DISCARDED_STEPS = 50

_Entry = tuple[int, Reading]


class History:
    """Keeps the first steps, the latest ones, and an even sample of those between."""

    def __init__(self) -> None:
        self._first: list[_Entry] = []
        self._older: list[_Entry] = []
        self._recent: deque[_Entry] = deque()
        self._aged = 0
        self._stride = 1
        self._has_norms = False

    def add(self, step: int, reading: Reading) -> None:
        if reading.parameter_norms is not None:
            # Those of one step are enough to show growth.
            reading = replace(reading, parameter_norms=None) if self._has_norms else reading
            self._has_norms = True
        (self._first if len(self._first) < _FIRST_STEPS else self._recent).append((step, reading))
        if len(self._recent) > _RECENT_STEPS:
            self._age(self._recent.popleft())

    def before(self, step: int) -> list[dict[str, Any]]:
        entries = (*self._first, *self._older, *self._recent)
        return [_json(*entry) for entry in entries if entry[0] < step]

    def _age(self, entry: _Entry) -> None:
        if self._aged % self._stride == 0:
            self._older.append(entry)
        self._aged += 1
        if len(self._older) > _OLDER_STEPS:
            del self._older[1::2]
            self._stride *= 2


def _json(step: int, reading: Reading) -> dict[str, Any]:
    values = {"step": step, **{name: getattr(reading, name) for name in _FIELDS}}
    return {name: value for name, value in values.items() if value is not None}


class ScaleWatch:
    """A loss scaler may skip steps, but not all of them."""

    def __init__(self) -> None:
        self._scale: float | None = None
        self._highest: tuple[int, float] | None = None
        self._discarded = 0

    def collapse(self, step: int, reading: Reading) -> str | None:
        """A sentence on how the scale collapsed, if with this step it has."""
        if reading.loss_scale is None and not (reading.doubtful_gradients or self._discarded):
            return None
        scale, earlier = reading.loss_scale, self._scale
        fell = scale is not None and earlier is not None and scale < earlier
        if scale is not None:
            self._scale = scale
            if self._highest is None or scale >= self._highest[1]:
                self._highest = step, scale
        if fell and self._highest and scale is not None and scale < _LEAST_SCALE:
            (since, highest), self._highest = self._highest, (step, scale)
            if highest >= _LEAST_SCALE and reading.doubtful_gradients:
                return (
                    f"The loss scale collapsed: it fell from {highest:g} after step {since} "
                    f"to {scale:g}, and the gradients are still not finite."
                )
        self._discarded = self._discarded + 1 if reading.doubtful_gradients and not fell else 0
        # While the scale can still fall, the steps may be parts of one accumulated update.
        patience = 20 if scale is not None and scale > 1 else 1
        if self._discarded == _MAX_DISCARDED_STEPS * patience:
            return f"The gradients of the last {self._discarded} steps all held NaN or Inf."
        return None
