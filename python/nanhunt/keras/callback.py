"""`nanhunt.keras.Watch`: makes each batch of `fit`, `evaluate` and `predict` a watched step."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras

from nanhunt.catch.adapter import Adapter, Call
from nanhunt.catch.function import finish_with
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.ranks.watcher import make_watcher
from nanhunt.catch.store import Store
from nanhunt.catch.watcher import Watcher
from nanhunt.launch.session import is_under_record
from nanhunt.messages import warn_unchecked

Logs = dict[str, Any] | None


class _Loop:
    """One call of `fit`, `evaluate` or `predict`. It stands in for the model's step function."""

    def __init__(
        self, model: Any, mode: str, watcher: Watcher, steps: Any, skips: Callable[[int], bool]
    ) -> None:
        self.watcher = watcher
        self._model = model
        self._attribute = f"{mode}_function"
        self._skips = skips
        self._original = getattr(model, self._attribute)
        self._stepwise = steps.stepwise(model, mode, self._original, self._run)

    def __call__(self, *args: Any) -> Any:
        return self._stepwise(*args)

    def _run(self, call: Call) -> Any:
        if self._skips(self.watcher.next_step):
            self.watcher.next_step += 1
            return call.function(*call.args, **call.kwargs)
        try:
            return self.watcher.run(call)
        except BaseException:
            # Keras calls no callback on its way out.
            self.leave()
            raise

    def enter(self) -> None:
        setattr(self._model, self._attribute, self)

    def leave(self) -> None:
        if getattr(self._model, self._attribute) is self:
            setattr(self._model, self._attribute, self._original)


class Watch(keras.callbacks.Callback):
    """Takes the options of `nanhunt.watch`.

    In `fit`, steps are counted as the optimizer counts them, across epochs and from where it
    stands. In `evaluate`, `predict` and validation they are the numbers of the batches.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options = WatchOptions(**options)
        self._store: Store | None = None
        self._loops: dict[str, _Loop] = {}

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # Under JAX, reading `self.model` would copy the state back into the variables.
        self._given_model = model

    def on_train_begin(self, logs: Logs = None) -> None:
        self._begin("train")

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        # A checkpoint may be saved next.
        self._check("train")

    def on_train_end(self, logs: Logs = None) -> None:
        self._end("train")

    def on_test_begin(self, logs: Logs = None) -> None:
        # What a training step has spoiled is not the validation's fault.
        self._check("train")
        self._begin("test")

    def on_test_end(self, logs: Logs = None) -> None:
        self._end("test")

    def on_predict_begin(self, logs: Logs = None) -> None:
        self._begin("predict")

    def on_predict_end(self, logs: Logs = None) -> None:
        self._end("predict")

    def _stands_aside(self) -> bool:
        return is_under_record()

    def _skips(self, step: int) -> bool:
        """Whether this step of `fit` runs unwatched."""
        return False

    def _make_watcher(self, adapter: Adapter, options: WatchOptions) -> Watcher:
        self._store = self._store or Store(options.path, options.max_traces)
        watcher = make_watcher(adapter, options, store=self._store)
        finish_with(self, watcher)
        return watcher

    def _release(self, watcher: Watcher) -> None:
        return

    def _begin(self, mode: str) -> None:
        model, options = self._given_model, self._options
        # An earlier call may have ended in another callback's exception.
        abandoned: Callable[..., Any] | None = getattr(model, f"{mode}_function", None)
        if isinstance(abandoned, _Loop):
            abandoned.leave()
        if self._stands_aside():
            return
        try:
            if mode == "train":
                options = replace(options, first_step=options.first_step + _updates_made(model))
            elif "train" in self._loops:
                options = replace(options, first_step=0, keep_every=None)
            steps = importlib.import_module(f"nanhunt.keras.{keras.backend.backend()}_steps")
            watcher = self._make_watcher(steps.make_adapter(model, mode, options), options)
            skips = self._skips if mode == "train" else lambda step: False
            self._loops[mode] = _Loop(model, mode, watcher, steps, skips)
        except Exception as problem:
            warn_unchecked(f"nanhunt cannot watch this model: {problem}")
        else:
            self._loops[mode].enter()

    def _check(self, mode: str) -> None:
        loop = self._loops.get(mode)
        if loop is not None:
            try:
                loop.watcher.finish(everywhere=True)
            except BaseException:
                loop.leave()
                raise

    def _end(self, mode: str) -> None:
        try:
            self._check(mode)
        finally:
            if (loop := self._loops.pop(mode, None)) is not None:
                loop.leave()
                self._release(loop.watcher)


def _updates_made(model: Any) -> int:
    iterations = getattr(model.optimizer, "iterations", None)
    return 0 if iterations is None else int(keras.ops.convert_to_numpy(iterations))
