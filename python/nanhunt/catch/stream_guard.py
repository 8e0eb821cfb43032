"""Stops a re-run before it uses one of the program's iterators, queues or databases.

Neither taking from such a stream nor adding to it can be undone. And a re-run that took the next
batch would show another step's fault as its own.
"""

import contextlib
import functools
import io
import operator
import types
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

from nanhunt.catch.adapter import StepAborted, StepCall
from nanhunt.catch.reachable import CONTAINERS, MAX_ITEMS, MAX_NESTING, slot_of
from nanhunt.catch.sandbox import replaying
from nanhunt.frameworks import framework_of

# By name, since a Python may be built without SQLite.
_STREAMS = {
    "queue.Queue",
    "_queue.SimpleQueue",
    "multiprocessing.queues.Queue",
    "sqlite3.Connection",
}
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_READS = {"__next__", "__iter__", "send", "get", "get_nowait", "read", "readline", "readlines"}


class StreamGuard:
    """Swaps the streams that a step can reach for stand-ins, which stop it."""

    def __init__(self, only_reads: bool) -> None:
        """With `only_reads` the step may add to a stream, and take from a mere counter."""
        self._only_reads = only_reads
        # The type of the stream at which the step was stopped.
        self.stopped_at: str | None = None

    def check(self, stream: Any, method: str) -> None:
        is_allowed = self._only_reads and (method not in _READS or type(stream) is count)
        if replaying() and not is_allowed:
            self.stopped_at = type(stream).__name__
            raise StepAborted

    def stand_in(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is not _StandIn and _is_stream(value):
            return _StandIn(value, self)
        if kind in _METHODS and _is_stream(value.__self__):
            return functools.partial(self._call, value)
        if kind is functools.partial:
            parts = value.func, value.args, tuple(value.keywords.items())
            function, args, named = others = self.stand_in(parts)
            return value if others is parts else functools.partial(function, *args, **dict(named))
        is_tuple = kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make"))
        if not is_tuple or len(value) > MAX_ITEMS:
            return value
        items = tuple(map(self.stand_in, value))
        return value if all(map(operator.is_, items, value)) else tuple.__new__(kind, items)

    def _call(self, method: Any, /, *args: Any, **named: Any) -> Any:
        self.check(method.__self__, method.__name__)
        return method(*args, **named)

    def stand_ins_for(self, call: StepCall) -> StepCall:
        named = {name: self.stand_in(value) for name, value in call.kwargs.items()}
        return StepCall(self.stand_in(call.function), tuple(map(self.stand_in, call.args)), named)

    @contextlib.contextmanager
    def stand_ins_in(self, containers: Iterable[Any], cells: Iterable[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for cell in cells:
                value = slot_of(cell, "cell_contents", None)
                if (other := self.stand_in(value)) is not value:
                    cell.cell_contents = other
                    undo.callback(setattr, cell, "cell_contents", value)
            for container in _with_nested(containers):
                if isinstance(container, list | deque | dict):
                    for value in _values_of(container):
                        if (other := self.stand_in(value)) is not value:
                            _swap(container, value, other)
                            undo.callback(_swap, container, other, value)
            yield


class _StandIn:
    """Other threads share the variable, so for them it acts as the stream."""

    def __init__(self, stream: Any, guard: StreamGuard) -> None:
        self.__stream, self.__guard = stream, guard

    def __use(self, method: str) -> Any:
        self.__guard.check(self.__stream, method)
        return self.__stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__use(name), name)

    def __iter__(self) -> Any:
        return iter(self.__use("__iter__"))

    def __next__(self) -> Any:
        return next(self.__use("__next__"))

    def __enter__(self) -> Any:
        return self.__use("__enter__").__enter__()

    def __exit__(self, *error: object) -> Any:
        return self.__use("__exit__").__exit__(*error)


def _values_of(container: Any) -> list[Any]:
    return list(islice(container.values() if isinstance(container, dict) else container, MAX_ITEMS))


def _with_nested(containers: Iterable[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    for _ in range(1 + MAX_NESTING):
        new = {id(x): x for x in containers if id(x) not in found and _is_container(x)}
        found |= new
        containers = [value for x in new.values() for value in _values_of(x)]
    return list(found.values())


def _is_container(value: Any) -> bool:
    return type(value) in CONTAINERS or issubclass(type(value), tuple)


def _swap(container: Any, old: Any, new: Any) -> None:
    """By identity, since the step may have moved the item."""
    for key, value in list(
        container.items() if isinstance(container, dict) else enumerate(container)
    ):
        if value is old:
            container[key] = new


def _is_stream(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, io.IOBase):
        # The sandbox drops what is written.
        return not (value.closed or value.writable())
    if not issubclass(kind, Iterator):
        return any(f"{x.__module__}.{x.__name__}" in _STREAMS for x in kind.__mro__)
    framework = framework_of(kind.__module__)
    # TensorFlow's adapter winds its own iterators back.
    return not (framework and framework.module == "tensorflow")
