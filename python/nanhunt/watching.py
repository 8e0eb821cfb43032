"""`nanhunt.watch`: wraps the function that makes a step."""

import contextlib
import functools
import importlib
import sys
import types
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nanhunt import runlog
from nanhunt.catch.adapter import StepCall
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.reachable import ReachableObjects
from nanhunt.catch.watcher import Watcher
from nanhunt.frameworks import FRAMEWORKS, Framework, choose_framework, framework_of
from nanhunt.messages import warn_unchecked
from nanhunt.ranks.watcher import make_watcher


def watch(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Wraps a training step, so that the first one that gives NaN or Inf leaves a trace.

    It also serves as a decorator, with or without options. Those are `path`, `on_failure`,
    `spikes`, `keep_every`, `max_traces`, `max_trace_bytes`, `first_step`, `snapshot_every`,
    `state`, `diagnosis_seconds`, `ignore`, `keep_tensors`, `rank_timeout` and `framework`;
    `docs/watch.md` describes them.
    """
    name = options.pop("framework", None)
    framework = None if name is None else choose_framework(name)
    wrap = functools.partial(Watched, options=WatchOptions(**options), framework=framework)
    return wrap if fn is None else wrap(fn)


class Watched:
    def __init__(
        self, function: Callable[..., Any], options: WatchOptions, framework: Framework | None
    ) -> None:
        if not callable(function):
            raise TypeError(f"watch takes the function that makes a step, not {function!r}")
        self._function = function
        functools.update_wrapper(self, function, updated=())
        self._options = options
        self._framework = framework
        self._watcher: Watcher | None = None
        self._stands_aside = bool(runlog.record_settings())
        if not self._stands_aside:
            _follow_loaders(framework)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = StepCall(self._function, args, kwargs)
        if self._watcher is None and not self._stands_aside:
            self._framework = self._framework or _framework_in_reach(call, self._options)
            if self._framework is None:
                return self._run_to_find_framework(call)
            self._start(self._framework)
        if self._watcher is None:
            return self._function(*args, **kwargs)
        return self._watcher.run(call)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name == "_function":
            raise AttributeError(name)
        return getattr(self._function, name)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self._function, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        # A copy, as in a checkpoint or a worker process, starts without the snapshot.
        return Watched, (self._function, self._options, self._framework)

    def check(self) -> None:
        """Checks all state now, as before a checkpoint is saved."""
        if self._watcher is not None:
            self._watcher.check()

    def _start(self, framework: Framework) -> None:
        try:
            adapter = framework.load().make_adapter(self._function, self._options)
        except Exception as problem:
            self._stands_aside = True
            cannot_watch(self._options, problem)
            return
        self._watcher = make_watcher(
            adapter, self._options, name=getattr(self._function, "__name__", "step")
        )
        finish_with(self, self._watcher)

    def _run_to_find_framework(self, call: StepCall) -> Any:
        """Profiles one step to see which framework it calls. That step goes unwatched."""
        calls: Counter[str] = Counter()

        def count(frame: types.FrameType, event: str, argument: Any) -> None:
            module = getattr(argument, "__module__", None) if event == "c_call" else None
            calls[module or frame.f_globals.get("__name__", "")] += 1

        profiler = sys.getprofile()
        if profiler is None:
            sys.setprofile(count)
        try:
            return call.function(*call.args, **call.kwargs)
        finally:
            if profiler is None:
                sys.setprofile(None)
            found = (framework_of(module) for module, _ in calls.most_common())
            self._framework = next(filter(None, found), None)
            self._options = replace(self._options, first_step=self._options.first_step + 1)
            if self._framework is None:
                self._stands_aside = True
                cannot_watch(self._options, "its framework is unknown; pass framework=")


def _follow_loaders(framework: Framework | None) -> None:
    """Hooks PyTorch's loaders now, since the first batch is loaded before the first step.

    If that fails, the first step says why.
    """
    with contextlib.suppress(Exception):
        if (chosen := framework or choose_framework()).module == "torch":
            importlib.import_module(f"{chosen.package}.core.loaders").follow_loaders()


def _framework_in_reach(call: StepCall, options: WatchOptions) -> Framework | None:
    imported = [framework for framework in FRAMEWORKS if sys.modules.get(framework.module)]
    if len(imported) == 1:
        return imported[0]
    arguments = [*call.args, *call.kwargs.values()]
    scores = ReachableObjects(call.function, arguments, options.state).framework_scores
    return max(scores, key=scores.__getitem__, default=None)


def cannot_watch(options: WatchOptions, problem: object) -> None:
    runlog.log_for(str(options.path))
    warn_unchecked(f"nanhunt cannot watch this training: {problem}")


def finish_with(owner: object, watcher: Watcher) -> None:
    weakref.finalize(owner, watcher.retire).atexit = False
