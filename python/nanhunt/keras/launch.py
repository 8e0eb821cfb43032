"""Under `nanhunt record`, gives each call of `fit`, `evaluate` and `predict` a callback."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import keras

from nanhunt.catch.adapter import Adapter
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.watcher import Watcher
from nanhunt.frameworks import framework_of
from nanhunt.keras.callback import Watch, Watchers, backend_of
from nanhunt.launch.session import Session, suspended

# Shared by all calls, so that a program that calls `predict` for each batch is warned once.
_watchers: Watchers = {}
# The callbacks of the calls that are running.
_running: list[Watch] = []


class _SessionWatch(Watch):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._options, self._watchers = session, session.options, _watchers

    def _is_disabled(self) -> bool:
        return False

    def _skips(self, step: int) -> bool:
        return self._session.skips(step)

    def _make_watcher(self, adapter: Adapter, options: WatchOptions, name: str) -> Watcher:
        return self._session.watcher(adapter, name=name)


def install(session: Session, package: ModuleType = keras) -> None:
    for name in ("fit", "evaluate", "predict"):
        method = getattr(package.Model, name)
        setattr(package.Model, name, _with_callback(method, session, package, name == "fit"))


def _with_callback(
    method: Callable[..., Any], session: Session, package: ModuleType, trains: bool
) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given: Any = call.arguments.get("callbacks")
        framework = framework_of(backend_of(call.args[0]))
        is_list = isinstance(given, package.callbacks.CallbackList)
        callbacks = given.callbacks if is_list else keras.tree.flatten(given or [])
        # Validation already has the callback of its `fit`, and a `with` block records its own step.
        is_taken = any(map(_running.count, callbacks)) or (session.is_suspended and not _running)
        if is_taken or framework is None or not session.claim(framework.name, trains):
            return method(*args, **kwargs)
        watch = _SessionWatch(session)
        watch.set_model(call.args[0])
        with contextlib.ExitStack() as undo:
            if not session.is_suspended:
                undo.enter_context(suspended())
            for members in (callbacks, _running):
                members.insert(0, watch)
                undo.callback(members.remove, watch)
            call.arguments["callbacks"] = given if is_list else callbacks
            return method(*call.args, **call.kwargs)

    return watched
