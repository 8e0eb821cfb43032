"""The state of a step that no framework owns: variables, and random generators."""

import contextlib
import copy
import functools
import itertools
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from nanhunt.catch.reachable import CONTAINERS, SCALARS, ReachableObjects, slot_of

_ABSENT = object()
# A short list may hold a counter or a hidden state. A longer one is data, or a log.
_MAX_SHORT_ITEMS = 8
# A running mean or a window of recent values is small. These are saved before each step.
_MAX_RUNNING = 16
_MAX_RUNNING_ITEMS = 1024
# Arrays are saved, smallest first, up to this total. The rest are taken for read-only data.
_MAX_ARRAY_BYTES = 256 << 20


class _Accessor(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


class SavedPython(NamedTuple):
    variables: list[Any]
    others: list[Any]
    generators: tuple[Any, Any]


class PythonState:
    """Variables are saved by reference. What is appended to a list stays, as a side effect."""

    def __init__(self, reachable: ReachableObjects, named: Iterable[Any]) -> None:
        self._holders: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._defaults: list[Any] = []
        self._tracked: set[tuple[int, Any]] = set()
        self._slots = [*reachable.slots, *((cell, "cell_contents") for _, cell in reachable.cells)]
        self._last: list[Any] = []
        self._accessors: list[_Accessor] = []
        for holder, key in reachable.variables:
            self.track(holder, [key])
        for bar in reachable.instances(getattr(sys.modules.get("tqdm.std"), "tqdm", ())):
            self.track(vars(bar), ["n", "last_print_n"])
        self._mutables: list[Any] = [*reachable.containers, *reachable.instances(np.ndarray)]
        self.containers = [*reachable.containers, *reachable.library_attributes]
        self.library_cells = reachable.library_cells
        self._accessors += [
            _short_list_accessor(short) for short in reachable.containers if _is_short_list(short)
        ]
        generators = reachable.instances(
            (random.Random, np.random.RandomState, np.random.Generator)
        )
        for item in (*generators, *named):
            if not isinstance(item, random.SystemRandom):
                self.track_object(item)

    def track(self, holder: dict[Any, Any], keys: Iterable[Any]) -> None:
        """Saves these entries of a dict, or of an object's `vars`, before every step."""
        for key in keys:
            is_code = isinstance(dict.get(holder, key), types.ModuleType | type)
            if not is_code and (id(holder), key) not in self._tracked:
                self._tracked.add((id(holder), key))
                self._holders.append(holder)
                self._keys.append(key)
                self._defaults.append(_ABSENT)

    def track_scalars(self, item: Any) -> None:
        attributes = vars(item)
        self.track(attributes, [key for key, value in attributes.items() if type(value) in SCALARS])

    def track_object(self, item: Any) -> None:
        """A generator, a container, a NumPy array, or the scalar attributes of anything else."""
        for getter, setter in (("get_state", "set_state"), ("getstate", "setstate")):
            if hasattr(type(item), getter) and hasattr(type(item), setter):
                self._accessors.append(_Accessor(getattr(item, getter), getattr(item, setter)))
                return
        if isinstance(item, np.random.Generator):
            self._accessors.append(_attribute_accessor(item.bit_generator, "state"))
        elif isinstance(item, np.ndarray):
            self._accessors.append(_Accessor(item.copy, functools.partial(np.copyto, item)))
        elif isinstance(item, list | deque | set | dict):
            refill = functools.partial(_refill, item)
            self._accessors.append(_Accessor(functools.partial(copy.copy, item), refill))
        elif hasattr(item, "__dict__"):
            self.track_scalars(item)

    def track_running_values(self) -> None:
        """Tracks small arrays and bounded deques, which a step may read and change in place."""
        arrays = _writable_arrays(self._mutables)
        small = [
            x for x in self._mutables if 0 < (getattr(x, "maxlen", 0) or 0) <= _MAX_RUNNING_ITEMS
        ]
        small += [x for x in arrays if x.size <= _MAX_RUNNING_ITEMS]
        for item in small[:_MAX_RUNNING]:
            self.track_object(item)

    @contextlib.contextmanager
    def containers_put_back(self, saved: SavedPython) -> Iterator[None]:
        """Undoes what is changed meanwhile in containers and NumPy arrays."""
        items = {id(x): x for x in (*self._mutables, *saved.variables)}.values()
        arrays = _writable_arrays(items)
        sizes = itertools.accumulate(x.nbytes for x in arrays)
        with contextlib.ExitStack() as undo:
            for array, total in zip(arrays, sizes, strict=True):
                if total <= _MAX_ARRAY_BYTES:
                    undo.callback(np.copyto, array, array.copy())
            for item in items:
                if type(item) in CONTAINERS:
                    undo.callback(_put_back, item, item.copy())
            yield

    def save(self) -> SavedPython:
        variables = [slot_of(owner, name, _ABSENT) for owner, name in self._slots]
        variables += map(dict.get, self._holders, self._keys, self._defaults)
        others = [accessor.get() for accessor in self._accessors]
        return SavedPython(
            variables, others, (random.getstate(), np.random.get_state(legacy=False))
        )

    def rebound_objects(self, saved: SavedPython) -> list[Any]:
        """The objects that variables have been bound to since the last call."""
        last, self._last = self._last, saved.variables
        changed = compress(saved.variables, map(operator.is_not, saved.variables, last))
        return [value for value in changed if type(value) not in SCALARS]

    def load(self, saved: SavedPython) -> None:
        for (owner, name), value in zip(self._slots, saved.variables, strict=False):
            if value is not _ABSENT and value is not slot_of(owner, name, _ABSENT):
                base: Any = type if issubclass(type(owner), type) else object
                base.__setattr__(owner, name, value)
        variables = saved.variables[len(self._slots) :]
        for holder, key, value in zip(self._holders, self._keys, variables, strict=False):
            if value is _ABSENT:
                holder.pop(key, None)
            elif dict.get(holder, key, _ABSENT) is not value:
                holder[key] = value
        for accessor, value in zip(self._accessors, saved.others, strict=False):
            accessor.set(value)
        random.setstate(saved.generators[0])
        np.random.set_state(saved.generators[1])


def _attribute_accessor(item: Any, name: str) -> _Accessor:
    return _Accessor(functools.partial(getattr, item, name), functools.partial(setattr, item, name))


def _writable_arrays(items: Iterable[Any]) -> list[Any]:
    """Smallest first. Subclasses are left out, since an `np.memmap` is a file."""
    arrays = (x for x in items if type(x) is np.ndarray and x.flags.writeable)
    return sorted(arrays, key=operator.attrgetter("nbytes"))


def _is_short_list(items: Any) -> bool:
    return type(items) is list and 0 < len(items) <= _MAX_SHORT_ITEMS


def _short_list_accessor(short: list[Any]) -> _Accessor:
    def put(items: list[Any]) -> None:
        if len(items) == len(short):
            short[: len(items)] = items

    return _Accessor(lambda: short[:_MAX_SHORT_ITEMS], put)


def _put_back(container: Any, contents: Any) -> None:
    """Refills a container only if it has changed, since another thread may be reading it."""
    pair = container.copy(), contents
    now, then = ([*x, *x.values()] if isinstance(x, dict) else x for x in pair)
    if len(now) != len(then) or any(map(operator.is_not, now, then)):
        _refill(container, contents)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, MutableMapping | set):
        container.update(contents)
    else:
        container.extend(contents)
