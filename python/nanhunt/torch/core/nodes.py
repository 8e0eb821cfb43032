"""Walks autograd's graph. Reach nodes only through here, or freeing a deep graph may crash."""

from collections.abc import Iterable, Iterator
from typing import Any

_EDGES = "nanhunt.edges"


def nodes_below(starts: Iterable[Any], only_new: bool = False) -> Iterator[Any]:
    """Each node that can be reached from `starts`. `only_new` skips those of earlier walks."""
    waiting, seen = list(starts), {None}
    while waiting:
        node = waiting.pop()
        if node in seen or (only_new and _EDGES in node.metadata):
            continue
        seen.add(node)
        # PyTorch frees the nodes that Python has seen recursively, which overflows the C stack.
        # When a tuple holds the last reference to the next nodes, Python bounds that recursion.
        edges = node.metadata[_EDGES] = node.next_functions
        waiting += (following for following, _ in edges)
        yield node
