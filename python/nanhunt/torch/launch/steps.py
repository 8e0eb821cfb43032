"""Cuts an unmodified program into steps, and records each in case it is the one that fails.

The program goes through these states:

    set-up     `_has_begun` is false. All is logged as inference: a step ends with the next batch,
               or when a module is called again.
    begun      The step's code has been entered, or a forward pass has followed an optimizer's
               creation. The log starts afresh. A new optimizer goes back to set-up.
    training   `_has_trained`: a backward pass has run. Module calls between steps are evaluation.

One step is always open. `_open_step` puts it in the first of these states:

    state      flag            entered at                      ends at
    idle                       `_open_step`
    forward    `_has_forward`  the first use of a parameter
    tested     `_tested_at`    a read of a tensor in Python    the next iteration, if the tensor
                                                               was bad and no backward pass ran
    raised     `_has_raised`   an op's error about a value     the next iteration; it is reported
                                                               at once
    backward   `_has_backward` a backward pass                 the optimizer's update, or else
                                                               `GradScaler.update` if `_has_scaler`
    may close  `_may_close`    bad gradients, or a backward    the next forward pass or batch,
                               pass with no optimizer          unless an update comes first

A step that fails is closed before its update (`_is_closed_early`), so that this can be skipped.
`self.step` is None while a step runs unrecorded: before `--from-step`, and in a large, safe update.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from nanhunt.launch.session import Hook, Session
from nanhunt.messages import warn_unchecked
from nanhunt.step.recorder import CHEAP
from nanhunt.step.rule import Reading, Verdict
from nanhunt.torch import internals
from nanhunt.torch.capture.batch import row_numbers
from nanhunt.torch.capture.hooks import Function
from nanhunt.torch.capture.step_log import StepLog
from nanhunt.torch.checks import events
from nanhunt.torch.checks.errors import is_value_error
from nanhunt.torch.compiled.dynamo import compiled_arguments
from nanhunt.torch.core import tensors
from nanhunt.torch.core.loaders import follow_loaders
from nanhunt.torch.core.operators import OperatorInfo, tensors_in
from nanhunt.torch.launch.reporter import StepReporter, computes_floats
from nanhunt.torch.launch.step_code import Position, StepCode, arguments_of, has_left
from nanhunt.torch.launch.trainer_steps import find_counter
from nanhunt.torch.launch.training_thread import TrainingThreadHooks

# The log keeps its operands alive, so it is dropped after this many calls or ops with no forward
# pass.
_MAX_IDLE_CALLS = 8
_MAX_IDLE_OPS = 200_000


class TorchHook(TrainingThreadHooks, Hook):
    """It is also the `events.EventListener` of the thread that trains."""

    def __init__(self, session: Session) -> None:
        internals.names.require("record")
        super().__init__(session)
        self._reporter = StepReporter(session)
        self._check = self._reporter.check
        self._code = StepCode()
        self._number = 0
        self._is_ending = self._is_closed_early = False
        # What is known of the program.
        self._has_optimizer = self._has_begun = self._uses_loader = False
        self._trainer_step: Function | None = None
        # The open step: the outermost modules that it has called, whether it was opened by an
        # update, and its position in the code at its last read or error, and at its last op.
        self._called: list[int] = []
        self._follows_update: bool = False
        self._tested_at: tuple[FrameType | None, int] | None = None
        self._entry: tuple[int, int] | None = None
        self._evaluation = self._reporter.evaluation
        follow_loaders()
        self._undo = self.listen(contextlib.nullcontext())
        events.listen(self)
        self._open_step()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        listener = events.listen(None)
        try:
            with self._paused():
                yield
        finally:
            events.listen(listener)
        if self.step is not None:
            self._open_step()

    def finish(self) -> None:
        step, error, self._is_ending = self.step, getattr(sys, "last_value", None), True
        is_in_step = self._is_in_step(self._tested_at)
        if (
            step
            and error
            and self._guarded(self._reporter.report_lost_peer, step, self._number, error)
        ):
            self._stop_recording()
        elif error is not None and is_value_error(error, is_in_step) and not self._has_raised:
            self._report_error(step, error)
        elif not self._close_if_abandoned(has_raised=error is not None):
            if self._has_backward and not isinstance(error, KeyboardInterrupt):
                self._close_step()
            self._close_inference_step()
            self._end_last_step()
        self._guarded(self._reporter.finish, max(self._number - 1, 0), self._has_trained)
        self._stop_recording()

    def op_raised(self, step: StepLog, error: Exception) -> None:
        """Reports the error at once: the program may catch it, and change the state afterwards."""
        is_logged = step.logger.failed is not None and step.logger.failed[1] is error
        is_logged &= not self._evaluation.is_running
        if is_logged and is_value_error(error) and not self._reporter.is_lost_peer(error):
            self._has_raised, self._tested_at = True, self._here()
            self._report_error(step, error)
            # If the program catches the error, the step goes on without it.
            step.error = None

    def before_backward(self, losses: list[torch.Tensor]) -> None:
        if not self._is_training():
            return
        if self._may_close and self.step is None:
            # An unrecorded step with no modules shows its forward pass to no hook.
            self._close_step()
        if not self._session.claim("pytorch"):
            self._stop_recording()
        if not self._has_trained:
            self._number = 0
        self._read_trainer_step()
        self._has_trained = self._has_begun = self._has_forward = self._has_backward = True
        self._has_raised, self._tested_at = False, None
        self._code.learn(sys._getframe())
        self._guarded(self._check.before_backward, losses)

    def after_backward(self, computed: Sequence[tuple[Any, Any]] | None) -> None:
        if not self._is_training():
            return
        self._guarded(self._reporter.after_backward, self.step, computed)
        if not (self._has_scaler or self._optimizer_depth):
            # An update that the program skips ends the step too, but calls no optimizer.
            gradients = self.step.gradients.by_parameter.values() if self.step else ()
            self._may_close = not self._has_optimizer or any(x.observed.bad for x in gradients)

    def before_clearing(self) -> None:
        if self._is_training():
            self._guarded(self._check.before_clearing)
            self._may_close |= self._check.has_faults and not self._has_scaler

    def after_clipping(self, parameters: Any, norm: torch.Tensor) -> None:
        self._guarded(self._check.after_clipping, parameters, norm)

    def before_update(self, optimizer: Any) -> bool:
        if not self._is_training():
            return False
        self._has_optimizer, self._may_close = True, False
        self._guarded(self._reporter.register, optimizer)
        if not self._has_backward:
            self._guarded(self._check.find_tested_loss)
        reading = self._guarded(self._check.before_update, optimizer)
        if reading is not None and self._session.policy.verdict(reading) is Verdict.FAILED:
            self._check.is_update_unsafe = False
            self._is_closed_early = True
            return self._close_step()
        self._has_raised = False
        if self.step and self._guarded(self._reporter.may_skip_update, self.step, self._number):
            self.step = None
        return False

    def after_update(self, optimizer: Any) -> None:
        is_closed_early, self._is_closed_early = self._is_closed_early, False
        if self._is_training() and not (self._has_scaler or is_closed_early):
            self._close_step()
        elif self._is_training():
            self._guarded(self._check.after_update)

    def before_saving(self) -> None:
        if self._is_training() and (self._check.updates_by_hand or not self._may_close):
            self._end_last_step()

    def fetched(self, name: str, tensor: torch.Tensor, frame: FrameType) -> None:
        if not self._is_training() or not (self.step is None or internals.is_recording()):
            return
        if self._tested_at and self._tested_at[0] and has_left(*self._tested_at):
            # The step was left after an earlier read, which this one must not replace.
            self._close_if_abandoned()
        if self._has_trained and not self._has_forward:
            if name != "__bool__" and tensor.numel() == 1 and tensor.is_floating_point():
                self._guarded(
                    self._reporter.report_fetch, self.step, max(self._number - 1, 0), tensor
                )
            return
        self._check.fetched(name, tensor, frame)
        if self._has_forward and not self._has_raised:
            self._tested_at = self._here()

    def _step_for_top_level_op(
        self, info: OperatorInfo, args: Sequence[Any], kwargs: Any
    ) -> StepLog | None:
        if not self._is_step_op(info, args, kwargs):
            return self._evaluation.log_for(info, args, kwargs)
        if info.written:
            # It may change a weight that the evaluation's log only borrows.
            self._evaluation.log = None
        return self.step

    def _is_step_op(self, info: OperatorInfo, args: Sequence[Any], kwargs: Any) -> bool:
        """Whether a top-level op is the step's, and not of data loading, logging or evaluation."""
        inputs = list(tensors_in([args, list(kwargs.values())]))
        tracked = [x for x in inputs if x.requires_grad] if torch.is_grad_enabled() else []
        reads_parameter = not info.is_view and any(x.is_leaf for x in tracked)
        position = self._code.locate(sys._getframe(), self._is_in_forward)
        earlier = self.step
        self._note_position(position, is_forward=reads_parameter)
        step = self.step
        if step is not None and step is not earlier and tracked:
            step.attribution.take_last_node()
        if step is None or tracked:
            return step is not None
        written = info.written_tensors(info.bind(args, kwargs)) if info.written else []
        values = [step.memory.value_in(x) for x in inputs]
        if any(value is not None and value.producer is not None for value in values):
            return True
        if any(step.memory.value_in(x) or self._reporter.is_state(x) for x in written):
            return True
        if position is None:
            is_open = self._is_in_forward or not (self._has_trained or self._has_begun)
            return is_open and self._code.is_script(sys._getframe(), self._is_in_forward)
        if position.is_loop and not self._has_forward:
            # If the step is a loop's body, the ops that make its batch come first, and are left
            # out.
            is_gather = info.is_gather and row_numbers(info, args) is not None
            return not (is_gather or written or not inputs or info.base_name == "lift_fresh")
        return True

    @property
    def _is_in_forward(self) -> bool:
        return self._has_forward and not self._has_backward

    def _note_position(self, position: Position | None, is_forward: bool) -> None:
        """Notes where the program is, which may end one step or begin the first."""
        is_next_iteration = position is not None and position.is_before_backward
        if is_next_iteration and self._tested_at is not None and has_left(*self._tested_at):
            self._close_if_abandoned()
        if is_forward or is_next_iteration:
            self._end_last_step()
        if not self._has_begun and (position is not None or (is_forward and self._has_optimizer)):
            # All that the set-up has made becomes the first step's leaves.
            self._close_inference_step()
            self._has_begun, self._number = True, self._number * self._has_trained
            self._open_step()
        elif self.step and not self._has_forward and len(self.step.memory.calls) > _MAX_IDLE_OPS:
            self._open_step()
        if is_forward and not self._has_forward:
            self._has_forward, self._evaluation.log = True, None
            self._code.note_forward(sys._getframe(1))
        if position is not None and not position.is_loop and self.step is not None:
            entry, last = (id(position.frame), position.frame.f_lasti), self._entry
            self._entry = entry
            is_new_call = last is None or entry[0] != last[0] or entry[1] < last[1]
            if is_new_call and position.is_before_backward:
                arguments = compiled_arguments(position.frame) or arguments_of(position.frame)
                for name, tensor in tensors.named_tensors("", arguments):
                    if not tensor.requires_grad:
                        self.step.batch.receive(name, tensor)

    def _end_last_step(self) -> None:
        if self._may_close:
            self._close_step()
        elif self._follows_update and self.step is not None and self.step.memory.calls:
            self._guarded(self._reporter.report_late_writes, self.step, self._number - 1)
        self._follows_update = False

    def _is_in_step_code(self) -> bool:
        position = self._code.locate(sys._getframe())
        if position is None:
            return self._is_in_forward or not self._has_trained
        return position.is_before_backward

    def _here(self) -> tuple[FrameType | None, int]:
        position = self._code.locate(sys._getframe(), self._is_in_forward)
        return (None, 0) if position is None else (position.frame, position.frame.f_lasti)

    def _close_if_abandoned(self, has_raised: bool = False) -> bool:
        """Ends a step that the program has left early, if a bad value or an exception is why."""
        tested_at, self._tested_at = self._tested_at, None
        if self._has_raised:
            self._number += self._has_forward
            self._check.begin()
            self._open_step()
            return True
        is_step = self._is_in_step(tested_at)
        if (is_step or has_raised) and self._guarded(self._check.find_tested_loss, has_raised):
            self._has_backward = True
            self._close_step()
            return True
        return False

    def _is_in_step(self, tested_at: tuple[FrameType | None, int] | None) -> bool:
        """Outside the step's own code, a test may be that of an evaluation."""
        return tested_at is not None and (tested_at[0] is not None or self._is_in_training_mode)

    def _report_error(self, step: StepLog | None, error: BaseException) -> None:
        if self._session.claim("pytorch", self._has_trained):
            reading = Reading(trains=self._has_trained and self._has_forward)
            reading = reading.adding("raised", type(error).__name__)
            self._guarded(self._reporter.submit, step, self._number, reading, False, error)

    def _read_trainer_step(self) -> None:
        if not self._has_backward and (self._trainer_step or not self._has_trained):
            self._trainer_step = self._trainer_step or find_counter(sys._getframe())
            counted = self._trainer_step() if self._trainer_step else None
            self._number = self._number if counted is None else counted

    def _install(self, undo: ExitStack) -> None:
        super()._install(undo)
        self._wrap(
            undo,
            (torch.optim.Optimizer, "__init__"),
            self._make_optimizer,
            self._make_optimizer_in_other_thread,
        )
        self._wrap(undo, (torch.amp.GradScaler, "update"), self._update_scale)
        self._wrap(undo, internals.NEXT_BATCH, self._load)

    def _step_for_thread(self) -> StepLog | None:
        if self._thread_mode().in_forward and not (self._pauses or self._evaluation.is_running):
            self._has_forward = True
            self._has_begun |= self._has_optimizer
        return None if self._pauses else self.step

    def _make_optimizer_in_other_thread(self, original: Function, args: Any, kwargs: Any) -> Any:
        if self._take_over():
            return self._make_optimizer(original, args, kwargs)
        return original(*args, **kwargs)

    def _reset_after_fork(self) -> None:
        super()._reset_after_fork()
        self._has_forward = False
        self._check.begin()

    def _make_optimizer(self, original: Function, args: Any, kwargs: Any) -> Any:
        with self._paused():
            returned = original(*args, **kwargs)
        if self._evaluation.is_running:
            return returned
        if self._tested_at is not None:
            self._close_if_abandoned()
        if not self._has_backward:
            self._close_inference_step()
            self._number = self._number if self._has_trained else 0
            self._has_begun, self._trainer_step = False, None
            self._guarded(self._reporter.forget_objects)
            self._open_step()
        self._has_optimizer = True
        self._guarded(self._reporter.register, args[0])
        return returned

    def _load(self, original: Function, args: Any, kwargs: Any) -> Any:
        self._uses_loader = True
        if self._is_training() and not (self._tested_at and self._close_if_abandoned()):
            self._close_step() if self._may_close else self._close_inference_step()
        with self._paused():
            return original(*args, **kwargs)

    def _replay_graph(self, original: Function, args: Any, kwargs: Any) -> Any:
        self._say_once("nanhunt cannot see the steps that a CUDA graph replays", warn_unchecked)
        return super()._replay_graph(original, args, kwargs)

    def _call_module(self, original: Function, args: Any, kwargs: Any) -> Any:
        where = None if self.step is None else self.step.attribution
        if internals.in_backward_pass() or (where is not None and where.modules):
            return super()._call_module(original, args, kwargs)
        if where is None:
            if self._may_close and torch.is_grad_enabled():
                self._close_step()
        elif not self._is_step_call(args[0]):
            return self._evaluate(original, args, kwargs)
        return super()._call_module(original, args, kwargs)

    def _evaluate(self, original: Function, args: Any, kwargs: Any) -> Any:
        training, log = self.step, self._evaluation.begin()
        self.step, self._evaluation.is_running = log or training, True
        try:
            with self._paused() if log is None else contextlib.nullcontext():
                returned = (
                    super()._call_module(original, args, kwargs)
                    if log
                    else original(*args, **kwargs)
                )
        finally:
            self.step, self._evaluation.is_running = None if self._is_over else training, False
        self._guarded(self._reporter.report_evaluation, log, returned, max(self._number - 1, 0))
        return returned

    def _is_training(self) -> bool:
        """Whether an event is the training's, and not of a module that is being evaluated."""
        return self._is_listening() and not self._evaluation.is_running

    def _is_step_call(self, module: torch.nn.Module) -> bool:
        """Whether an outermost call is part of a step, and not of validation or of loading."""
        position = self._code.locate(sys._getframe())
        is_forward = torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters())
        is_again = id(module) in self._called and position is None
        if (
            is_again
            and not (self._tested_at and self._close_if_abandoned())
            and not self._uses_loader
        ):
            self._close_inference_step()
        self._note_position(position, is_forward)
        if (self._has_trained or self._has_begun) and not self._has_forward:
            if position is None and self._has_trained:
                return False
            if len(self._called) >= _MAX_IDLE_CALLS and not module.training:
                self._close_inference_step()
                self._open_step()
        if not self._called:
            self._read_trainer_step()
        self._called.append(id(module))
        self._is_in_training_mode = module.training
        self._guarded(self._reporter.register, module)
        return True

    def _scale(self, original: Function, args: Any, kwargs: Any) -> Any:
        if args[0].is_enabled():
            self._has_scaler = True
            self._guarded(self._reporter.register, args[0])
        return super()._scale(original, args, kwargs)

    def _update_scale(self, original: Function, args: Any, kwargs: Any) -> Any:
        returned = original(*args, **kwargs)
        if self._has_scaler:
            self._close_step()
        return returned

    def _close_step(self) -> bool:
        """Submits the open step and opens the next. Says whether to skip the update."""
        # A second optimizer's update, from the same gradients, is more of the same step.
        is_whole = self._has_backward or self._has_forward or not self._has_trained
        if not self._session.claim("pytorch"):
            self._stop_recording()
        number = self._number if is_whole else self._number - 1
        self._number = number + 1
        # Tells the session of a step before `--from-step`, now that it is known to have run.
        self._session.skips(number)
        skips = self._guarded(self._reporter.close, self.step, number, is_whole)
        self._open_step()
        self._follows_update = True
        return bool(skips)

    def _close_inference_step(self) -> None:
        """Submits the open step if the program has not trained, and this step is not about to."""
        step = self.step
        may_train = self._has_begun and self._has_forward and not self._is_ending
        if self._has_trained or step is None or may_train:
            return
        is_step = self._called or (step.memory.calls and (self._check.fetches or self._is_ending))
        if is_step and self._session.claim("pytorch", trains=False):
            # A program may use PyTorch only to make its data.
            is_counted = bool(self._called) or (bool(self._check.fetches) and computes_floats(step))
            self._guarded(self._reporter.close, step, self._number, is_counted)
            self._guarded(self._reporter.note_leftovers, step, self._number)
            self._number += bool(self._called)
            self._open_step()

    def _open_step(self) -> None:
        self._has_forward = self._has_backward = self._has_scaler = self._may_close = False
        self._has_raised = self._is_in_training_mode = self._follows_update = False
        self._called, self._tested_at, self._entry = [], None, None
        # Inference steps are counted by the mode, so only a training can go without it.
        is_counting = self._has_trained or self._has_optimizer
        if self._is_over or (is_counting and self._number < self._session.from_step):
            self._leave_mode()
            self.step = None
            return
        self.step = StepLog(CHEAP)
        self.step.memory.may_be_inference = not self._has_trained
        self._enter_mode()
