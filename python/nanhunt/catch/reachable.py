"""Finds the objects that a step can reach from its function and arguments.

A search of the whole heap would also find models that have nothing to do with the step.
"""

import argparse
import functools
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from nanhunt.frameworks import Framework, framework_of
from nanhunt.trace.source import is_user_file

SCALARS = (bool, int, float, complex, str, bytes, type(None))
CONTAINERS = (list, set, deque, dict, defaultdict, OrderedDict, Counter)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_MAX_OBJECTS = 20_000
_MAX_DEPTH = 12
# A longer container is taken for data, and only its first items are searched.
MAX_ITEMS = 256
MAX_NESTING = 4


def is_user_module(module: Any) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return is_user_file(file) if file else getattr(module, "__name__", "") == "__main__"


@functools.lru_cache(maxsize=4096)
def _classify(kind: type) -> tuple[bool, Framework | None]:
    """Whether the user wrote the class, and the framework that it derives from."""
    owners = (framework_of(str(base.__module__)) for base in kind.__mro__)
    module = sys.modules.get(str(kind.__module__))
    # A module that was run from a file by `runpy` or `importlib` is not listed.
    written = is_user_module(module) if module else _has_user_methods(kind)
    return written, next(filter(None, owners), None)


def _has_user_methods(kind: type) -> bool:
    functions = (item for item in vars(kind).values() if isinstance(item, types.FunctionType))
    return any(is_user_file(function.__code__.co_filename) for function in functions)


def names_in(code: types.CodeType) -> set[str]:
    inner = (names_in(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return set(code.co_names).union(*inner)


def _layers_in(attributes: dict[str, Any], framework: Framework) -> list[Any]:
    """A model keeps its layers in a private table."""
    tables = (value for value in attributes.values() if isinstance(value, dict))
    members = (member for table in tables for member in list(table.values()) if callable(member))
    kinds: Iterable[tuple[Any, type]] = ((member, type(member)) for member in members)
    return [member for member, kind in kinds if _classify(kind)[1] is framework]


def _attributes(item: Any) -> dict[str, Any]:
    """An object's `vars`, without running any of its code."""
    try:
        attributes = object.__getattribute__(item, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if isinstance(attributes, dict) else {}


def slot_of(owner: Any, name: str, default: Any) -> Any:
    """`getattr`, without running any of the owner's code."""
    if issubclass(type(owner), type):
        return vars(owner).get(name, default)
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # An empty cell raises the second.
        return default


class ReachableObjects:
    def __init__(self, function: Any, arguments: Iterable[Any], state: Iterable[Any]) -> None:
        # Everything but scalars, code and containers, nearest first.
        self.objects: list[Any] = []
        # The variables that the user's code can assign: globals, attributes, items and cells.
        self.variables: list[tuple[dict[Any, Any], Any]] = []
        self.cells: list[tuple[str, types.CellType]] = []
        # Attributes that are not in an instance's dict: a class's, `__slots__`, default arguments.
        self.slots: list[tuple[Any, str]] = []
        self.containers: list[Any] = []
        self.library_cells: list[types.CellType] = []
        # The `vars` of libraries' objects.
        self.library_attributes: list[dict[str, Any]] = []
        self.framework_scores: Counter[Framework] = Counter()
        self._seen: dict[int, Any] = {}
        self._waiting: deque[tuple[Any, int]] = deque()
        self._add([function, *state, *_leaves(arguments)], 0)
        while self._waiting:
            item, depth = self._waiting.popleft()
            if depth < _MAX_DEPTH:
                self._add(self._visit(item), depth + 1)

    def instances(self, kind: Any) -> list[Any]:
        return [item for item in self.objects if issubclass(type(item), kind)]

    def _add(self, items: Iterable[Any], depth: int) -> None:
        for item in items:
            is_new = type(item) not in SCALARS and id(item) not in self._seen
            if is_new and len(self._seen) < _MAX_OBJECTS:
                self._seen[id(item)] = item
                self._waiting.append((item, depth))

    def _visit(self, item: Any) -> Iterable[Any]:
        kind: Any = type(item)
        if kind is types.FunctionType:
            return list(self._visit_function(item))
        if kind is types.MethodType:
            return item.__self__, item.__func__
        if issubclass(kind, functools.partial):
            return item.func, *item.args, *item.keywords.values()
        if issubclass(kind, types.ModuleType):
            self._score(framework_of(_attributes(item).get("__name__", "")), 1)
            return ()
        if issubclass(kind, type):
            return self._visit_class(item)
        if kind in CONTAINERS:
            self.containers.append(item)
        if issubclass(kind, dict):
            keys = list(islice(dict.keys(item), MAX_ITEMS))
            return [*self._track(item, keys), *_attributes(item).values()]
        if kind in (list, set, deque) or issubclass(kind, tuple):
            return list(islice(item, MAX_ITEMS))
        return self._visit_object(item)

    def _visit_function(self, function: types.FunctionType) -> Iterator[Any]:
        is_users = is_user_file(function.__code__.co_filename)
        yield vars(function).get("__wrapped__")
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                yield cell.cell_contents
            except ValueError:
                continue
            if is_users:
                self.cells.append((name, cell))
            else:
                self.library_cells.append(cell)
        if not is_users:
            self._score(framework_of(function.__module__ or ""), 1)
            return
        names = sorted(names_in(function.__code__))
        if function.__defaults__:
            self.slots.append((function, "__defaults__"))
            yield from function.__defaults__
        yield from self._track(function.__kwdefaults__ or {}, function.__kwdefaults__ or ())
        for value in self._track(function.__globals__, names):
            yield value
            if type(value) is types.ModuleType and is_user_module(value):
                yield from self._track(vars(value), names)

    def _visit_class(self, kind: type) -> list[Any]:
        found = []
        for base in (base for base in kind.__mro__ if _classify(base)[0]):
            for name, member in vars(base).items():
                if type(member) in (types.FunctionType, staticmethod, classmethod):
                    found.append(getattr(member, "__func__", member))
                elif not (name.startswith("__") or hasattr(type(member), "__get__")):
                    self.slots.append((base, name))
                    found.append(member)
        return found

    def _visit_slots(self, item: Any) -> list[Any]:
        written = (base for base in type(item).__mro__ if _classify(base)[0])
        members = (member for base in written for member in vars(base).values())
        names = [x.__name__ for x in members if type(x) is types.MemberDescriptorType]
        self.slots += [(item, name) for name in names]
        return [slot_of(item, name, None) for name in names]

    def _visit_object(self, item: Any) -> list[Any]:
        kind: type = type(item)
        self.objects.append(item)
        is_users, framework = _classify(kind)
        attributes = _attributes(item)
        if framework is not None:
            # A model or compiled function is better evidence than a tensor, which may be a
            # loader's.
            self._score(framework, 10_000 if callable(item) else 10)
            # The adapter saves a framework object's private attributes.
            public = [name for name in attributes if is_users and not name.startswith("_")]
            inner = [attributes.get("__wrapped__"), *_layers_in(attributes, framework)]
            return [kind, *inner, *self._track(attributes, public)]
        if is_users or kind in _NAMESPACES:
            return [kind, *self._track(attributes, list(attributes)), *self._visit_slots(item)]
        if str(kind.__module__).partition(".")[0] in sys.stdlib_module_names:
            return [attributes.get("__wrapped__")]
        # A library's object is searched for the model, but its own attributes are not rewound.
        self.library_attributes.append(attributes)
        return list(_leaves(attributes.values()))

    def _track(self, holder: dict[Any, Any], keys: Iterable[Any]) -> list[Any]:
        present = [key for key in keys if dict.__contains__(holder, key)]
        self.variables += [(holder, key) for key in present]
        return [dict.__getitem__(holder, key) for key in present]

    def _score(self, framework: Framework | None, weight: int) -> None:
        if framework is not None:
            self.framework_scores[framework] += weight


def _leaves(items: Iterable[Any], depth: int = 0) -> Iterator[Any]:
    """The items inside nested containers. The containers themselves are then not tracked."""
    for item in islice(items, MAX_ITEMS):
        if not issubclass(type(item), dict | list | tuple):
            yield item
        elif depth < MAX_NESTING:
            yield from _leaves(dict.values(item) if isinstance(item, dict) else item, depth + 1)
