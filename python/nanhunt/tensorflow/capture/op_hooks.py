"""The permanent hooks on eager ops, function calls, reads of tensors and random draws.

They report to the thread's logger and observer. Writes to variables also go to all `listeners`, so
that `watch` learns of changes between its steps.
"""

import copy
import sys
import threading
import weakref
from collections.abc import Sequence
from functools import cache, partial
from types import FrameType
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from nanhunt.catch.sandbox import replaying
from nanhunt.step.raises import note_test
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import datasets
from nanhunt.tensorflow.capture.interpreter import Interpreter
from nanhunt.tensorflow.capture.thread_state import thread, unlogged
from nanhunt.tensorflow.core.events import VariableTracker
from nanhunt.tensorflow.core.op_context import Execution, OpContext, is_internal_file
from nanhunt.tensorflow.core.op_kinds import (
    COMPARISONS,
    FINITENESS_TESTS,
    OUTPUT_PREFIXES,
    writes_variable,
)
from nanhunt.tensorflow.core.traits import FirstRun, traits_of
from nanhunt.tensorflow.internals import Function, Original, Tensor

EAGER_DRAWS = {
    "random_uniform": "RandomUniform",
    "random_uniform_int": "RandomUniformInt",
    "random_standard_normal": "RandomStandardNormal",
    "truncated_normal": "TruncatedNormal",
    "multinomial": "Multinomial",
    "random_shuffle": "RandomShuffle",
}
_OBSERVED = (
    FINITENESS_TESTS | COMPARISONS | {"Mul", "ReadVariableOp", "ResourceGather", "StringFormat"}
)


class Listener(Protocol):
    """Hears of events outside its own step, on any thread."""

    def will_write(self, handles: Sequence[Tensor], inputs: Sequence[Tensor]) -> None: ...

    def unseen_gradients(self) -> None: ...


listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
# Collects the results of `tf.py_function`s, by token, while their tf.function runs.
_python_results: dict[str, list[Any]] = {}


def unseen_gradients() -> None:
    for listener in () if thread.is_called_back else tuple(listeners):
        listener.unseen_gradients()


def _announce_write(handles: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    running: object = thread.observer
    for listener in () if replaying() else tuple(listeners):
        if listener is not running:
            listener.will_write(handles, inputs)


@cache
def _observed_kind(kind: str | bytes) -> str | None:
    kind = kind.decode() if isinstance(kind, bytes) else kind
    is_observed = kind in _OBSERVED or writes_variable(kind) or kind.startswith(OUTPUT_PREFIXES)
    return kind if is_observed else None


def _run_op(kind: str, arguments: Sequence[Any], original: Original, args: Any) -> Any:
    if kind.startswith(OUTPUT_PREFIXES):
        return None if replaying() and kind != "Print" else original(*args)
    observer, writes = thread.observer, kind not in _OBSERVED
    if observer is None and not writes:
        return original(*args)
    inputs = [each for each in arguments if type(each) is internals.EagerTensor]
    if writes:
        if observer is not None:
            observer.before_write(inputs)
        _announce_write([each for each in inputs if each.dtype == tf.resource], inputs)
    result = original(*args)
    if observer is not None and not writes:
        observer.after_op(kind, inputs, result)
    return result


def _op(name: str | bytes, arguments: Sequence[Any], original: Original, args: Any) -> Any:
    kind, observer = _observed_kind(name), thread.observer
    if (
        observer is not None
        and name in ("MakeIterator", b"MakeIterator")
        and observer.has_all_elements()
    ):
        # Making an iterator would advance a shuffled dataset to its next order.
        return None
    result = original(*args) if kind is None else _run_op(kind, arguments, original, args)
    if observer is not None and observer.scalars.update is not None:
        observer.scalars.after_op(
            name.decode() if isinstance(name, bytes) else name, arguments, result
        )
    return result


def _fast_path(original: Original, *args: Any) -> Any:
    return _op(args[1], args[3:], original, args)


def _execute(original: Original, *args: Any) -> Any:
    return _op(args[2], args[3], original, args)


def call_function(original: Original, function: Function, *inputs: Tensor) -> Any:
    """Runs a traced function: logged, natively, or interpreted if a re-run has side effects."""
    if not tf.executing_eagerly():
        return original(function, *inputs)
    try:
        traits = traits_of(function)
    except Exception as failure:
        if thread.log is not None:
            thread.log.step.guard.failure = failure
        return original(function, *inputs)
    if (
        thread.log is not None
        and (replacement_for := thread.log.replacement_for(function, traits)) is not None
    ):
        return replacement_for(*inputs)
    if traits.written_positions:
        _announce_write([inputs[position] for position in traits.written_positions], inputs)
    observer = thread.observer
    first = (
        FirstRun(traits.calls)
        if observer is None
        else observer.before_call(function, traits, inputs)
    )
    traits.calls += not first.has_run
    for position, element in first.elements.items():
        iterator = datasets.iterator_with(element, traits.iterator_reads[position])
        inputs = (*inputs[:position], iterator, *inputs[position + 1 :])
    if traits.has_gradients and observer is None and thread.log is None:
        unseen_gradients()
    tokens = () if first.has_run or not (observer or thread.log) else traits.python_tokens
    _python_results.update({token: first.python_results.setdefault(token, []) for token in tokens})
    try:
        if thread.log is not None:
            results = thread.log.call(function, inputs, partial(original, function, *inputs), first)
        elif first.has_run and not traits.can_rerun_natively:
            interpreter = Interpreter(VariableTracker(lambda event: None), lambda note: None, first)
            results = interpreter.call(function, inputs, OpContext(), Execution()) or None
        else:
            results = original(function, *inputs)
    finally:
        first.has_run = True
        for token in tokens:
            _python_results.pop(token, None)
    if observer is not None:
        observer.after_call(traits, results or ())
    return results


def _python_call(original: Original, registry: Any, token: str, *args: Any) -> Any:
    kept = _python_results.get(token)
    # A `tf.py_function` may run on the step's thread, but its ops are not part of the step.
    before = thread.observer, thread.is_called_back
    thread.observer, thread.is_called_back = None, True
    try:
        result = original(registry, token, *args)
    finally:
        thread.observer, thread.is_called_back = before
    if kept is not None:
        parts = tf.nest.flatten(result)
        kept.append([copy.copy(x) if isinstance(x, np.ndarray) else x for x in parts])
    return result


def _fetch(original: Original, tensor: Tensor) -> Any:
    log, observer = thread.log, thread.observer
    if log is not None:
        with unlogged():
            log.step.guard(log.fetched, tensor)
    if observer is not None:
        observer.fetched(tensor)
    # Skip int32, since reading a shape is no test of a value.
    if (log is not None or observer is not None) and tensor.dtype != tf.int32:
        frame: FrameType | None = sys._getframe()
        while frame is not None and is_internal_file(frame.f_code.co_filename):
            frame = frame.f_back
        note_test(frame)
    return original(tensor)


def _tape_begin(original: Original, tape: Any) -> Any:
    for observer in (thread.log, thread.observer) if tf.executing_eagerly() else ():
        if observer is not None:
            observer.tape_begins()
    return original(tape)


def _run_once(kind: str, original: Original, *args: Any, **kwargs: Any) -> Any:
    if thread.observer is None or not tf.executing_eagerly():
        return original(*args, **kwargs)
    return thread.observer.run_once(kind, partial(original, *args, **kwargs))


def _replica_thread(original: Original, own: Any, *args: Any, **kwargs: Any) -> None:
    """Gives a replica's thread the logger and observer of its caller.

    That is safe because a strategy's threads take turns while the caller waits.
    """
    original(own, *args, **kwargs)
    if not internals.names.has(internals.REPLICAS):
        return
    function, log, observer = internals.replica_function(own), thread.log, thread.observer
    number = internals.replica_number(own) if len(internals.replica_devices(own)) > 1 else None

    def observed(*inputs: Any, **named_inputs: Any) -> Any:
        thread.log, thread.observer, thread.replica = log, observer, number
        if log is not None:
            log.step.threads.add(threading.get_ident())
        return function(*inputs, **named_inputs)

    own.main_fn = observed


HOOKS: dict[str, Original] = {
    "fast_path": _fast_path,
    "execute": _execute,
    "call_function": call_function,
    "python_call": _python_call,
    "fetch": _fetch,
    "tape_begin": _tape_begin,
    "replica_thread": _replica_thread,
    "next_element": partial(_run_once, "IteratorGetNext"),
    "next_optional": partial(_run_once, "IteratorGetNextAsOptional"),
    **{point: partial(_run_once, kind) for point, kind in EAGER_DRAWS.items()},
}
