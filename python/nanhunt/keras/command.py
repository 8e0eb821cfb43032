"""Under `nanhunt record`, gives each call of `fit`, `evaluate` and `predict` a callback."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from nanhunt.catch.adapter import Adapter
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.watcher import Watcher
from nanhunt.frameworks import framework_of
from nanhunt.keras.callback import Watch
from nanhunt.launch.session import Session, suspended


class _SessionWatch(Watch):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._options = session.options

    def _stands_aside(self) -> bool:
        return False

    def _skips(self, step: int) -> bool:
        return self._session.skips(step)

    def _make_watcher(self, adapter: Adapter, options: WatchOptions) -> Watcher:
        return self._session.watcher(adapter, options.first_step)

    def _release(self, watcher: Watcher) -> None:
        self._session.release(watcher)


def install(session: Session) -> None:
    for name in ("fit", "evaluate", "predict"):
        setattr(
            keras.Model, name, _with_callback(getattr(keras.Model, name), session, name == "fit")
        )


def _with_callback(
    method: Callable[..., Any], session: Session, trains: bool
) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        framework = framework_of("keras")
        # Validation is inside `fit`, and has the callbacks of that.
        if session.is_suspended or framework is None or not session.claim(framework.name, trains):
            return method(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        given, watch = call.arguments.get("callbacks"), _SessionWatch(session)
        if isinstance(given, keras.callbacks.CallbackList):
            watch.set_model(args[0])
            given.callbacks.insert(0, watch)
        else:
            call.arguments["callbacks"] = [watch, *(keras.tree.flatten(given) if given else ())]
        try:
            with suspended():
                return method(*call.args, **call.kwargs)
        finally:
            if isinstance(given, keras.callbacks.CallbackList):
                given.callbacks.remove(watch)

    return watched
