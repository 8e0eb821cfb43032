"""What nanhunt says inside a training process."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

from nanhunt import runlog

_postponed: list[str] | None = None


def say(text: str) -> None:
    if _postponed is not None:
        _postponed.append(text)
        return
    with contextlib.suppress(OSError, ValueError):
        print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def postponed_messages() -> Iterator[None]:
    """What `say` is given in the block is printed after it."""
    global _postponed
    texts: list[str] = []
    outer, _postponed = _postponed, texts
    try:
        yield
    finally:
        _postponed = outer
        for text in texts:
            say(text)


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
