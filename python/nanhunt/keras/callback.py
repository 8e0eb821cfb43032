"""`nanhunt.keras.Watch`: makes each batch of `fit`, `evaluate` and `predict` a watched step."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras

from nanhunt import runlog
from nanhunt.catch.adapter import Adapter, StepCall
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.watcher import Watcher
from nanhunt.keras.internals import WithoutBatchHooks
from nanhunt.ranks.watcher import make_watcher
from nanhunt.watching import cannot_watch, finish_with

Logs = dict[str, Any] | None
# By mode: the model, optimizer and options that a watcher was made for, and the watcher.
Watchers = dict[str, tuple[tuple[Any, ...], Watcher]]


class _Loop:
    """Replaces the model's step function during one call of `fit`, `evaluate` or `predict`."""

    def __init__(
        self, model: Any, mode: str, watcher: Watcher, steps: Any, skips: Callable[[int], bool]
    ) -> None:
        self.watcher = watcher
        self.has_begun = False
        self._model = model
        self._attribute = f"{mode}_function"
        self._skips = skips
        self._original = getattr(model, self._attribute)
        self._wrapped = steps.wrap_step_function(model, mode, self._original, self._run)

    def __call__(self, *args: Any) -> Any:
        result = self._wrapped(*args)
        # Finish the check now, since the next callback may save a checkpoint.
        self._attempt(self.watcher.flush)
        return result

    def _run(self, call: StepCall) -> Any:
        if self._skips(self.watcher.next_step):
            self.watcher.next_step += 1
            return call.function(*call.args, **call.kwargs)
        return self._attempt(self.watcher.run, call)

    def _attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except BaseException:
            # Keras calls no `on_*_end` after an exception.
            self.leave()
            raise

    def enter(self) -> None:
        setattr(self._model, self._attribute, self)

    def leave(self) -> None:
        if getattr(self._model, self._attribute) is self:
            setattr(self._model, self._attribute, self._original)


class Watch(WithoutBatchHooks, keras.callbacks.Callback):
    """Takes the options of `nanhunt.watch`.

    In `fit`, steps are counted as the optimizer counts them, across epochs and from where it
    stands. In `evaluate`, `predict` and validation they are the numbers of the batches.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options = WatchOptions(**options)
        self._loops: dict[str, _Loop] = {}
        # Watchers outlive their loops, so that each epoch's validation does not repeat a warning.
        self._watchers: Watchers = {}

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # Under JAX, reading `self.model` would copy the state back into the variables.
        self._given_model = model

    def on_train_begin(self, logs: Logs = None) -> None:
        self._begin("train")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        loop = self._loops.get("train")
        # Read `iterations` only now, since a later callback's `on_train_begin` may restore a
        # backup.
        if loop is not None and not loop.has_begun:
            loop.has_begun = True
            iterations = getattr(self._given_model.optimizer, "iterations", 0)
            # Neither `int` nor NumPy takes a mirrored variable, but a sum is a plain tensor.
            loop.watcher.next_step += int(iterations + 0)

    def on_train_end(self, logs: Logs = None) -> None:
        if (watcher := self._end("train")) is not None:
            watcher.check()

    def on_test_begin(self, logs: Logs = None) -> None:
        self._begin("test")

    def on_test_end(self, logs: Logs = None) -> None:
        self._end("test")

    def on_predict_begin(self, logs: Logs = None) -> None:
        self._begin("predict")

    def on_predict_end(self, logs: Logs = None) -> None:
        self._end("predict")

    def _is_disabled(self) -> bool:
        return bool(runlog.record_settings())

    def _skips(self, step: int) -> bool:
        """Whether this step of `fit` runs unwatched."""
        return False

    def _make_watcher(self, adapter: Adapter, options: WatchOptions, name: str) -> Watcher:
        watcher = make_watcher(adapter, options, name)
        finish_with(self, watcher)
        return watcher

    def _watcher_for(self, mode: str, steps: Any) -> Watcher:
        model, options = self._given_model, self._options
        if mode != "train" and "train" in self._loops:
            options = replace(options, first_step=0, keep_every=None)
        key = model, getattr(model, "optimizer", None), options
        made_for, watcher = self._watchers.get(mode, (None, None))
        if watcher is None or made_for != key:
            if watcher is not None:
                watcher.retire()
            adapter = steps.make_adapter(model, mode, options)
            watcher = self._make_watcher(adapter, options, f"{mode}_step")
            self._watchers[mode] = key, watcher
        watcher.next_step = options.first_step
        return watcher

    def _begin(self, mode: str) -> None:
        model = self._given_model
        # An earlier call may have ended in another callback's exception.
        abandoned: Callable[..., Any] | None = getattr(model, f"{mode}_function", None)
        if isinstance(abandoned, _Loop):
            abandoned.leave()
        if self._is_disabled():
            return
        try:
            steps = importlib.import_module(f"nanhunt.keras.{backend_of(model)}_steps")
            skips = self._skips if mode == "train" else lambda step: False
            self._loops[mode] = _Loop(model, mode, self._watcher_for(mode, steps), steps, skips)
        except Exception as problem:
            cannot_watch(self._options, problem)
        else:
            self._loops[mode].enter()

    def _end(self, mode: str) -> Watcher | None:
        if (loop := self._loops.pop(mode, None)) is None:
            return None
        loop.leave()
        return loop.watcher


def is_legacy(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("tf_keras"), "Model", ()))


def backend_of(model: Any) -> str:
    return "tensorflow" if is_legacy(model) else keras.backend.backend()
