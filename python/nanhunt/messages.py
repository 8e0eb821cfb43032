"""What nanhunt says inside a training process."""

import contextlib
import sys
import warnings

from nanhunt.launch import mailbox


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
    """Steps go unchecked, so `nanhunt record` must not call the run a success."""
    warn(text)
    mailbox.tell("blind", framework=framework, reason=text)
