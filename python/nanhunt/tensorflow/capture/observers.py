"""Tells `watch` what is done to variables and random streams, in a step and between steps."""

import copy
import os
import sys
import weakref
from collections.abc import Callable, Sequence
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
from nanhunt.tensorflow.core.log import Tap
from nanhunt.tensorflow.core.notes import Differentiation
from nanhunt.tensorflow.core.origin import Origin, Run, is_plumbing, thread, unlogged
from nanhunt.tensorflow.core.traits import (
    COMPARISONS,
    FINITENESS_TESTS,
    OUTPUT_PREFIXES,
    FirstRun,
    Traits,
    traits_of,
    writes_variable,
)
from nanhunt.tensorflow.internals import Function, Tensor

Original = Callable[..., Any]

EAGER_DRAWS = {
    "random_uniform": "RandomUniform",
    "random_uniform_int": "RandomUniformInt",
    "random_standard_normal": "RandomStandardNormal",
    "truncated_normal": "TruncatedNormal",
    "multinomial": "Multinomial",
    "random_shuffle": "RandomShuffle",
}
_NOTED = (
    FINITENESS_TESTS | COMPARISONS | {"Mul", "ReadVariableOp", "ResourceGather", "StringFormat"}
)


class UpdateObserver(Protocol):
    # Unless it is None, all eager ops are wanted.
    update: Any

    def after_op(self, kind: str, arguments: Sequence[Any], results: Any) -> None: ...


class StepObserver(Protocol):
    @property
    def numbers(self) -> UpdateObserver: ...

    def before_write(self, inputs: Sequence[Tensor]) -> None: ...

    def after_op(self, kind: str, inputs: Sequence[Tensor], result: Any) -> None: ...

    def before_call(
        self, function: Function, traits: Traits, inputs: Sequence[Tensor]
    ) -> FirstRun: ...

    def after_call(self, traits: Traits, results: Sequence[Tensor]) -> None: ...

    def tape_begins(self) -> None: ...

    def fetched(self, tensor: Tensor) -> None: ...

    def differentiated(self, found: Differentiation) -> None: ...

    def has_all_elements(self) -> bool:
        """Whether it is a re-run that reads no iterator."""

    def take_once(self, kind: str, take: Callable[[], Any]) -> Any:
        """A random draw, a dataset's element or a session's run, which a re-run is given again."""


class Listener(Protocol):
    """It hears of all threads."""

    def will_write(self, handles: Sequence[Tensor], inputs: Sequence[Tensor]) -> None: ...

    def unseen_gradients(self) -> None: ...


listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
# Where the results of Python functions are kept, by token, while their tf.function runs.
_python_results: dict[str, list[Any]] = {}


def unseen_gradients() -> None:
    for listener in () if thread.is_called_back else tuple(listeners):
        listener.unseen_gradients()


def _announce(handles: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    running: object = thread.step
    for listener in () if replaying() else tuple(listeners):
        if listener is not running:
            listener.will_write(handles, inputs)


@cache
def _noted_kind(kind: str | bytes) -> str | None:
    kind = kind.decode() if isinstance(kind, bytes) else kind
    is_noted = kind in _NOTED or writes_variable(kind) or kind.startswith(OUTPUT_PREFIXES)
    return kind if is_noted else None


def _run_op(kind: str, arguments: Sequence[Any], original: Original, args: Any) -> Any:
    if kind.startswith(OUTPUT_PREFIXES):
        return None if replaying() and kind != "Print" else original(*args)
    step, writes = thread.step, kind not in _NOTED
    if step is None and not writes:
        return original(*args)
    inputs = [each for each in arguments if type(each) is internals.EagerTensor]
    if writes:
        if step is not None:
            step.before_write(inputs)
        _announce([each for each in inputs if each.dtype == tf.resource], inputs)
    result = original(*args)
    if step is not None and not writes:
        step.after_op(kind, inputs, result)
    return result


def _op(name: str | bytes, arguments: Sequence[Any], original: Original, args: Any) -> Any:
    kind, step = _noted_kind(name), thread.step
    if step is not None and name in ("MakeIterator", b"MakeIterator") and step.has_all_elements():
        # It would move a shuffled dataset on to its next order.
        return None
    result = original(*args) if kind is None else _run_op(kind, arguments, original, args)
    if step is not None and step.numbers.update is not None:
        step.numbers.after_op(name.decode() if isinstance(name, bytes) else name, arguments, result)
    return result


def _fast_path(original: Original, *args: Any) -> Any:
    return _op(args[1], args[3:], original, args)


def _execute(original: Original, *args: Any) -> Any:
    return _op(args[2], args[3], original, args)


def call_function(original: Original, function: Function, *inputs: Tensor) -> Any:
    if not tf.executing_eagerly():
        return original(function, *inputs)
    try:
        traits = traits_of(function)
    except Exception as failure:
        if thread.log is not None:
            thread.log.step.guard.failure = failure
        return original(function, *inputs)
    if thread.log is not None and (takeover := thread.log.takeover(function, traits)) is not None:
        return takeover(*inputs)
    if traits.written_positions:
        _announce([inputs[position] for position in traits.written_positions], inputs)
    step = thread.step
    first = FirstRun(traits.calls) if step is None else step.before_call(function, traits, inputs)
    traits.calls += not first.is_over
    for position, element in first.elements.items():
        iterator = datasets.iterator_with(element, traits.single_takes[position])
        inputs = (*inputs[:position], iterator, *inputs[position + 1 :])
    if traits.has_gradients and step is None and thread.log is None:
        unseen_gradients()
    tokens = () if first.is_over or not (step or thread.log) else traits.python_tokens
    _python_results.update({token: first.python_results.setdefault(token, []) for token in tokens})
    try:
        if thread.log is not None:
            results = thread.log.call(function, inputs, partial(original, function, *inputs), first)
        elif first.is_over and not traits.repeats_natively:
            interpreter = Interpreter(Tap(lambda event: None), lambda note: None, first)
            results = interpreter.call(function, inputs, Origin(), Run()) or None
        else:
            results = original(function, *inputs)
    finally:
        first.is_over = True
        for token in tokens:
            _python_results.pop(token, None)
    if step is not None:
        step.after_call(traits, results or ())
    return results


def _python_call(original: Original, registry: Any, token: str, *args: Any) -> Any:
    kept = _python_results.get(token)
    # TensorFlow may run it on the step's thread. What it does inside is no part of the graph.
    before = thread.step, thread.is_called_back
    thread.step, thread.is_called_back = None, True
    try:
        result = original(registry, token, *args)
    finally:
        thread.step, thread.is_called_back = before
    if kept is not None:
        parts = tf.nest.flatten(result)
        kept.append([copy.copy(x) if isinstance(x, np.ndarray) else x for x in parts])
    return result


def _fetch(original: Original, tensor: Tensor) -> Any:
    log, step = thread.log, thread.step
    if log is not None:
        with unlogged():
            log.step.guard(log.fetched, tensor)
    if step is not None:
        step.fetched(tensor)
    # Shapes are of int32.
    if (log is not None or step is not None) and tensor.dtype != tf.int32:
        frame: FrameType | None = sys._getframe()
        while frame is not None and is_plumbing(frame.f_code.co_filename):
            frame = frame.f_back
        note_test(frame)
    return original(tensor)


def _tape_begin(original: Original, tape: Any) -> Any:
    for observer in (thread.log, thread.step) if tf.executing_eagerly() else ():
        if observer is not None:
            observer.tape_begins()
    return original(tape)


def _taken_once(kind: str, original: Original, *args: Any, **kwargs: Any) -> Any:
    if thread.step is None or not tf.executing_eagerly():
        return original(*args, **kwargs)
    return thread.step.take_once(kind, partial(original, *args, **kwargs))


def _replica_thread(original: Original, own: Any, *args: Any, **kwargs: Any) -> None:
    """A strategy's threads take turns while their caller waits, so they can share its observers."""
    original(own, *args, **kwargs)
    if not internals.names.has(internals.REPLICAS):
        return
    function, log, step = internals.replica_function(own), thread.log, thread.step
    number = internals.replica_number(own) if len(internals.replica_devices(own)) > 1 else None

    def observed(*inputs: Any, **named_inputs: Any) -> Any:
        thread.log, thread.step, thread.replica = log, step, number
        return function(*inputs, **named_inputs)

    own.main_fn = observed


def _nothing(*args: Any, **kwargs: Any) -> None:
    return


HOOKS: list[tuple[str, Original]] = [
    ("fast_path", _fast_path),
    ("execute", _execute),
    ("call_function", call_function),
    ("python_call", _python_call),
    ("fetch", _fetch),
    ("tape_begin", _tape_begin),
    ("replica_thread", _replica_thread),
    ("next_element", partial(_taken_once, "IteratorGetNext")),
    ("next_optional", partial(_taken_once, "IteratorGetNextAsOptional")),
    *((place, partial(_taken_once, kind)) for place, kind in EAGER_DRAWS.items()),
]
# For the sandbox. The ops that write are left out where they would run.
WRITERS: dict[str, Original] = {
    **{
        f"{internals.FILE_SYSTEM}:{name}": _nothing
        for name in (
            *("DeleteFile", "DeleteRecursively", "CreateDir", "RecursivelyCreateDir"),
            *("CopyFile", "RenameFile", "WriteStringToFile"),
        )
    },
    f"{internals.FILE_SYSTEM}:WritableFile": lambda original, _, mode: original(os.devnull, mode),
    "tensorflow:io.gfile.GFile.write": _nothing,
    "tensorflow:io.TFRecordWriter.write": _nothing,
    "tensorflow:io.TFRecordWriter.__init__": lambda new, own, *_, **__: new(own, os.devnull),
    "tensorflow:train.CheckpointManager.save": _nothing,
}
