"""What nanhunt says inside a training process."""

import contextlib
import sys
import warnings

from nanhunt import runlog


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        # Under `-W error` it would end the training.
        say(text)


def warn_unchecked(text: str, framework: str | None = None) -> None:
    """Steps go unchecked, so the run must not be called clean."""
    warn(text)
    runlog.note_blind(text, framework)
