"""State that a step changes in place: nnx variables, refs, and Python variables with pytrees."""

import copy
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax

from nanhunt.catch.reachable import ReachableObjects
from nanhunt.jax.core import trees
from nanhunt.trace.names import UniqueNames


class _Slot(NamedTuple):
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _nnx_types() -> tuple[type, ...]:
    nnx = sys.modules.get("flax.nnx")
    return () if nnx is None else (nnx.Pytree, nnx.Variable)


class Slots:
    def __init__(self, reachable: ReachableObjects | None = None) -> None:
        self._mutable = _nnx_types()
        self._objects: dict[str, Any] = {}
        # For each nnx object, by identity, itself and those inside it.
        self._members: dict[int, set[int]] = {}
        self._variables: list[Any] = []
        self._slots: list[_Slot] = []
        self._sizes: dict[_Slot, int] = {}
        self._keras_models: list[Any] = []
        if reachable is not None:
            self._keras_models = reachable.instances(getattr(sys.modules.get("keras"), "Model", ()))
            self._find_variables(reachable.instances(self._mutable))
            self._find_slots(_python_slots(reachable))
            self._slots += map(_ref_slot, reachable.instances(jax.Ref))
        # A test for each node slows flattening down, so there is none without need.
        self.is_leaf = self._is_mutable if self._variables else None

    def _is_mutable(self, node: Any) -> bool:
        return isinstance(node, self._mutable)

    def _find_variables(self, objects: Iterable[Any]) -> None:
        nnx = sys.modules.get("flax.nnx")
        found: dict[int, Any] = {}
        for item in objects if nnx is not None else ():
            nodes = [node for _, node in nnx.iter_graph(item)]  # type: ignore[union-attr]
            self._members[id(item)] = {id(node) for node in nodes if self._is_mutable(node)}
            found.update((id(node), node) for node in nodes if isinstance(node, self._mutable[1]))
        self._variables = list(found.values())

    def _find_slots(self, candidates: Iterable[_Slot]) -> None:
        """The outermost variable that holds each array."""
        seen: set[int] = set()
        names = UniqueNames()
        for slot in candidates:
            try:
                leaves = jax.tree.leaves(slot.get(), is_leaf=self._is_mutable)
            except Exception:
                # An empty cell, or a dict whose keys cannot be sorted.
                continue
            held = {id(leaf) for leaf in leaves if isinstance(leaf, jax.Array)}
            mutable = {id(leaf) for leaf in leaves if self._is_mutable(leaf)}
            if (held | mutable) - seen:
                slot = slot._replace(name=names.take(slot.name))
            if mutable - seen:
                self._objects[slot.name] = slot.get()
            if held - seen and len(leaves) <= trees.MAX_ITEMS:
                self._slots.append(slot)
                self._sizes[slot] = len(leaves)
            seen |= held | mutable

    def without_logs(self) -> "Slots":
        """A container that grows is a log, and would give each step a form of its own."""
        sizes = self._sizes.items()
        grown = [x for x, size in sizes if len(jax.tree.leaves(x.get(), self._is_mutable)) > size]
        others = copy.copy(self)
        others._slots = [slot for slot in self._slots if slot not in grown]
        return others

    def read(self) -> list[Any]:
        return [slot.get() for slot in self._slots] + [v.get_raw_value() for v in self._variables]

    def write(self, values: Sequence[Any]) -> None:
        for slot, value in zip(self._slots, values, strict=False):
            slot.set(value)
        for variable, value in zip(self._variables, values[len(self._slots) :], strict=True):
            variable.set_raw_value(value)

    def names(self) -> list[str]:
        """One for each of the values that `read` gives."""
        kinds = [type(variable).__name__ for variable in self._variables]
        return [slot.name for slot in self._slots] + kinds

    def named(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments, and then the state that is not part of them."""
        roots = {slot.name: slot.get() for slot in self._slots}
        covered = self._members_of(list(arguments.values())) if self._objects else set()
        for name, value in self._objects.items():
            if not (members := self._members_of(value)) <= covered:
                roots[name] = value
                covered |= members
        roots |= _keras_variables(self._keras_models)
        names = UniqueNames()
        return {names.take(name): value for name, value in (*arguments.items(), *roots.items())}

    def _members_of(self, tree: Any) -> set[int]:
        leaves = filter(self._is_mutable, jax.tree.leaves(tree, self._is_mutable))
        return set().union(*(self._members.get(id(leaf), [id(leaf)]) for leaf in leaves))


def _keras_variables(models: Iterable[Any]) -> dict[str, Any]:
    """They name the state of a step that calls `train_on_batch`."""
    values, names = {}, UniqueNames()
    for model in models:
        # While `fit` runs, the variables are empty.
        with suppress(Exception):
            optimizers = getattr(getattr(model, "optimizer", None), "variables", ())
            for variable in (*model.variables, *optimizers):
                values[names.take(variable.path)] = variable.value
    return values


def _ref_slot(ref: Any) -> _Slot:
    return _Slot("ref", partial(operator.getitem, ref, ...), partial(operator.setitem, ref, ...))


def _python_slots(reachable: ReachableObjects) -> Iterator[_Slot]:
    for name, cell in reachable.cells:
        get = partial(getattr, cell, "cell_contents")
        yield _Slot(name, get, partial(setattr, cell, "cell_contents"))
    for holder, key in reachable.variables:
        yield _Slot(str(key), partial(holder.get, key), partial(operator.setitem, holder, key))
