"""Called by the `sitecustomize` that `nanhunt record` gives each Python that its command starts.

Nothing heavy is imported before a framework is: a program may first set the variables that NumPy
reads, and many of these processes are mere launchers.
"""

import functools
import importlib
from typing import TYPE_CHECKING

from nanhunt import runlog
from nanhunt.catch import exits
from nanhunt.frameworks import FRAMEWORKS, Framework
from nanhunt.launch.imports import after_import
from nanhunt.messages import warn_unchecked

if TYPE_CHECKING:
    from nanhunt.launch.session import Session


def boot() -> None:
    for framework in FRAMEWORKS:
        after_import(framework.module, functools.partial(_install, framework))
    for package in ("keras", "tf_keras"):
        after_import(package, functools.partial(_install_keras, package))


@functools.cache
def _session() -> "Session":
    from nanhunt.launch.session import open_session

    return open_session(runlog.record_settings())


def _install(framework: Framework) -> None:
    try:
        session = _session()
        session.hooks.append(framework.load().install(session))
    except Exception as problem:
        warn_unchecked(f"nanhunt cannot record {framework.name}: {problem!r}", framework.name)
        return
    _finish_at_exit(session)


def _install_keras(package: str) -> None:
    """Under Keras each batch is a step, whatever the backend."""
    try:
        session = _session()
        # Import Keras 3 first, or its own hook would run in the middle of the next import.
        importlib.import_module("keras")
        command = importlib.import_module("nanhunt.keras.launch")
        command.install(session, importlib.import_module(package))
    except Exception as problem:
        warn_unchecked(f"nanhunt cannot record Keras: {problem!r}", "keras")
        return
    _finish_at_exit(session)


def _finish_at_exit(session: "Session") -> None:
    # Registered again for each framework, so that it runs before that one shuts down.
    exits.cancel(session.finish)
    exits.before_exit(session.finish)
