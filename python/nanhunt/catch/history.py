"""The numbers of earlier steps, in bounded memory, and the limit on skipped steps."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nanhunt.step.rule import Reading
from nanhunt.trace.json_numbers import spell_numbers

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
_MAX_NORM_CHANGES = 32
# Gradients that overflow float16 at this scale are themselves beyond 6e7.
_LEAST_SCALE = 2.0**-10
_MAX_SKIPS = 50
# The run log gets 2^7 entries each time that the run doubles in length.
_LOGGED_BITS = 8

_Entry = tuple[int, Reading]


class History:
    """Keeps the first steps, the latest ones, and an even sample of those between."""

    def __init__(self) -> None:
        self._first: list[_Entry] = []
        self._older: list[_Entry] = []
        self._recent: deque[_Entry] = deque()
        self._aged = 0
        self._stride = 1
        self._norms: Mapping[str, float] | None = None
        self._norm_changes = 0

    def add(self, step: int, reading: Reading) -> None:
        if reading.parameter_norms is not None and not self._is_news(reading.parameter_norms):
            reading = replace(reading, parameter_norms=None)
        (self._first if len(self._first) < _FIRST_STEPS else self._recent).append((step, reading))
        if len(self._recent) > _RECENT_STEPS:
            self._age(self._recent.popleft())

    def before(self, step: int) -> list[dict[str, Any]]:
        entries = (*self._first, *self._older, *self._recent)
        return [_json(*entry) for entry in entries if entry[0] < step]

    @staticmethod
    def is_logged(count: int) -> bool:
        return count % (1 << max(count.bit_length() - _LOGGED_BITS, 0)) == 0

    @staticmethod
    def for_log(step: int, reading: Reading) -> dict[str, Any]:
        return spell_numbers(_json(step, reading, _FIELDS[:-1]))

    def _is_news(self, norms: Mapping[str, float]) -> bool:
        """The norm of each parameter is kept at first, and whenever one has grown tenfold."""
        earlier = self._norms
        if earlier is not None and (
            self._norm_changes == _MAX_NORM_CHANGES
            or not any(norm > 10 * max(earlier.get(name, norm), 1) for name, norm in norms.items())
        ):
            return False
        self._norms = norms
        self._norm_changes += 1
        return True

    def _age(self, entry: _Entry) -> None:
        if self._aged % self._stride == 0:
            self._older.append(entry)
        self._aged += 1
        if len(self._older) > _OLDER_STEPS:
            del self._older[1::2]
            self._stride *= 2


def _json(step: int, reading: Reading, fields: tuple[str, ...] = _FIELDS) -> dict[str, Any]:
    values = {"step": step, **{name: getattr(reading, name) for name in fields}}
    return {name: value for name, value in values.items() if value is not None}


class SkipLimit:
    """A program or its loss scaler may skip steps, but not all of them."""

    def __init__(self) -> None:
        self._scale: float | None = None
        self._highest: tuple[int, float] | None = None
        self._has_fallen = self._has_updates = False
        self._skips = 0

    def is_routine(self, skipped: Reading, later: Reading) -> bool:
        """Whether a skip is a loss scaler's: the loss is finite, and the scale falls in answer."""
        if skipped.has("raised", "loss"):
            return False
        if skipped.has_scaler or skipped.loss_scale is None:
            return skipped.has_scaler
        return self._has_fallen or (later.loss_scale or math.inf) < skipped.loss_scale

    def note_healthy(self, step: int, reading: Reading) -> None:
        self._note_scale(step, reading)
        self._has_updates |= reading.updates
        # The healthy parts of an update that is then skipped are no progress.
        if reading.updates or not self._has_updates:
            self._skips = 0

    def note_skip(self, step: int, reading: Reading) -> str | None:
        """A sentence on why the skips will never end, if with this step that is clear."""
        scale, fell = reading.loss_scale, self._note_scale(step, reading)
        if (
            fell
            and self._highest
            and scale is not None
            and scale < _LEAST_SCALE <= self._highest[1]
        ):
            return (
                f"The loss scale collapsed: it fell from {self._highest[1]:g} after step "
                f"{self._highest[0]} to {scale:g}, and the gradients are still not finite."
            )
        self._skips = 0 if fell else self._skips + 1
        # While the scale can still fall, the steps may be parts of one accumulated update.
        is_falling = (reading.has_scaler or self._has_fallen) and (scale or 0) > 1
        if self._skips >= _MAX_SKIPS * (20 if is_falling else 1):
            return f"The last {self._skips} steps were all bad, and made no update."
        return None

    def _note_scale(self, step: int, reading: Reading) -> bool:
        """Says whether the scale fell after a skip."""
        scale, earlier = reading.loss_scale, self._scale
        if scale is None:
            return False
        self._scale = scale
        if self._highest is None or scale >= self._highest[1]:
            self._highest = step, scale
        fell = earlier is not None and scale < earlier and (reading.has_scaler or self._skips > 0)
        self._has_fallen |= fell
        return fell or (self._has_fallen and earlier is not None and scale < earlier)
