"""Spares most steps the flattening of their state, which takes a millisecond for a large model."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from nanhunt.catch.adapter import Call
from nanhunt.jax.checks import loss_first
from nanhunt.jax.signature import Part, Signature


def _items(result: Any) -> Sequence[Any]:
    return result if type(result) is tuple else (result,)


class Shortcut:
    """For a loop that hands whole items of each result on to the next call, as arguments."""

    def __init__(
        self, signature: Signature, call: Call, result: Any, sources: dict[int, int]
    ) -> None:
        """`call` was given `result`, and `sources` says which of the leaves are the same."""
        self.sources = sources
        arguments = Part(signature.inputs, 0).children()[0].children()
        whole = Part(signature.outputs, 0).children()[0]
        items = whole.children() if type(result) is tuple else [whole]
        self._counts = len(arguments), len(items)
        self._pairs = [
            (at, number)
            for at, argument in enumerate(call.args)
            for number, item in enumerate(_items(result))
            if argument is item and _is_threaded(arguments[at], items[number], sources)
        ]
        self._arguments = dict(enumerate(arguments))
        self._items = dict(enumerate(items))
        for at, number in self._pairs:
            self._arguments.pop(at, None)
            self._items.pop(number, None)
        loose = (at for part in self._arguments.values() for at in part.positions)
        self.is_usable = not call.kwargs and sources.keys().isdisjoint(loose)
        returned = {at for part in self._items.values() for at in part.positions}
        floats = [at for at in signature.inexact if at in returned]
        # The results to check at each step, if all of them are real scalars.
        self.scalars = (
            loss_first(floats, signature.names) if signature.scalars >= set(floats) else []
        )

    def other_inputs(self, call: Call, result: Any) -> dict[int, Any] | None:
        """The leaves that are not state, by position. None if the call is of another form."""
        args, items = call.args, _items(result)
        if call.kwargs or (len(args), len(items)) != self._counts:
            return None
        for at, number in self._pairs:
            if args[at] is not items[number]:
                return None
        return _leaves(args, self._arguments)

    def other_outputs(self, result: Any) -> dict[int, Any] | None:
        items = _items(result)
        return _leaves(items, self._items) if len(items) == self._counts[1] else None


def _is_threaded(argument: Part, item: Part, sources: Mapping[int, int]) -> bool:
    """False if the program has put something else into the container."""
    return [sources.get(at) for at in argument.positions] == list(item.positions)


def _leaves(trees: Sequence[Any], parts: Mapping[int, Part]) -> dict[int, Any] | None:
    found: dict[int, Any] = {}
    for number, (expected, start) in parts.items():
        leaves, structure = jax.tree_util.default_registry.flatten(trees[number])
        if structure != expected:
            return None
        found.update(enumerate(leaves, start))
    return found
