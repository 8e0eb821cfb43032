"""`nanhunt.watch` as a callback for Lightning's Trainer."""

import contextlib
import copy
import dataclasses
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from nanhunt import runlog
from nanhunt.catch.adapter import StepCall
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.sandbox import replaying
from nanhunt.catch.watcher import Watcher
from nanhunt.private import Unsupported
from nanhunt.ranks.watcher import make_watcher
from nanhunt.torch import make_adapter
from nanhunt.watching import cannot_watch

# The two packages have a Callback class each, and a Trainer takes only its own.
if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback
else:
    try:
        from lightning.pytorch import Callback
    except ImportError:
        from pytorch_lightning import Callback


class Watch(Callback):
    """Takes the options of `nanhunt.watch`. A step is one batch, numbered by `global_step`."""

    def __init__(self, **options: Any) -> None:
        self._options = WatchOptions(**options)
        self._watcher: Watcher | None = None
        self._undo = contextlib.ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options, "_watcher": None, "_undo": contextlib.ExitStack()}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if runlog.record_settings():
            return
        epoch_loop = trainer.fit_loop.epoch_loop
        automatic = pl_module.automatic_optimization
        loop = epoch_loop.automatic_optimization if automatic else epoch_loop.manual_optimization
        # These counters decide whether a batch ends in an update, and what `global_step` is.
        counters = list(_counters(trainer.fit_loop, epoch_loop, loop))
        state = [
            *self._options.state,
            pl_module,
            trainer.strategy.model,
            *trainer.optimizers,
            *(config.scheduler for config in trainer.lr_scheduler_configs),
            getattr(trainer.precision_plugin, "scaler", None),
            *counters,
        ]
        options = dataclasses.replace(self._options, state=state)
        try:
            watcher = self._watcher = make_watcher(make_adapter(loop.run, options), options, "fit")
        except Unsupported as problem:
            cannot_watch(options, problem)
            return
        run_batch = loop.run

        def run(*args: Any) -> Any:
            *leading, arguments = args
            counts: list[dict[str, Any]] = []

            def step(**batch_arguments: Any) -> Any:
                given = type(arguments)(batch_arguments)
                if replaying():
                    # A step that raised is run again at exit, when the model is back on the CPU.
                    pl_module.to(trainer.strategy.root_device)
                    with _muted(pl_module, trainer.loggers):
                        return run_batch(*leading, given)
                result = run_batch(*leading, given)
                counts.extend(vars(counter).copy() for counter in counters)
                return result

            number = options.first_step + trainer.global_step
            result = watcher.run(StepCall(step, (), arguments), number)
            # A skipped step still counts, since the schedulers have followed the count.
            for counter, count in zip(counters, counts, strict=False):
                vars(counter).update(count)
            return result

        loop.run = run
        self._undo.callback(delattr, loop, "run")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._watcher is not None:
            self._watcher.note_evaluation(trainer.callback_metrics)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._watcher is not None:
            self._watcher.check()
        self.on_exception(trainer, pl_module, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException | None) -> None:
        self._undo.close()
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher.retire()


def _counters(*holders: Any) -> Iterator[Any]:
    for holder in holders:
        for value in vars(holder).values():
            if dataclasses.is_dataclass(value) and type(value).__module__.endswith("progress"):
                yield value
                yield from _counters(value)


@contextlib.contextmanager
def _muted(module: Any, loggers: list[Any]) -> Iterator[None]:
    """Keeps a re-run out of the epoch's metrics, and out of every logger of the Trainer."""
    with contextlib.ExitStack() as undo:
        vars(module)["log"] = lambda *args, **kwargs: None
        undo.callback(vars(module).pop, "log", None)
        # On the class, since a callback may hold the logger itself.
        for kind in set(map(type, loggers)):
            undo.enter_context(mock.patch.object(kind, "__getattribute__", _muting_getter(kind)))
        yield


def _muting_getter(kind: type) -> Callable[[Any, str], Any]:
    original: Any = kind.__getattribute__

    def get(logger: Any, name: str) -> Any:
        value = original(logger, name)
        return _mute(value) if replaying() and not name.startswith("_") else value

    return get


def _mute(value: Any) -> Any:
    """Gives a value that reads as the real one does, but through which nothing is logged."""
    if value is None or isinstance(value, str | bytes | int | float | tuple | os.PathLike):
        return value
    if isinstance(value, dict | list | set):
        return copy.copy(value)
    if not inspect.isroutine(value):
        return _ReadOnlyProxy(value)
    if value.__name__.partition("_")[0] == "get":
        # The step may compute from the answer, as from `config.get("weight")`.
        return lambda *args, **kwargs: _mute(value(*args, **kwargs))
    return mock.MagicMock()


class _ReadOnlyProxy:
    """Stands in for a logger's `experiment`, and for the objects that are reached through it."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattribute__(self, name: str) -> Any:
        real = object.__getattribute__(self, "_real")
        if name == "__class__":
            return type(real)
        return real if name == "_real" else _mute(getattr(real, name))

    def __getitem__(self, key: Any) -> Any:
        return _mute(self._real[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        return

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return mock.MagicMock()
