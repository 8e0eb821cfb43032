"""Runs the last checks as the process ends, and makes a failure show in its exit status."""

import atexit
import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from nanhunt import runlog

_last_checks: dict[Callable[[], None], None] = {}
# Whether the program has asked for a status other than 0, and whether nanhunt needs one.
_is_abrupt = _has_failed = False
_exit_at_once = os._exit


def before_exit(check: Callable[[], None]) -> None:
    """A forked child runs only the checks that it has asked for itself."""
    if check not in _last_checks:
        _last_checks[check] = None
        _install()
        # Handlers run in reverse order, so this puts ours before those of frameworks imported
        # since.
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)


def cancel(check: Callable[[], None]) -> None:
    _last_checks.pop(check, None)


def note_exit(code: Any) -> None:
    global _is_abrupt
    _is_abrupt = code not in (None, 0)


def is_abrupt() -> bool:
    """Whether the process is ending with an error of its own, as far as that can be seen."""
    return _is_abrupt or getattr(sys, "last_value", None) is not None


def fail_at_exit() -> None:
    global _has_failed
    _has_failed = True


def run_last_checks() -> bool:
    """Gives whether the exit status must change from 0 to 1."""
    while _last_checks:
        check = next(iter(_last_checks))
        del _last_checks[check]
        check()
    runlog.close_all()
    return _has_failed and not is_abrupt()


def exit_now(status: int) -> NoReturn:
    runlog.close_all()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    _exit_at_once(status)


def forget() -> None:
    global _is_abrupt, _has_failed
    _last_checks.clear()
    _is_abrupt = _has_failed = False


def _at_exit() -> None:
    if run_last_checks():
        # Python ignores `sys.exit` in an atexit handler, and `os._exit` would lose buffered files.
        # So a C exit handler calls exit(1), after Python has shut down.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)


@functools.cache
def _install() -> None:
    raise_exit = sys.exit

    @functools.wraps(raise_exit)
    def exit_noted(code: Any = None, /) -> NoReturn:
        note_exit(code)
        raise_exit(code)

    # This is how the children of `multiprocessing` end.
    @functools.wraps(_exit_at_once)
    def exit_checked(status: int) -> NoReturn:
        try:
            note_exit(status)
            status = 1 if run_last_checks() else status
        finally:
            _exit_at_once(status)

    sys.exit, os._exit = exit_noted, exit_checked
    os.register_at_fork(after_in_child=forget)
