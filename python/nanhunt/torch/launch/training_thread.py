"""Keeps a dispatch mode on the thread that trains, and moves it when another thread takes over."""

import abc
import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nanhunt.launch.session import Session
from nanhunt.messages import say, warn_unchecked
from nanhunt.step.recorder import CHEAP
from nanhunt.torch import internals
from nanhunt.torch.capture import compiled_runs as runs
from nanhunt.torch.capture.dispatch import RecordingMode
from nanhunt.torch.capture.hooks import Function, Hooks
from nanhunt.torch.capture.step_log import StepLog
from nanhunt.torch.checks import events
from nanhunt.torch.collectives import table as collectives
from nanhunt.torch.core import operators, tensors


class _RoutingMode(RecordingMode):
    """Sends each operator to the step that is open, if it belongs there."""

    def __init__(self, hooks: "TrainingThreadHooks") -> None:
        idle = StepLog(CHEAP)
        super().__init__(idle.logger, idle.guard)
        self._hooks = hooks

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        step = self._hooks.step_for(self, operator, args, kwargs)
        if step is None:
            return self._run_unrecorded(operator, args, kwargs)
        self._logger, self._guard = step.logger, step.guard
        try:
            return self.dispatch(operator, types, args, kwargs, sys._getframe(1))
        except Exception as error:
            self._hooks.op_raised(step, error)
            raise

    def _run_unrecorded(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A collective is still numbered, since other ranks may be recording it."""
        info = operators.describe(operator)
        signature = collectives.signature_of(info) if info.is_communication else None
        if signature is not None:
            self._numbering.next_key(info, signature, info.bind(args, kwargs))
        return info.call(*args, **kwargs)


class TrainingThreadHooks(Hooks, events.EventListener):
    """Hooks that last for the whole program. A subclass says where the steps begin and end."""

    def __init__(self, session: Session) -> None:
        super().__init__(None)
        self._session = session
        self._pauses = 0
        self._is_over = self._has_trained = self._is_capturing = False
        self._said: set[str] = set()
        self._mode: _RoutingMode | None = None
        # The thread that had the training before another took it over, and its mode.
        self._earlier: tuple[int, _RoutingMode | None] = (0, None)
        # A loader's forked workers must record nothing. A child that trains calls `_take_over`.
        os.register_at_fork(after_in_child=self._reset_after_fork)

    def step_for(
        self, mode: _RoutingMode, operator: Any, args: Sequence[Any], kwargs: Any
    ) -> StepLog | None:
        step = self.step
        if step is None or mode is not self._mode or not self._is_listening():
            return None
        if step.attribution.is_inside():
            return step
        try:
            info = operators.describe(operator)
            is_real = not (info.is_ignored or internals.is_faking())
            return self._step_for_top_level_op(info, args, kwargs) if is_real else None
        except Exception as problem:
            self._fail(problem)
            return None

    def _step_for_region(self, args: Any) -> StepLog | None:
        return None if self._mode is None else self.step_for(self._mode, runs.OPERATOR, args, {})

    @abc.abstractmethod
    def _step_for_top_level_op(
        self, info: operators.OperatorInfo, args: Sequence[Any], kwargs: Any
    ) -> StepLog | None:
        """The log for an op outside of modules, backward passes and optimizers."""

    @abc.abstractmethod
    def _open_step(self) -> None: ...

    def _is_listening(self) -> bool:
        if self._pauses or self._is_over or threading.get_ident() != self._thread:
            return False
        if self._is_capturing:
            self._is_capturing = tensors.is_capturing()
        return not self._is_capturing

    def _begin_capture(self, original: Function, args: Any, kwargs: Any) -> Any:
        """What a CUDA graph captures does not run, so it is no part of any step."""
        try:
            with self._paused():
                return original(*args, **kwargs)
        finally:
            self._is_capturing = True

    def _take_over(self) -> bool:
        """Moves the hooks to the calling thread or forked child. False if they cannot move."""
        if self._is_over or self._session.is_suspended:
            return False
        others = {thread.ident for thread in threading.enumerate()} - {
            threading.main_thread().ident
        }
        if self._has_trained and self._thread in others:
            self._say_once(
                "nanhunt follows one thread at a time, and several train", warn_unchecked
            )
            return False
        self._thread_mode().leave()
        self._earlier = self._thread, self._mode
        self._thread, self._mode = threading.get_ident(), _RoutingMode(self).__enter__()
        torch.autograd.set_multithreading_enabled(False)
        events.listen(self)
        if self.step is None:
            self._open_step()
        return True

    def _as_task(self, work: Function) -> Function:
        task = super()._as_task(work)

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return task(*args, **kwargs)
            finally:
                # A thread must not end with a mode on.
                if self._thread == threading.get_ident() != self._earlier[0] and self._earlier[0]:
                    self._leave_mode()
                    events.listen(None)
                    self._thread, self._mode = self._earlier

        return run

    def _run_backward_in_other_thread(self, original: Function, args: Any, kwargs: Any) -> Any:
        trains = kwargs["accumulate_grad"] or not args[3]
        if not trains or internals.in_backward_pass() or not self._take_over():
            return super()._run_backward_in_other_thread(original, args, kwargs)
        return events.run_backward(
            lambda *args, **kwargs: self._run_backward(original, args, kwargs), *args, **kwargs
        )

    def _reset_after_fork(self) -> None:
        self._thread, self.step, self._has_trained, self._earlier = 0, None, False, (0, None)
        self._leave_mode()

    def _enter_mode(self) -> None:
        if self._mode is None:
            self._mode = _RoutingMode(self).__enter__()

    def _leave_mode(self) -> None:
        """Removes the mode, which costs time even when idle, if it is on top of the stack."""
        if self._mode is not None and internals.innermost_mode() is self._mode:
            self._mode.__exit__(None, None, None)
            self._mode = None

    def _guarded(self, work: Function, *args: Any) -> Any:
        """Does nanhunt's own work. A failure in it stops the recording, and never the training."""
        if self._is_over:
            return None
        try:
            with self._paused(), internals.unrecorded():
                return work(*args)
        except Exception as problem:
            self._fail(problem)
        except SystemExit:
            self._stop_recording()
            self._is_over = False
            raise
        return None

    def _fail(self, problem: Exception) -> None:
        warn_unchecked(f"nanhunt has stopped recording, and the training goes on: {problem!r}")
        self._stop_recording()

    def _stop_recording(self) -> None:
        self._is_over, self.step = True, None
        self._leave_mode()

    def _say_once(self, text: str, tell: Function = say) -> None:
        if text not in self._said:
            self._said.add(text)
            tell(text)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
