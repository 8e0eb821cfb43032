"""Tells `watch` what is done to variables and random streams, in a step and between steps."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.internals import Function, Tensor
from nanhunt.tensorflow.notes import Differentiation
from nanhunt.tensorflow.origin import thread
from nanhunt.tensorflow.traits import Traits, traits_of

Original = Callable[..., Any]

EAGER_DRAWS = {
    "random_uniform": "RandomUniform",
    "random_uniform_int": "RandomUniformInt",
    "random_standard_normal": "RandomStandardNormal",
    "truncated_normal": "TruncatedNormal",
    "multinomial": "Multinomial",
    "random_shuffle": "RandomShuffle",
}


class StepObserver(Protocol):
    def before_write(self, handle: Tensor) -> None: ...

    def before_call(self, traits: Traits, inputs: Sequence[Tensor]) -> int:
        """Gives the number of calls that came before this one when the step first ran."""

    def differentiated(self, found: Differentiation) -> None: ...

    def take_once(self, kind: str, take: Callable[[], Any]) -> Any:
        """A random draw or a dataset's element, which a re-run has to be given again."""


class WriteListener(Protocol):
    def written(self, handles: Sequence[Tensor]) -> None: ...


# They hear of every write, from any thread.
listeners: weakref.WeakSet[WriteListener] = weakref.WeakSet()


def _announce(handles: Sequence[Tensor]) -> None:
    if thread.step is not None and len(listeners) == 1:
        return
    for listener in tuple(listeners):
        listener.written(handles)


def write(original: Original, *args: Any, **kwargs: Any) -> Any:
    handle = args[0] if args else kwargs.get("resource", kwargs.get("ref"))
    if isinstance(handle, internals.EagerTensor) and tf.executing_eagerly():
        if thread.step is not None:
            thread.step.before_write(handle)
        _announce([handle])
    return original(*args, **kwargs)


def call_function(original: Original, function: Function, *inputs: Tensor) -> Any:
    if not tf.executing_eagerly():
        return original(function, *inputs)
    try:
        traits = traits_of(function)
    except Exception as failure:
        if thread.log is not None:
            thread.log.step.guard.failure = failure
        return original(function, *inputs)
    native = partial(original, function, *inputs)
    if thread.log is not None and (takeover := thread.log.takeover(function, traits)) is not None:
        return takeover(*inputs)
    earlier_calls = traits.calls
    if thread.step is None:
        traits.calls += 1
    else:
        earlier_calls = thread.step.before_call(traits, inputs)
    try:
        return (
            native()
            if thread.log is None
            else thread.log.call(function, inputs, native, earlier_calls)
        )
    finally:
        if traits.writes_variables or traits.consumes:
            _announce(traits.handles(inputs))


def _taken_once(kind: str, original: Original, *args: Any, **kwargs: Any) -> Any:
    if thread.step is None or not tf.executing_eagerly():
        return original(*args, **kwargs)
    return thread.step.take_once(kind, partial(original, *args, **kwargs))


HOOKS: list[tuple[str, Original]] = [
    ("call_function", call_function),
    ("next_element", partial(_taken_once, "IteratorGetNext")),
    *((place, write) for place in internals.WRITES),
    *((place, partial(_taken_once, kind)) for place, kind in EAGER_DRAWS.items()),
]
