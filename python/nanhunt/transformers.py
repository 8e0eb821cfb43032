"""`nanhunt.watch` as a callback for the Trainer of Hugging Face's transformers."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any
from unittest import mock

from transformers import Trainer, TrainerCallback

from nanhunt import runlog
from nanhunt.catch import exits
from nanhunt.catch.adapter import StepAborted, StepCall
from nanhunt.catch.options import WatchOptions
from nanhunt.private import Unsupported
from nanhunt.ranks.watcher import make_watcher
from nanhunt.torch import make_adapter
from nanhunt.watching import cannot_watch, finish_with


class Watch(TrainerCallback):
    """Takes the options of `nanhunt.watch`. A step is one update, with all its batches.

    Its number is the Trainer's `global_step` when it begins.
    """

    def __init__(self, **options: Any) -> None:
        self._options = WatchOptions(**options)
        self._training: _Training | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()
        if runlog.record_settings():
            return
        trainer = _calling_trainer(sys._getframe())
        if trainer is None or not hasattr(trainer, "get_batch_samples"):
            cannot_watch(self._options, "it needs the Trainer of transformers 4.46 or later")
            return
        try:
            self._training = _Training(trainer, self._options)
        except Unsupported as problem:
            cannot_watch(self._options, problem)
            return
        finish_with(self, self._training.watcher)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None:
            self._training.end_step()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_step_end(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None:
            self._training.watcher.note_evaluation(kwargs.get("metrics") or {})

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None:
            self._training.watcher.check()
        self._stop()

    def _stop(self) -> None:
        training, self._training = self._training, None
        if training is not None:
            training.unwrap.close()
            training.watcher.retire()


class _Training:
    """The Trainer has no function that makes a whole step, so `_repeat` stands in for one."""

    def __init__(self, trainer: Any, options: WatchOptions) -> None:
        scaler = getattr(trainer.accelerator, "scaler", None)
        state = [*options.state, trainer.model, trainer.optimizer, trainer.lr_scheduler, scaler]
        self._options = dataclasses.replace(
            options, state=[*state, trainer.model_wrapped, trainer.state]
        )
        adapter = make_adapter(self._repeat, self._options)
        adapter.records_live = False
        self.watcher = make_watcher(adapter, self._options, "train")
        self.unwrap = contextlib.ExitStack()
        self._trainer = trainer
        self._waiting: tuple[Any, Any] | None = None
        self._is_open = False
        # Registered so that it runs before the watcher's own check at exit.
        exits.before_exit(self._end_broken_step)
        self.unwrap.callback(exits.cancel, self._end_broken_step)
        self._get_batches = self._wrap(trainer, "get_batch_samples", self._note_batches)
        self._training_step = self._wrap(trainer, "training_step", self._run_batch)
        self._update = self._wrap(trainer.optimizer, "step", self._run_update)

    def end_step(self, error: BaseException | None = None) -> None:
        if self._is_open:
            self._is_open = False
            # A skipped step still counts, or the training would never end.
            counts = self._trainer.state.global_step, self._trainer.state.epoch
            try:
                self.watcher.end(error=error)
            finally:
                self._trainer.state.global_step, self._trainer.state.epoch = counts

    def _end_broken_step(self) -> None:
        """A GPU reports errors late, so the step's error may come in the Trainer's own code."""
        if isinstance(error := getattr(sys, "last_value", None), Exception):
            self.end_step(error)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        original = getattr(owner, name)
        if name in vars(owner):
            self.unwrap.callback(setattr, owner, name, original)
        else:
            self.unwrap.callback(delattr, owner, name)
        setattr(owner, name, functools.wraps(original)(functools.partial(wrapper)))
        return original

    def _run_update(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._update(*args, **kwargs)
        except StepAborted:
            pass
        return self.end_step()

    def _note_batches(self, *args: Any, **kwargs: Any) -> Any:
        self._waiting = self._get_batches(*args, **kwargs)
        return self._waiting

    def _run_batch(self, *args: Any, **kwargs: Any) -> Any:
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            number = self._options.first_step + self._trainer.state.global_step
            self.watcher.begin(StepCall(self._repeat, tuple(waiting)), number)
            self._is_open = True
        try:
            return self._training_step(*args, **kwargs)
        except BaseException as error:
            self.end_step(error)
            raise

    def _repeat(self, batches: list[Any], item_count: Any) -> None:
        trainer = self._trainer
        model, accelerator = trainer.model_wrapped, trainer.accelerator
        trainer.current_gradient_accumulation_steps = len(batches)
        for number, batch in enumerate(batches, start=1):
            accelerator.sync_gradients = number == len(batches)
            # A `compute_loss` that calls `log` has given the loggers this point already.
            with mock.patch.object(trainer, "log"):
                self._training_step(model, batch, item_count)
        if trainer.args.max_grad_norm:
            accelerator.clip_grad_norm_(model.parameters(), trainer.args.max_grad_norm)
        self._update()
        model.zero_grad()


def _calling_trainer(frame: FrameType | None) -> Any:
    """Finds the Trainer on the stack, since callbacks are not given it."""
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
        frame = frame.f_back
    return None
