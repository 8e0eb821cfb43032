"""Records the forward passes that other threads run for a step. A mode sees only its own thread."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from nanhunt.torch import internals
from nanhunt.torch.capture.call_logger import StartedCall
from nanhunt.torch.capture.dispatch import RecordingMode
from nanhunt.torch.capture.step_log import LOCK, StepLog
from nanhunt.torch.core import operators

# A thread that runs so many ops without starting a forward pass is loading data, or logging.
_MAX_IDLE_OPS = 16


class ThreadMode(RecordingMode):
    """The mode of one worker thread. It logs nothing until the thread starts a forward pass."""

    def __init__(self, open_step: Callable[[], StepLog | None]) -> None:
        super().__init__(None, self._guard_if_open)
        self.in_forward = self._in_task = self._from_module = False
        self._open_step = open_step
        self._undo: ExitStack | None = None
        self._first_node = self._idle_ops = self._depth = 0
        # The latest unlogged ops. They are logged after all if a forward pass follows.
        self._early: list[tuple[StartedCall, Any]] = []

    # Overridden, since the base class saves and restores flags that all threads share.
    def __enter__(self) -> None:
        self._depth += 1
        internals.push_mode(self)

    def __exit__(self, *error: object) -> None:
        internals.pop_mode(None)
        self._depth -= 1

    @property
    def is_on(self) -> bool:
        return self._undo is not None

    def run(self, from_module: bool, work: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs work that the step has handed to this thread."""
        self.leave()
        self._enable()
        self._in_task, self._from_module = True, from_module
        try:
            return work(*args, **kwargs)
        finally:
            self._in_task = self._from_module = False
            self.leave()

    @contextmanager
    def module_call(self, module: torch.nn.Module) -> Iterator[None]:
        """Starts recording at a module with parameters. A loader's transforms have none."""
        may_start = not self.in_forward and (self._in_task or torch.is_grad_enabled())
        starts = may_start and (self._from_module or any(True for _ in module.parameters()))
        if starts and self._open_step() is not None:
            self._enable()
            self.in_forward = True
        try:
            yield
        finally:
            # A thread must not end with a mode on. Outside a task, this is the last chance.
            if starts and not self._in_task:
                self.leave()

    def _enable(self) -> None:
        self._first_node, self._idle_ops = internals.next_node_number(), 0
        if self._undo is None:
            self._undo = ExitStack()
            self._undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            self._undo.enter_context(internals.on_new_node(self._note_node))
            self._undo.enter_context(self)

    def leave(self) -> None:
        """Removes the mode, if it is on top of the stack and no op is running."""
        if self._undo is not None and self._depth == 1 and internals.innermost_mode() is self:
            self._undo.close()
            self._undo, self.in_forward, self._early = None, False, []

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.in_forward |= internals.next_node_number() != self._first_node
        step, kwargs = self._open_step(), kwargs or {}
        if step is not None and step.logger is not self._logger:
            self._logger, self._early = step.logger, []
        if step is not None and self.in_forward:
            while self._early:
                self._guard(step.logger.finish, *self._early.pop(0))
            return self.dispatch(operator, types, args, kwargs, sys._getframe(1))
        self._idle_ops += 1
        if (step is None or self._idle_ops >= _MAX_IDLE_OPS) and sys.getprofile() is None:
            sys.setprofile(self._leave_after_op)
        info = self._guard(operators.describe, operator)
        if info is None or info.is_view or info.is_allocator or info.is_ignored:
            return operator(*args, **kwargs)
        if info.written or info.is_composite or info.is_communication or types:
            self._early = []
            return operator(*args, **kwargs)
        pending = self._guard(self._logger.begin, info, args, kwargs)
        returned = operator(*args, **kwargs)
        if pending is not None and isinstance(returned, torch.Tensor | tuple | list):
            self._early = [*self._early[-_MAX_IDLE_OPS:], (pending, returned)]
        return returned

    def _leave_after_op(self, *event: Any) -> None:
        # In a backward pass the engine would restore the mode.
        if not internals.in_backward_pass():
            self.leave()
        if self._undo is None:
            sys.setprofile(None)

    def _note_node(self, node: Any) -> None:
        if (step := self._open_step()) is not None:
            step.guard(step.attribution.note_thread, node)

    def _guard_if_open(self, work: Callable[..., Any], *args: Any) -> Any:
        with LOCK:
            step = self._open_step()
            return step.guard(work, *args) if step and step.logger is self._logger else None


class ThreadModes(threading.local):
    mode: ThreadMode | None = None
