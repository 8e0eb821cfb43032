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


class _Accessor(NamedTuple):
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _nnx_types() -> tuple[type, ...]:
    nnx = sys.modules.get("flax.nnx")
    return () if nnx is None else (nnx.Pytree, nnx.Variable)


class MutableState:
    def __init__(self, reachable: ReachableObjects | None = None) -> None:
        self._nnx_types = _nnx_types()
        self._objects: dict[str, Any] = {}
        # For each nnx object, by identity, itself and those inside it.
        self._members: dict[int, set[int]] = {}
        self._variables: list[Any] = []
        self._accessors: list[_Accessor] = []
        self._sizes: dict[_Accessor, int] = {}
        self._keras_models: list[Any] = []
        if reachable is not None:
            self._keras_models = reachable.instances(getattr(sys.modules.get("keras"), "Model", ()))
            self._find_variables(reachable.instances(self._nnx_types))
            self._find_accessors(_python_accessors(reachable))
            self._accessors += map(_ref_accessor, reachable.instances(jax.Ref))
        # `is_leaf` slows flattening down, so it is None without nnx variables.
        self.is_leaf = self._is_mutable if self._variables else None

    def _is_mutable(self, node: Any) -> bool:
        return isinstance(node, self._nnx_types)

    def _find_variables(self, objects: Iterable[Any]) -> None:
        nnx = sys.modules.get("flax.nnx")
        found: dict[int, Any] = {}
        for item in objects if nnx is not None else ():
            nodes = [node for _, node in nnx.iter_graph(item)]  # type: ignore[union-attr]
            self._members[id(item)] = {id(node) for node in nodes if self._is_mutable(node)}
            found.update((id(node), node) for node in nodes if isinstance(node, self._nnx_types[1]))
        self._variables = list(found.values())

    def _find_accessors(self, candidates: Iterable[_Accessor]) -> None:
        """Keeps, for each array, the outermost variable that holds it."""
        seen: set[int] = set()
        names = UniqueNames()
        for accessor in candidates:
            try:
                leaves = jax.tree.leaves(accessor.get(), is_leaf=self._is_mutable)
            except Exception:
                # An empty cell, or a dict whose keys cannot be sorted.
                continue
            held = {id(leaf) for leaf in leaves if isinstance(leaf, jax.Array)}
            mutable = {id(leaf) for leaf in leaves if self._is_mutable(leaf)}
            if (held | mutable) - seen:
                accessor = accessor._replace(name=names.take(accessor.name))
            if mutable - seen:
                self._objects[accessor.name] = accessor.get()
            if held - seen and len(leaves) <= trees.MAX_ITEMS:
                self._accessors.append(accessor)
                self._sizes[accessor] = len(leaves)
            seen |= held | mutable

    def without_logs(self) -> "MutableState":
        """Drops the containers that have grown: as logs, they would make each step a variant."""
        sizes = self._sizes.items()
        grown = [x for x, size in sizes if len(jax.tree.leaves(x.get(), self._is_mutable)) > size]
        others = copy.copy(self)
        others._accessors = [accessor for accessor in self._accessors if accessor not in grown]
        return others

    def read(self) -> list[Any]:
        return [accessor.get() for accessor in self._accessors] + [
            v.get_raw_value() for v in self._variables
        ]

    def write(self, values: Sequence[Any]) -> None:
        for accessor, value in zip(self._accessors, values, strict=False):
            accessor.set(value)
        for variable, value in zip(self._variables, values[len(self._accessors) :], strict=True):
            variable.set_raw_value(value)

    def names(self) -> list[str]:
        """One for each of the values that `read` gives."""
        kinds = [type(variable).__name__ for variable in self._variables]
        return [accessor.name for accessor in self._accessors] + kinds

    def named(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments, and then the state that is not part of them."""
        roots = {accessor.name: accessor.get() for accessor in self._accessors}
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
    """The models' variables by path, to name the state of a step that calls `train_on_batch`."""
    values, names = {}, UniqueNames()
    for model in models:
        # While `fit` runs, the variables are empty.
        with suppress(Exception):
            optimizers = getattr(getattr(model, "optimizer", None), "variables", ())
            for variable in (*model.variables, *optimizers):
                values[names.take(variable.path)] = variable.value
    return values


def _ref_accessor(ref: Any) -> _Accessor:
    return _Accessor(
        "ref", partial(operator.getitem, ref, ...), partial(operator.setitem, ref, ...)
    )


def _python_accessors(reachable: ReachableObjects) -> Iterator[_Accessor]:
    for name, cell in reachable.cells:
        get = partial(getattr, cell, "cell_contents")
        yield _Accessor(name, get, partial(setattr, cell, "cell_contents"))
    for holder, key in reachable.variables:
        yield _Accessor(str(key), partial(holder.get, key), partial(operator.setitem, holder, key))
