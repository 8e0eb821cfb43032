"""Tells a loss scaler's routine skips from others, and notices skips that never end."""

import math

from nanhunt.step.rule import Reading

# Gradients that overflow float16 at this scale are themselves beyond 6e7.
_LEAST_SCALE = 2.0**-10
_MAX_SKIPS = 50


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
        # Healthy micro-batches of an update that is then skipped are no progress.
        if reading.updates or not self._has_updates:
            self._skips = 0

    def note_skip(self, step: int, reading: Reading) -> str | None:
        """Gives a sentence on why the skips will never end, once that is clear."""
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
