"""`nanhunt.watch` as a callback for Lightning's Trainer."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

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
        # They decide whether a batch ends in an update, and what `global_step` is.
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
                with _without_logging(pl_module) if replaying() else contextlib.nullcontext():
                    result = run_batch(*leading, type(arguments)(batch_arguments))
                if not replaying():
                    counts.extend(vars(counter).copy() for counter in counters)
                return result

            number = options.first_step + trainer.global_step
            result = watcher.run(StepCall(step, (), arguments), number)
            # Skipping a step does not take back its count, which schedulers have followed.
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
def _without_logging(module: Any) -> Iterator[None]:
    """A re-run must not count twice in the epoch's metrics."""
    vars(module)["log"] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        vars(module).pop("log", None)
