"""Moves to host memory what nanhunt would otherwise keep on an accelerator."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import jax

from nanhunt.jax.core import arrays

# So much may stay, since a copy of each small batch would cost more than it saves.
SPARE_BYTES = 16 << 20

Ref = Callable[[], Any]


def weak(leaf: Any) -> Ref:
    """It gives None for an array that the program has let go of."""
    return weakref.ref(leaf) if arrays.is_jax_type(type(leaf)) else lambda: leaf


def abandoned(references: list[Any]) -> set[int]:
    """The ids of the arrays that only nanhunt holds, if together they are worth moving.

    `references` has an array once for each other reference that nanhunt has to it.
    """
    ours, (baseline,) = Counter(map(id, references)), _reference_counts([object()])
    # The baseline counts the list's reference, which each of ours also has.
    found = {
        id(array): array.nbytes
        for count, array in zip(_reference_counts(references), references, strict=True)
        if count == baseline + 2 * ours[id(array)] - 1 and not array.is_deleted()
    }
    return set(found) if sum(found.values()) > SPARE_BYTES else set()


def _reference_counts(objects: list[Any]) -> list[int]:
    return list(map(sys.getrefcount, objects))


class Leaves(dict[int, Any]):
    """By position. An array may turn into an `arrays.Saved` at any time."""


class Kept:
    """The snapshots and batches that the watcher still has."""

    def __init__(self) -> None:
        self._groups: list[tuple[weakref.ref[Leaves], list[int]]] = []

    def add(self, leaves: Leaves) -> None:
        if places := [at for at, leaf in leaves.items() if arrays.is_jax_type(type(leaf))]:
            self._groups.append((weakref.ref(leaves), places))

    def offload(self) -> None:
        self._groups = [group for group in self._groups if group[0]() is not None]
        places = [
            (leaves, at)
            for ref, own in self._groups
            if (leaves := ref()) is not None
            for at in own
            if not isinstance(leaves[at], arrays.Saved)
        ]
        saved: dict[int, arrays.Saved] = {}
        chosen = abandoned([leaves[at] for leaves, at in places])
        for leaves, at in places if chosen else ():
            if (identity := id(leaves[at])) in chosen:
                saved[identity] = saved.get(identity) or arrays.Saved(leaves[at])
                leaves[at] = saved[identity]


class Parked:
    """Results that wait in host memory while earlier steps run again, and are then made anew.

    The program must not have seen them yet, since their arrays are deleted.
    """

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, arrays.Saved]] = {}

    def __bool__(self) -> bool:
        return bool(self._saved)

    def add(self, leaves: Iterable[Any]) -> None:
        for leaf in filter(_can_be_made_anew, leaves):
            self._saved[id(leaf)] = leaf, arrays.Saved(leaf)
            leaf.delete()

    def put_back(self, trees: list[Any], is_leaf: Any) -> list[Any]:
        """A tree that has none of them stays the object that it is."""
        saved, self._saved = self._saved, {}
        wanted = saved.keys() & map(id, jax.tree.leaves(trees, is_leaf))
        made = {identity: saved[identity][1].restored() for identity in wanted}
        return [
            tree
            if wanted.isdisjoint(map(id, jax.tree.leaves(tree, is_leaf)))
            else jax.tree.map(lambda leaf: made.get(id(leaf), leaf), tree, is_leaf=is_leaf)
            for tree in trees
        ]


def _can_be_made_anew(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array) or arrays.is_key_type(leaf.dtype) or leaf.is_deleted():
        return False
    layout = leaf.format.layout
    is_row_major = layout is None or tuple(layout.major_to_minor) == tuple(range(leaf.ndim))
    return leaf.ndim > 0 and is_row_major and not leaf.weak_type
