"""Cuts an unmodified program into steps, and records each in case it is the one that fails."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from nanhunt.launch.session import Hook, Session
from nanhunt.messages import say, warn_unchecked
from nanhunt.step.recorder import CHEAP
from nanhunt.torch import internals, operators, tensors
from nanhunt.torch.batch import row_numbers
from nanhunt.torch.dispatch import RecordingMode
from nanhunt.torch.hooks import Function, Hooks
from nanhunt.torch.launch.judge import Judge
from nanhunt.torch.launch.step_code import Position, StepCode, arguments_of, may_train_later
from nanhunt.torch.operators import OperatorInfo, tensors_in
from nanhunt.torch.ranks import collectives
from nanhunt.torch.step import Step
from nanhunt.torch.watch.errors import is_about_numbers

# The log holds on to what its ops read. So many calls without gradients are no step's beginning.
_MAX_IDLE_CALLS = 8
_MAX_IDLE_OPS = 200_000


class _Mode(RecordingMode):
    """Sends each operator to the step that is open, if it belongs there."""

    def __init__(self, steps: "Steps") -> None:
        idle = Step(CHEAP)
        super().__init__(idle.logger, idle.guard)
        self._steps = steps

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        step = self._steps.step_for(operator, args, kwargs or {})
        if step is None:
            return self._pass_by(operator, args, kwargs or {})
        self._logger, self._guard = step.logger, step.guard
        return super().__torch_dispatch__(operator, types, args, kwargs)

    def _pass_by(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Other ranks may record a collective that this one does not, so it is counted."""
        info = operators.describe(operator)
        form = collectives.form_of(info) if info.is_communication else None
        if form is not None:
            self._numbering.label(info, form, info.bind(args, kwargs))
        return operator(*args, **kwargs)


class Steps(Hooks, Hook):
    def __init__(self, session: Session) -> None:
        internals.names.require("record")
        super().__init__(None)
        self._session = session
        self._judge = Judge(session)
        self._code = StepCode()
        self._number = 0
        self._pauses = 0
        self._is_over = False
        self._said: set[str] = set()
        # What is known of the program.
        self._has_optimizer = False
        self._has_trained = False
        self._may_train: bool | None = None
        self._has_begun = False
        self._uses_loader = False
        # What is known of the open step.
        self._has_forward = False
        self._has_backward = False
        self._has_scaler = False
        self._may_close = False
        self._idle_calls = 0
        self._backward_depth = 0
        self._entry: tuple[int, int] | None = None

        self._mode: _Mode | None = None
        self._undo = self.listen(contextlib.nullcontext())
        self._open_step()
        # A loader's workers inherit all this.
        os.register_at_fork(after_in_child=self._give_up)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        with self._paused():
            yield
        if self.step is not None:
            self._open_step()

    def finish(self) -> None:
        step, error = self.step, getattr(sys, "last_value", None)
        if step is not None and error is None and step.logger.failed is not None:
            # The program may have caught the exception only to exit.
            error = step.logger.failed[1] if step.logger.failed_last else None
        if step is not None and error is not None and is_about_numbers(error):
            self._work(self._judge.judge_unfinished, step, self._number, error)
        elif self._has_backward and not isinstance(error, KeyboardInterrupt):
            self._close_step()
        elif self._is_inference():
            self._close_inference_step()
        self._give_up()

    def step_for(self, operator: Any, args: Sequence[Any], kwargs: Any) -> Step | None:
        if self.step is None or self._pauses or internals.is_faking():
            return None
        where = self.step.attribution
        if where.modules or where.in_backward or where.in_optimizer:
            return self.step
        try:
            info = operators.describe(operator)
            return self.step if not info.is_ignored and self._belongs(info, args, kwargs) else None
        except Exception as problem:
            self._fail(problem)
            return None

    def _belongs(self, info: OperatorInfo, args: Sequence[Any], kwargs: Any) -> bool:
        """For an op outside of modules, backward passes and optimizers."""
        inputs = list(tensors_in([args, list(kwargs.values())]))
        tracked = [x for x in inputs if x.requires_grad] if torch.is_grad_enabled() else []
        reads_parameter = not info.is_view and any(x.is_leaf for x in tracked)
        position = self._code.locate(sys._getframe())
        self._arrive(position, is_forward=reads_parameter)
        step = self.step
        if step is None or tracked:
            return step is not None
        written = info.written_tensors(info.bind(args, kwargs)) if info.written else []
        values = [step.memory.value_in(x) for x in inputs]
        if any(value is not None and value.producer is not None for value in values):
            return True
        if any(step.memory.value_in(x) or self._judge.is_state(x) for x in written):
            return True
        if position is None:
            return self._is_inference() and self._code.is_script(sys._getframe())
        if position.is_loop and not self._has_forward:
            # A loop that is the step also makes its batch.
            is_gather = info.is_gather and row_numbers(info, args) is not None
            return not (is_gather or written or not inputs or info.base_name == "lift_fresh")
        return True

    def _arrive(self, position: Position | None, is_forward: bool) -> None:
        """Notes where the program is, which may end one step or begin the first."""
        has_gone_round = position is not None and position.is_before_backward
        if self._may_close and (is_forward or has_gone_round):
            self._close_step()
        if not self._has_begun and (
            position is not None or (is_forward and not self._is_inference())
        ):
            # What was built so far is starting state.
            self._has_begun = True
            self._open_step()
        elif self.step and not self._has_forward and len(self.step.memory.calls) > _MAX_IDLE_OPS:
            self._open_step()
        self._has_forward |= is_forward
        if position is not None and not position.is_loop and self.step is not None:
            entry, last = (id(position.frame), position.frame.f_lasti), self._entry
            self._entry = entry
            is_new_call = last is None or entry[0] != last[0] or entry[1] < last[1]
            if is_new_call and position.is_before_backward:
                for name, tensor in tensors.named_tensors("", arguments_of(position.frame)):
                    if not tensor.requires_grad:
                        self.step.batch.receive(name, tensor)

    def _install(self, undo: ExitStack) -> None:
        super()._install(undo)
        self._wrap(undo, (torch.optim.Optimizer, "__init__"), self._make_optimizer)
        self._wrap(undo, (torch.amp.GradScaler, "update"), self._update_scale)
        self._wrap(undo, internals.NEXT_BATCH, self._load)

    def _is_listening(self) -> bool:
        return not (self._pauses or self._is_over) and super()._is_listening()

    def _make_optimizer(self, original: Function, args: Any, kwargs: Any) -> Any:
        with self._paused():
            returned = original(*args, **kwargs)
        if not self._has_backward:
            self._number = self._number if self._has_trained else 0
            self._has_begun = False
            self._work(self._judge.forget_objects)
            self._open_step()
        self._has_optimizer = True
        return returned

    def _load(self, original: Function, args: Any, kwargs: Any) -> Any:
        self._uses_loader = True
        if self._may_close:
            self._close_step()
        elif self._is_inference():
            self._close_inference_step()
        with self._paused():
            return original(*args, **kwargs)

    def _call_module(self, original: Function, args: Any, kwargs: Any) -> Any:
        where = None if self.step is None else self.step.attribution
        if self._backward_depth or (where is not None and where.modules):
            return super()._call_module(original, args, kwargs)
        if where is None:
            if self._may_close and torch.is_grad_enabled():
                self._close_step()
        elif not self._admit(args[0]):
            with self._paused():
                return original(*args, **kwargs)
        return super()._call_module(original, args, kwargs)

    def _admit(self, module: torch.nn.Module) -> bool:
        """Whether an outermost call is part of a step, and not of validation or of loading."""
        position = self._code.locate(sys._getframe())
        is_forward = torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters())
        self._arrive(position, is_forward)
        if self._is_inference():
            if not self._uses_loader:
                self._close_inference_step()
        elif not self._has_forward:
            if position is None:
                return False
            if self._idle_calls >= _MAX_IDLE_CALLS and not module.training:
                self._open_step()
        self._idle_calls += 1
        self._work(self._judge.meet, module)
        return True

    def _is_inference(self) -> bool:
        if self._has_trained or self._has_optimizer:
            return False
        if self._may_train is None:
            self._may_train = may_train_later()
        return not self._may_train

    def _run_backward(self, original: Function, args: Any, kwargs: Any) -> Any:
        trains = not self._backward_depth and (kwargs["accumulate_grad"] or not args[3])
        if trains:
            if self._may_close and self.step is None:
                # With no mode and no module, nothing has shown that a new step began.
                self._close_step()
            if not self._session.claim("pytorch"):
                self._give_up()
            if not self._has_trained:
                self._number = 0
            self._has_trained = self._has_begun = self._has_forward = self._has_backward = True
            self._code.learn(sys._getframe())
            self._work(self._judge.before_backward, list(tensors_in(args[0])), bool(self.step))
        self._backward_depth += 1
        try:
            returned = super()._run_backward(original, args, kwargs)
        finally:
            self._backward_depth -= 1
        if trains and not self._has_scaler and not self._optimizer_depth:
            self._may_close = not self._has_optimizer or self._may_be_skipped()
        return returned

    def _may_be_skipped(self) -> bool:
        """An update that a hand-written scaler skips ends the step too, but calls no optimizer."""
        if self.step is None:
            return bool(self._work(self._judge.has_bad_gradients))
        return any(entry.observed.bad for entry in self.step.gradients.by_parameter.values())

    def _scale(self, original: Function, args: Any, kwargs: Any) -> Any:
        if args[0].is_enabled():
            self._has_scaler = True
            self._work(self._judge.meet, args[0])
        return super()._scale(original, args, kwargs)

    def _update_scale(self, original: Function, args: Any, kwargs: Any) -> Any:
        returned = original(*args, **kwargs)
        if self._has_scaler:
            self._close_step()
        return returned

    def _enter_compiled(self, original: Function, args: Any, kwargs: Any) -> Any:
        if args[0] is not None:
            self._say_once("nanhunt: torch.compile'd code runs eagerly under `nanhunt record`")
        return super()._enter_compiled(original, args, kwargs)

    def _before_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self._is_listening():
            self._has_optimizer, self._may_close = True, False
            self._work(self._judge.meet, optimizer)
        elif not (self._pauses or self._is_over):
            self._say_once("nanhunt: only the thread that imported torch is recorded, not this one")
        return super()._before_optimizer(optimizer, args, kwargs)

    def _before_update(self, optimizer: Any) -> None:
        step = self.step
        if step is not None and self._work(
            self._judge.may_skip_update, step, optimizer, self._number
        ):
            self.step = None
        elif step is not None:
            step.note(step.state.note_optimizer, optimizer)
            super()._before_update(optimizer)

    def _after_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        super()._after_optimizer(optimizer, args, kwargs)
        if self._is_listening() and not self._optimizer_depth and not self._has_scaler:
            self._close_step()

    def _close_step(self) -> None:
        # A second optimizer's update, from the same gradients, is more of the same step.
        is_whole = self._has_backward or not self._has_trained
        if not self._session.claim("pytorch"):
            self._give_up()
        number = self._number if is_whole else self._number - 1
        self._number = number + 1
        # The log was left out as the step opened, but only now is it known to have run.
        self._session.skips(number)
        self._work(self._judge.judge, self.step, number, is_whole)
        self._open_step()

    def _close_inference_step(self) -> None:
        """In a program without gradients, a value that Python fetches is the symptom."""
        step = self.step
        is_bad = step is not None and bool(step.logger.bad_fetches)
        if not (is_bad or self._idle_calls) or not self._session.claim("pytorch", trains=False):
            return
        if step is not None and is_bad and not may_train_later():
            self._work(self._judge.judge_unfinished, step, self._number, None)
        self._number += bool(self._idle_calls)
        self._open_step()

    def _open_step(self) -> None:
        self._has_forward = self._has_backward = self._has_scaler = self._may_close = False
        self._idle_calls, self._entry = 0, None
        # A program without gradients has its steps counted by what the mode sees.
        is_counting = self._has_trained or self._has_optimizer
        if self._is_over or (is_counting and self._number < self._session.from_step):
            self._leave_mode()
            self.step = None
            return
        self.step = Step(CHEAP)
        if self._mode is None:
            self._mode = _Mode(self).__enter__()

    def _leave_mode(self) -> None:
        """Even an idle mode costs time. It can leave only from the top of the stack."""
        if self._mode is not None and internals.innermost_mode() is self._mode:
            self._mode.__exit__(None, None, None)
            self._mode = None

    def _work(self, work: Function, *args: Any) -> Any:
        """nanhunt's own work, whose failure ends the recording and nothing else."""
        if self._is_over:
            return None
        try:
            with self._paused(), internals.unrecorded():
                return work(*args)
        except Exception as problem:
            self._fail(problem)
        except SystemExit:
            self._give_up()
            self._is_over = False
            raise
        return None

    def _fail(self, problem: Exception) -> None:
        warn_unchecked(f"nanhunt has stopped recording, and the training goes on: {problem!r}")
        self._give_up()

    def _give_up(self) -> None:
        self._is_over, self.step = True, None
        self._leave_mode()

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
