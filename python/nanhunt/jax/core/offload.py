"""Moves to host memory what nanhunt would otherwise keep on an accelerator."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import jax

from nanhunt.jax.core import arrays

# This much may stay on the device, since copying each small batch is not worth the time.
SPARE_BYTES = 16 << 20

Ref = Callable[[], Any]


def weak(leaf: Any) -> Ref:
    """A weak reference to a JAX array, and a strong one to anything else."""
    return weakref.ref(leaf) if arrays.is_jax_type(type(leaf)) else lambda: leaf


def abandoned(references: list[Any]) -> set[int]:
    """The ids of the arrays that only nanhunt holds, if together they are worth moving.

    `references` has an array once for each other reference that nanhunt has to it.
    """
    ours, (baseline,) = Counter(map(id, references)), _reference_counts([object()])
    # The baseline includes one list entry. An array that we hold n times has n entries in the list,
    # and n references elsewhere in nanhunt.
    found = {
        id(array): array.nbytes
        for count, array in zip(_reference_counts(references), references, strict=True)
        if count == baseline + 2 * ours[id(array)] - 1 and not array.is_deleted()
    }
    return set(found) if sum(found.values()) > SPARE_BYTES else set()


def _reference_counts(objects: list[Any]) -> list[int]:
    return list(map(sys.getrefcount, objects))


class SavedLeaves(dict[int, Any]):
    """Flat leaves by position. Offloading may replace an array by its `arrays.HostCopy`."""


class SnapshotOffloader:
    """Moves the arrays of snapshots and batches to the host, once only nanhunt holds them."""

    def __init__(self) -> None:
        self._groups: list[tuple[weakref.ref[SavedLeaves], list[int]]] = []

    def add(self, leaves: SavedLeaves) -> None:
        if places := [at for at, leaf in leaves.items() if arrays.is_jax_type(type(leaf))]:
            self._groups.append((weakref.ref(leaves), places))

    def offload(self) -> None:
        self._groups = [group for group in self._groups if group[0]() is not None]
        places = [
            (leaves, at)
            for ref, own in self._groups
            if (leaves := ref()) is not None
            for at in own
            if not isinstance(leaves[at], arrays.HostCopy)
        ]
        saved: dict[int, arrays.HostCopy] = {}
        chosen = abandoned([leaves[at] for leaves, at in places])
        for leaves, at in places if chosen else ():
            if (identity := id(leaves[at])) in chosen:
                saved[identity] = saved.get(identity) or arrays.HostCopy(leaves[at])
                leaves[at] = saved[identity]


class OffloadedResults:
    """Frees the device for a re-run: a step's results move to the host, and later back.

    The program must not have seen them yet, since their arrays are deleted.
    """

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, arrays.HostCopy]] = {}

    def __bool__(self) -> bool:
        return bool(self._saved)

    def add(self, leaves: Iterable[Any]) -> None:
        for leaf in filter(_can_be_made_anew, leaves):
            self._saved[id(leaf)] = leaf, arrays.HostCopy(leaf)
            leaf.delete()

    def put_back(self, trees: list[Any], is_leaf: Any) -> list[Any]:
        """Gives the trees with new arrays. A tree without offloaded leaves keeps its identity."""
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
