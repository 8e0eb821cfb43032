"""Wraps the parts of PyTorch that show a step's structure, while a recorder runs.

Dispatch modes see only operators. Modules, backward passes and optimizers are seen here.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nanhunt.catch.sandbox import replaying
from nanhunt.private import Attribute
from nanhunt.torch import internals
from nanhunt.torch.capture import compiled_runs as runs
from nanhunt.torch.capture.dispatch import RecordingMode, default_composites, recorder_composites
from nanhunt.torch.capture.gradients import leaves_of
from nanhunt.torch.capture.native_formulas import native_gradients
from nanhunt.torch.capture.step_log import LOCK, StepLog
from nanhunt.torch.capture.threads import ThreadMode, ThreadModes
from nanhunt.torch.compiled import dynamo, regions
from nanhunt.torch.compiled.interpreter import interpret
from nanhunt.torch.core.nodes import nodes_below
from nanhunt.torch.core.operators import tensors_in

Function = Callable[..., Any]


def with_closure(args: Any, kwargs: Any, wrap: Callable[[Function], Function]) -> Any:
    """The arguments of `Optimizer.step` with the closure wrapped, or None if there is none."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": wrap(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], wrap(args[1]), *args[2:]), kwargs
    return None


class Hooks:
    """Fills `step`. A subclass may replace it at any time, or set it to None to record nothing."""

    def __init__(self, step: StepLog | None) -> None:
        self.step = step
        self._thread = threading.get_ident()
        self._others = ThreadModes()
        self._optimizer_depth = 0

    def listen(self, mode: AbstractContextManager[Any]) -> ExitStack:
        """Installs the wrappers and the mode. Closing the result removes them."""
        with ExitStack() as undo:
            # The backward pass must run in this thread, which has its stack and its node numbers.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            self._install(undo)
            self._allow_compiled_code(undo)
            undo.enter_context(recorder_composites())
            undo.enter_context(mode)
            undo.callback(self._drop_step)
            return undo.pop_all()

    def _allow_compiled_code(self, undo: ExitStack) -> None:
        if self.step.runs_eagerly if self.step else not internals.can_record_compiled():
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._wrap(undo, internals.ENTER_COMPILED, self._enter_eagerly)
            return
        regions.follow_compiler()
        self._wrap(
            undo, (regions.Region, "run"), self._run_region, self._run_region_in_other_thread
        )
        undo.enter_context(dynamo.unwrapped_modules())
        undo.enter_context(dynamo.while_compiling(default_composites))
        if replaying():
            undo.enter_context(dynamo.without_compiling())

    def _drop_step(self) -> None:
        # Other threads may go on, but must add nothing more.
        with LOCK:
            self.step = None

    def _install(self, undo: ExitStack) -> None:
        self._wrap(
            undo, internals.CALL_MODULE, self._call_module, self._call_module_in_other_thread
        )
        self._wrap(undo, (torch.nn.Module, "__setattr__"), self._set_module_attribute)
        self._wrap(
            undo, internals.RUN_BACKWARD, self._run_backward, self._run_backward_in_other_thread
        )
        self._wrap(undo, (threading.Thread, "start"), self._start_thread)
        self._wrap(undo, (ThreadPoolExecutor, "submit"), self._submit)
        self._wrap(undo, (torch.amp.GradScaler, "scale"), self._scale)
        self._wrap(undo, (torch.UntypedStorage, "resize_"), self._resize_storage)
        for name in ("tolist", "numpy"):
            self._wrap(undo, (torch.Tensor, name), functools.partial(self._export, name))
        self._wrap(undo, (torch.Tensor, "data_ptr"), self._give_address)
        self._wrap(undo, (torch.cuda.CUDAGraph, "capture_begin"), self._begin_capture)
        self._wrap(undo, (torch.cuda.CUDAGraph, "replay"), self._replay_graph)
        before, after = map(torch.compiler.disable, (self._before_optimizer, self._after_optimizer))
        undo.callback(register_optimizer_step_pre_hook(before).remove)
        undo.callback(register_optimizer_step_post_hook(after).remove)

    def _is_listening(self) -> bool:
        return threading.get_ident() == self._thread

    def _wrap(
        self,
        undo: ExitStack,
        place: Attribute | None,
        handler: Function,
        other_thread_handler: Function | None = None,
    ) -> None:
        """Sends this thread's calls to `handler(original, args, kwargs)`."""
        if place is None:
            return
        owner, name = place
        original = getattr(owner, name)

        def choose(original: Function, args: Any, kwargs: Any) -> Any:
            if not regions.is_bypassed():
                if self._is_listening():
                    return handler(original, args, kwargs)
                if other_thread_handler is not None and threading.get_ident() != self._thread:
                    return other_thread_handler(original, args, kwargs)
            return original(*args, **kwargs)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            return dynamo.call_hidden_from_dynamo(choose, original, args, kwargs)

        internals.never_compile(wrapper)
        setattr(wrapper, dynamo.ORIGINAL, original)
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, wrapper)

    def _call_module(self, original: Function, args: Any, kwargs: Any) -> Any:
        step, module = self.step, args[0]
        if step is None:
            return original(*args, **kwargs)
        step.guard(step.state.note_module, module)
        if not step.attribution.in_backward:
            is_outermost = not step.attribution.modules
            step.guard(step.batch.note_call, module, args[1:], kwargs, is_outermost)
        step.attribution.enter_module(module, sys._getframe())
        try:
            return original(*args, **kwargs)
        finally:
            step.attribution.leave_module()

    def _step_for_thread(self) -> StepLog | None:
        """The step that logs the ops of the calling thread, which is not the recording one."""
        return self.step

    def _thread_mode(self) -> ThreadMode:
        if self._others.mode is None:
            self._others.mode = ThreadMode(self._step_for_thread)
        return self._others.mode

    def _as_task(self, work: Function) -> Function:
        """Wraps work that is handed to another thread, so that its ops are recorded too."""
        if self.step is None or not internals.is_recording():
            return work
        from_module = bool(self.step.attribution.modules)
        return lambda *args, **kwargs: self._thread_mode().run(from_module, work, args, kwargs)

    def _start_thread(self, original: Function, args: Any, kwargs: Any) -> Any:
        thread = args[0]
        # The thread holds `run`, so `run` must not hold the thread.
        if "run" not in vars(thread):
            run, weak = type(thread).run, weakref.ref(thread)
            vars(thread)["run"] = self._as_task(lambda: run(weak()))
        return original(*args, **kwargs)

    def _submit(self, original: Function, args: Any, kwargs: Any) -> Any:
        return original(args[0], *map(self._as_task, args[1:2]), *args[2:], **kwargs)

    def _call_module_in_other_thread(self, original: Function, args: Any, kwargs: Any) -> Any:
        mode = self._thread_mode()
        with mode.module_call(args[0]):
            if mode.in_forward:
                return Hooks._call_module(self, original, args, kwargs)
            return original(*args, **kwargs)

    def _run_backward_in_other_thread(self, original: Function, args: Any, kwargs: Any) -> Any:
        if self._thread_mode().is_on:
            self._thread_mode().in_forward = True
            return Hooks._run_backward(self, original, args, kwargs)
        return original(*args, **kwargs)

    def _set_module_attribute(self, original: Function, args: Any, kwargs: Any) -> Any:
        # The assignment may replace a buffer, whose first version has to be named too.
        if self.step is not None and isinstance(args[2], torch.Tensor):
            self.step.guard(self.step.state.note_module, args[0])
        return original(*args, **kwargs)

    def _run_backward(self, original: Function, args: Any, kwargs: Any) -> Any:
        step = self.step
        if step is None and not internals.is_recording():
            return original(*args, **kwargs)
        roots, _, _, create_graph, inputs = args[:5]
        starts = (x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in roots)
        nodes = list(nodes_below(starts))
        if step is None and internals.compiles_autograd():
            with regions.bypass_recorder():
                return original(*args, **kwargs)
        if step is None:
            with native_gradients(nodes, None), runs.native_backward(nodes, None, None):
                return original(*args, **kwargs)
        accumulates = kwargs["accumulate_grad"]
        # `autograd.grad(create_graph=True)` takes a derivative that is part of the model.
        trains = accumulates or not create_graph
        outermost = not step.attribution.in_backward
        step.note(step.gradients.before_backward, roots, nodes, trains and outermost, accumulates)
        if internals.compiles_autograd():
            # Compiled autograd would compile any hook on a node, so the pass is logged as one op.
            losses = list(tensors_in(roots))
            leaves = leaves_of(losses, nodes) if accumulates else []
            begun = step.note(step.runs.begin_pass, losses, leaves)
            with regions.bypass_recorder():
                returned = original(*args, **kwargs)
            gradients = [leaf.grad for leaf in leaves] if accumulates else returned
            step.note(step.runs.finish_pass, begun, gradients)
        else:
            with (
                native_gradients(nodes, step),
                runs.native_backward(nodes, step.runs, step.note),
                step.attribution.backward(sys._getframe(), create_graph),
            ):
                returned = original(*args, **kwargs)
        if outermost and accumulates:
            step.note(step.gradients.after_backward)
        elif outermost and trains:
            step.note(step.gradients.after_grad, inputs, returned)
        return returned

    def _scale(self, original: Function, args: Any, kwargs: Any) -> Any:
        scaled, step = original(*args, **kwargs), self.step
        if step is not None and args[0].is_enabled():
            unscaled = args[1] if len(args) > 1 else kwargs["outputs"]
            step.note(step.state.note_scaler, args[0])
            step.note(step.gradients.note_scaling, unscaled, scaled)
        return scaled

    def _run_region(self, original: Function, args: Any, kwargs: Any) -> Any:
        step = self._step_for_region(args[1:]) if internals.is_recording() else None
        return self._log_region(step, original, args)

    def _run_region_in_other_thread(self, original: Function, args: Any, kwargs: Any) -> Any:
        mode = self._thread_mode()
        if mode.is_on and torch.is_grad_enabled():
            mode.in_forward |= any(x.requires_grad for x in tensors_in(args))
        is_seen = mode.in_forward and internals.is_recording()
        return self._log_region(self._step_for_thread() if is_seen else None, original, args)

    def _step_for_region(self, args: Any) -> StepLog | None:
        return self.step

    def _log_region(self, step: StepLog | None, original: Function, args: Any) -> Any:
        region, given = args[0], args[1:]
        if step is None:
            return original(*args)
        if replaying() and region.graph and not region.can_run_again(region.inputs(given)):
            # A re-run may differ in rounding and has its own process groups, so it can run the
            # graph op by op at once.
            step.ran_compiled_code = True
            return interpret(region, region.inputs(given))
        begun = step.note(step.runs.begin, region, given, runs.TorchModes.now(), sys._getframe())
        try:
            returned = original(*args)
        except Exception as error:
            step.note(step.runs.fail, begun, error)
            self.op_raised(step, error)
            raise
        step.note(step.runs.finish, begun, returned)
        return returned

    def op_raised(self, step: StepLog, error: Exception) -> None:
        return

    def _enter_eagerly(self, original: Function, args: Any, kwargs: Any) -> Any:
        # `torch.compiler.disable` gets here too, with no callback.
        step = self.step
        if step is not None and args[0] is not None:
            # The mode can be removed only from the top of the stack, and not in a backward pass,
            # after which the engine restores it.
            is_on_top = isinstance(internals.innermost_mode(), RecordingMode)
            if step.on_compiled is not None and is_on_top and not internals.in_backward_pass():
                step.on_compiled()
            step.ran_compiled_code |= self.step is step
        if args[0] is not None and self.step is step and not replaying():
            internals.names.need(internals.COMPILED)
        return original(*args, **kwargs)

    def _resize_storage(self, original: Function, args: Any, kwargs: Any) -> Any:
        step, storage = self.step, args[0]
        if step is None or not internals.is_recording():
            return original(*args, **kwargs)
        was_empty = storage.nbytes() == 0
        step.note(step.memory.before_resize, storage)
        returned = original(*args, **kwargs)
        if was_empty or storage.nbytes() == 0:
            step.note(step.memory.forget_contents, storage)
        return returned

    def _export(self, name: str, original: Function, args: Any, kwargs: Any) -> Any:
        returned = original(*args, **kwargs)
        # Printing a tensor also gets here, with the modes switched off.
        if self.step is not None and internals.is_recording():
            self.step.note(self.step.logger.log_export, name, args[0], self._is_in_step_code())
        return returned

    def _is_in_step_code(self) -> bool:
        return True

    def _give_address(self, original: Function, args: Any, kwargs: Any) -> Any:
        if self.step is not None and internals.is_recording():
            self.step.note(self.step.logger.log_address, args[0])
        return original(*args, **kwargs)

    def _begin_capture(self, original: Function, args: Any, kwargs: Any) -> Any:
        # The recorder waits for the device, which would spoil the capture.
        self._lose_step("a CUDA graph was captured in the step")
        return original(*args, **kwargs)

    def _replay_graph(self, original: Function, args: Any, kwargs: Any) -> Any:
        reason = "nanhunt cannot see into the replay of a CUDA graph"
        self._lose_step(reason)
        if replaying():
            # A re-run could not undo what the graph writes.
            raise RuntimeError(reason)
        return original(*args, **kwargs)

    def _lose_step(self, reason: str) -> None:
        if self.step is not None:
            self.step.guard.failure = self.step.guard.failure or RuntimeError(reason)

    def _before_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_listening():
            return None
        self._optimizer_depth += 1
        self._set_in_optimizer(True)
        if self.step is not None:
            self.step.note(self.step.state.note_optimizer, optimizer)
        changed = with_closure(args, kwargs, functools.partial(self._wrap_closure, optimizer))
        if changed is None:
            self._before_update(optimizer)
        return changed

    def _wrap_closure(self, optimizer: Any, closure: Function) -> Function:
        def handle(closure: Function, args: Any, kwargs: Any) -> Any:
            self._set_in_optimizer(False)
            loss = closure(*args, **kwargs)
            self._set_in_optimizer(True)
            self._before_update(optimizer)
            return loss

        @functools.wraps(closure)
        def run_closure(*args: Any, **kwargs: Any) -> Any:
            return dynamo.call_hidden_from_dynamo(handle, closure, args, kwargs)

        internals.never_compile(run_closure)
        return run_closure

    def _before_update(self, optimizer: Any) -> None:
        if self.step is not None:
            self.step.note(self.step.gradients.before_update, optimizer)

    def _after_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._is_listening():
            self._optimizer_depth -= 1
            self._set_in_optimizer(self._optimizer_depth > 0)

    def _set_in_optimizer(self, in_optimizer: bool) -> None:
        if self.step is not None:
            self.step.attribution.set_in_optimizer(in_optimizer)
