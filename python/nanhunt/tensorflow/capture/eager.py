"""Logs the eager ops and function calls of one thread.

While a log is open, eager ops take TensorFlow's slower path. It runs the same kernels, but shows
Python each op with its converted operands, also one that raises.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from nanhunt.step.guard import attempt
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.interpreter import Interpreter
from nanhunt.tensorflow.capture.recorded_step import RecordedStep
from nanhunt.tensorflow.capture.thread_state import role_in, thread, unlogged
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.events import (
    ArgumentsEvent,
    CallEvent,
    ConstantEvent,
    FetchEvent,
    OpEvent,
)
from nanhunt.tensorflow.core.graph_annotations import Differentiation
from nanhunt.tensorflow.core.op_context import Execution, OpContext, is_internal_file
from nanhunt.tensorflow.core.traits import FirstRun, Traits, traits_of
from nanhunt.tensorflow.internals import Function, Original, Tensor
from nanhunt.trace.source import is_user_file

_UNLOGGED_OPS = frozenset({"VarHandleOp", "DestroyResourceOp", "DisableCopyOnRead"})


# The steps of the `with` blocks that are open.
_blocks: set[RecordedStep] = set()


class Purpose(Enum):
    """Why a step is logged, which decides whether a traced function is interpreted right away.

    If it is not, it runs natively, and is interpreted later on copies of its variables.
    """

    # A step of the real training, whose results must keep their bits.
    TRAINING = "training"
    # A `with` block. Its trace is always written, so it should hold the real random draws.
    BLOCK = "block"
    # A re-run, whose results are thrown away.
    RERUN = "rerun"

    def interprets(self, traits: Traits, has_foreign_handles: bool) -> bool:
        if traits.has_collectives or traits.is_session:
            return False
        if traits.consumes_input and has_foreign_handles:
            return True
        if traits.loops_over_dataset and self is not Purpose.TRAINING:
            # Interpreting it after its native run would shuffle the dataset anew.
            return True
        if self is Purpose.BLOCK:
            return traits.has_unseeded_draws and not traits.has_seeded_draws
        # A replica that raises cancels the others, with errors of their own.
        return self is Purpose.RERUN and (traits.has_replicas or not traits.can_rerun_natively)


class EagerLogger:
    def __init__(self, step: RecordedStep, purpose: Purpose) -> None:
        self.step = step
        self.purpose = purpose
        # The latest op or call. The next op that a tape records is this one.
        self.last_execution: Execution | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.step.threads.add(threading.get_ident())
        with _hooks.installed():
            outer, thread.log = thread.log, self
            _blocks.update([self.step] if self.purpose is Purpose.BLOCK else ())
            try:
                yield
            finally:
                _blocks.discard(self.step)
                thread.log = outer

    def op(self, kind: str, attrs: Any, inputs: Sequence[Tensor], run: Original) -> Any:
        step = self.step
        self.last_execution = Execution()
        event = OpEvent(kind, attrs or (), list(inputs), self._origin(), self.last_execution)
        with unlogged():
            step.guard(step.tracker.before_op, event)
            try:
                outputs = run()
            except internals.KERNEL_ERRORS as failure:
                event.error = internals.public_error(failure)
                step.guard(step.tracker.after_op, event)
                raise
            event.outputs = list(outputs or ())
            step.guard(step.tracker.after_op, event)
        return outputs

    def call(
        self, function: Function, inputs: Sequence[Tensor], native: Original, first: FirstRun
    ) -> Any:
        step, traits, context = self.step, traits_of(function), self._origin()
        execution = self.last_execution = Execution()
        with unlogged():
            variables = step.guard(step.tracker.accesses, inputs, set(traits.written_positions))
            if variables is None:
                return native()
            if context.role.phase == "forward" and not traits.is_session:
                step.guard(self._note_arguments, function, inputs)
            if self.purpose.interprets(traits, len(variables) < len(traits.handle_positions)):
                step.interpreted(traits, is_first_run=self.purpose is not Purpose.RERUN)
                interpreter = Interpreter(step.tracker, step.note, first)
                with internals.tapes_stopped():
                    results = interpreter.call(function, inputs, context, execution)
                    return [self._own_copy(result, context) for result in results] or None
            event = CallEvent(function, inputs, context, execution, variables, first)
            event.may_borrow_variables = self.purpose is Purpose.RERUN and not traits.is_session
            try:
                results = native()
                event.outputs = list(results or ())
                named = zip(traits.result_names, event.outputs, strict=False)
                step.returned += [(f"result.{name}", tensor) for name, tensor in named]
            except tf.errors.OpError as error:
                event.error = error
                raise
            finally:
                step.tracker.changed(variables)
                step.guard(step.add, event)
            return results

    def constant(self, value: Any, tensor: Tensor, caller: FrameType) -> None:
        if is_data(value, tensor, caller):
            self.step.converted[internals.identity_of(tensor)] = id(value)
            return
        is_number = isinstance(value, int | float | np.floating) and tensor.dtype.is_floating
        role = role_in(None)
        context = self._origin() if role.phase == "backward" and not role.gradient else OpContext()
        self.step.add(ConstantEvent(tensor, float(value) if is_number else None, context))

    def fetched(self, tensor: Tensor) -> None:
        self.step.add(FetchEvent(tensor, self._origin()))

    def all_reduced(self, values: Sequence[Any], results: Sequence[Any], terms: int | None) -> None:
        """Logs an eager all-reduce, whose own ops ran in a thread pool and were not seen.

        A plain sum of `values` becomes `AddN`. Anything else is an opaque op.
        """
        for value, result in zip(values, results, strict=True):
            inputs, outputs = (
                tf.nest.flatten(getattr(x, "values", x), True) for x in (value, result)
            )
            is_sum = len(inputs) == terms
            for made in ([each] for each in outputs) if is_sum else [outputs]:
                kind = "AddN" if is_sum else "CollectiveReduce"
                self.step.add(OpEvent(kind, (), inputs, self._origin(), Execution(), outputs=made))

    def tape_begins(self) -> None:
        self.step.has_tape = True

    def raised(self, error: Exception) -> None:
        """Called when an assertion raises. `nanhunt record` overrides it, having no block that
        ends.
        """

    def replacement_for(self, function: Function, traits: Traits) -> Original | None:
        """What to call in place of the function, if `nanhunt record` makes it a step of its own."""
        return None

    def differentiated(self, found: Differentiation) -> None:
        with unlogged():
            self.step.guard(self.step.differentiated, found, sys._getframe())

    def _origin(self) -> OpContext:
        stack = self.step.stacks.capture(sys._getframe(1))
        return OpContext(role_in(None), stack, internals.keras_scope(), (), thread.replica)

    def _note_arguments(self, function: Function, inputs: Sequence[Tensor]) -> None:
        named = internals.named_arguments(function, inputs)
        self.step.data.update(internals.identity_of(tensor) for _, tensor in named)
        self.step.add(ArgumentsEvent(named, inputs[len(named) :]))

    def _own_copy(self, tensor: Tensor, context: OpContext) -> Tensor:
        """Copies a result, which may be an argument or a constant: tapes go by identity."""
        attrs = ("T", internals.type_number(tensor))
        outputs = internals.run_op("Identity", [tensor], attrs, 1)
        self.step.add(OpEvent("Identity", attrs, [tensor], context, Execution(), outputs=outputs))
        return outputs[0]


def is_data(value: Any, tensor: Tensor, frame: FrameType | None) -> bool:
    """Whether a tensor made from a Python value is data, and not a constant.

    The constants are scalars, what TensorFlow makes itself, and lists that are passed to an op.
    """
    if internals.shape_of(tensor) == ():
        return False
    is_converted = False
    while frame is not None and is_internal_file(frame.f_code.co_filename):
        is_converted |= frame.f_code.co_name == "convert"
        if frame.f_code.co_name.endswith("_eager_fallback"):
            return isinstance(value, np.ndarray)
        frame = frame.f_back
    file = "" if frame is None else frame.f_code.co_filename
    if isinstance(value, np.ndarray):
        return is_converted or not file.startswith(internals.FOLDER)
    return is_user_file(file)


def _check_other_thread(kind: str, arguments: Sequence[Any], results: Any) -> None:
    """A `with` block must not pass for clean if it hands its failing work to another thread."""
    for step in () if thread.is_called_back else tuple(_blocks):
        if step.unlogged_birth is None and threading.get_ident() not in step.threads:
            is_birth = attempt(lambda: _has_nonfinite(results) and not _has_nonfinite(arguments))
            step.unlogged_birth = kind if is_birth else step.unlogged_birth


def _has_nonfinite(items: Any) -> bool:
    return any(
        type(x) is internals.EagerTensor and tensors.is_bad(x) for x in tf.nest.flatten(items)
    )


def _fast_path(original: Original, *args: Any) -> Any:
    if thread.log is not None:
        raise internals.Fallback
    results = original(*args)
    _check_other_thread(args[1], args[3:], results)
    return results


def _execute(original: Original, *args: Any) -> Any:
    _, _, kind, inputs, attrs, _ = args
    log, kind = thread.log, kind.decode() if isinstance(kind, bytes) else kind
    if log is None or kind in _UNLOGGED_OPS or not kind[:1].isupper():
        results = original(*args)
        _check_other_thread(kind, inputs, results)
        return results
    return log.op(kind, attrs, inputs, partial(original, *args))


def _eager_constant(original: Original, value: Any, *args: Any, **kwargs: Any) -> Tensor:
    log = thread.log
    # The conversion of a list may read the tensors in it.
    with unlogged():
        tensor = original(value, *args, **kwargs)
        if log is not None and tensor is not value:
            log.step.guard(log.constant, value, tensor, sys._getframe())
    return tensor


def _invalid_argument(original: Original, error: Exception, *args: Any, **kwargs: Any) -> None:
    original(error, *args, **kwargs)
    # The assertions of `tf.debugging` construct the error in Python, two frames up.
    is_assertion = not is_internal_file(sys._getframe(2).f_code.co_filename)
    if thread.log is not None and is_assertion and tf.executing_eagerly():
        thread.log.raised(error)


def _all_reduce(original: Original, own: Any, how: Any, values: Any, *args: Any) -> Any:
    results, log = original(own, how, values, *args), thread.log
    if log is not None and tf.executing_eagerly():
        is_sum = how == tf.distribute.ReduceOp.SUM
        log.step.guard(log.all_reduced, values, results, internals.group_size(own) if is_sum else 0)
    return results


class _Hooks:
    """The hooks of this module, installed for as long as any thread is logging."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                for point, hook in _HOOKS.items():
                    self._undo.callback(internals.install_hook(point, hook))
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._undo.close()


_HOOKS: dict[str, Original] = {
    "fast_path": _fast_path,
    "execute": _execute,
    "eager_constant": _eager_constant,
    "all_reduce": _all_reduce,
    "invalid_argument": _invalid_argument,
}
_hooks = _Hooks()
