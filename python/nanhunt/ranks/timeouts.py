"""Waiting with a time limit, and finishing a trace although the launcher says to stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

_SHORTEST_PAUSE = 0.0002
_LONGEST_PAUSE = 0.02
# A launcher follows SIGTERM with SIGKILL, so after it no wait is longer than this.
_SECONDS_ONCE_TERMINATED = 2

_terminated = threading.Event()


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, _SHORTEST_PAUSE
    while not condition():
        now = time.monotonic()
        if _terminated.is_set():
            deadline = min(deadline, now + _SECONDS_ONCE_TERMINATED)
        if now >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.25, _LONGEST_PAUSE)
    return True


def _note_termination(number: int, frame: object) -> None:
    _terminated.set()


@contextlib.contextmanager
def termination_deferred() -> Iterator[None]:
    """Delays SIGTERM, which torchrun sends to every rank as soon as one has ended."""
    before = signal.getsignal(signal.SIGTERM)
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or before is None or before is _note_termination:
        yield
        return
    signal.signal(signal.SIGTERM, _note_termination)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        if _terminated.is_set():
            _terminated.clear()
            signal.raise_signal(signal.SIGTERM)
