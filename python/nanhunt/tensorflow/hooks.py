"""Installs the hooks that stay for the life of the process."""

import os
import threading
from typing import Any

from nanhunt.catch import sandbox
from nanhunt.private import EVERYTHING
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import gradient_hooks, op_hooks
from nanhunt.tensorflow.capture.repeatable_random import repeatable_random
from nanhunt.tensorflow.internals import Original
from nanhunt.tensorflow.sessions import hooks as session_hooks

_lock = threading.RLock()
_is_installed = False


def _nothing(*args: Any, **kwargs: Any) -> None:
    return


# What the sandbox replaces so that a re-run writes no file. `op_hooks` skips the ops that write.
_FILE_WRITERS: dict[str, Original] = {
    **{
        f"{internals.FILE_SYSTEM}:{name}": _nothing
        for name in (
            *("DeleteFile", "DeleteRecursively", "CreateDir", "RecursivelyCreateDir"),
            *("CopyFile", "RenameFile", "WriteStringToFile"),
        )
    },
    f"{internals.FILE_SYSTEM}:WritableFile": lambda original, _, mode: original(os.devnull, mode),
    "tensorflow:io.gfile.GFile.write": _nothing,
    "tensorflow:io.TFRecordWriter.write": _nothing,
    "tensorflow:io.TFRecordWriter.__init__": lambda new, own, *_, **__: new(own, os.devnull),
    "tensorflow:train.CheckpointManager.save": _nothing,
}


def prepare() -> None:
    """Lets nanhunt annotate the functions that are traced from now on.

    `record`, `watch` and `Watch` call it. A function that was traced earlier is traced a second
    time when it is recorded, which repeats its Python side effects; call this first to avoid that.
    """
    global _is_installed
    with _lock:
        if _is_installed or not internals.names.has(EVERYTHING):
            return
        _is_installed = True
        for point, hook in (
            *gradient_hooks.HOOKS.items(),
            *op_hooks.HOOKS.items(),
            *session_hooks.HOOKS.items(),
        ):
            internals.install_hook(point, hook)
        sandbox.REPLACEMENTS.update(_FILE_WRITERS)
        if os.environ.get("NANHUNT_REPEATABLE_RANDOM", "0") != "0":
            repeatable_random()
