"""Walks autograd's graph. Every node that nanhunt touches has to pass through here."""

from collections.abc import Iterable, Iterator
from typing import Any

_EDGES = "nanhunt.edges"


def nodes_below(starts: Iterable[Any], only_new: bool = False) -> Iterator[Any]:
    """Each node that can be reached from `starts`, or each that no earlier walk has met."""
    waiting, seen = list(starts), {None}
    while waiting:
        node = waiting.pop()
        if node in seen or (only_new and _EDGES in node.metadata):
            continue
        seen.add(node)
        # PyTorch frees nodes that Python has seen by recursion, which overflows the stack. If a
        # tuple holds the last reference to the next ones, Python's own bound on nesting applies.
        edges = node.metadata[_EDGES] = node.next_functions
        waiting += (following for following, _ in edges)
        yield node
