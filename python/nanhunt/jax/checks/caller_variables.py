"""Tells from the caller's variables whether it takes a step's update.

A JAX step only returns new state. The caller skips the update by keeping the old state, as in `if
isfinite(loss): params = new_params`.
"""

import dis
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from nanhunt.jax.core import arrays, trees
from nanhunt.step.rule import Reading
from nanhunt.trace.source import is_user_file

_BRANCHES = re.compile(r"JUMP|CALL|RETURN|YIELD|RAISE|FOR_ITER")
_thread = threading.local()


def holders(leaves: Iterable[Any]) -> set[str]:
    """The program's variables that hold any of the arrays."""
    wanted = {id(leaf) for leaf in leaves if not arrays.is_deleted(leaf)}
    variables = trees.program_variables() if wanted else []
    return {path[0].rpartition(".")[2] for path, array in variables if id(array) in wanted}


def may_drop(old: Iterable[Any]) -> bool:
    """Whether the caller will still have the old state, once it has assigned the results."""
    frame: Any = sys._getframe()
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    left = holders(old)
    for each in dis.get_instructions(frame.f_code) if left else ():
        if each.offset > frame.f_lasti and _BRANCHES.search(each.opname):
            break
        if each.offset > frame.f_lasti and each.opname.startswith("STORE_"):
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            left.difference_update(names[: each.opname.count("STORE_")])
    return bool(left)


def has_taken(old: Iterable[Any], new: Iterable[Any]) -> bool:
    """Whether the program's variables hold the new state, and no longer the old."""
    return bool(holders(new)) and not holders(old)


def as_skipped(reading: Reading) -> Reading:
    """If the caller takes the update after all, the next step inherits the fault."""
    skipped = replace(reading.without("state"), updates=False)
    return skipped if skipped.has("loss", "gradient") else skipped.adding("gradient", "gradient")


def before_saving(check: Callable[[], None] | None) -> None:
    """Calls `check` before this thread writes a file, so that no bad checkpoint is saved."""
    _thread.check = check
    if check is not None:
        _install_audit_hook()


@cache
def _install_audit_hook() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event == "os.mkdir") and (check := getattr(_thread, "check", None)):
            writer = sys._getframe(1).f_globals.get("__name__", "")
            if not writer.startswith(("nanhunt.", "importlib.")):
                _thread.check = None
                check()
                _thread.check = check

    sys.addaudithook(audit)
