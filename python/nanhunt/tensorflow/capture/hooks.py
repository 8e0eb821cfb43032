"""Installs the hooks that stay, once, and proves that they work."""

import os
import threading

from nanhunt.catch import sandbox
from nanhunt.private import EVERYTHING
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import gradient_hooks, observers
from nanhunt.tensorflow.capture.randomness import repeatable_random
from nanhunt.tensorflow.capture.selftest import run_selftest
from nanhunt.tensorflow.sessions import hooks as session_hooks

_lock = threading.RLock()
_is_installed = False
_is_tested = False


def prepare() -> None:
    """Lets nanhunt take notes on the functions that are traced from now on.

    `record`, `watch` and `Watch` call it. A function that was traced earlier is traced a second
    time when it is recorded, which repeats its Python side effects; call this first to avoid that.
    """
    global _is_installed
    with _lock:
        if _is_installed or not internals.names.has(EVERYTHING):
            return
        _is_installed = True
        for place, hook in (
            *gradient_hooks.HOOKS.items(),
            *observers.HOOKS,
            *session_hooks.HOOKS.items(),
        ):
            internals.replace(place, hook)
        sandbox.REPLACEMENTS.update(observers.WRITERS)
        if os.environ.get("NANHUNT_REPEATABLE_RANDOM", "0") != "0":
            repeatable_random()


def check_hooks() -> None:
    """It runs ops, after which devices can no longer be configured. So it waits for a real step."""
    global _is_tested
    with _lock:
        if not _is_tested:
            _is_tested = True
            try:
                run_selftest()
            except Exception as problem:
                _is_tested = False
                raise internals.unsupported(
                    f"its private API has changed ({problem!r})"
                ) from problem
