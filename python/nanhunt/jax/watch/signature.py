"""The flat inputs and outputs of a watched function: their names, and which of them are state."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from nanhunt.catch.adapter import StepCall
from nanhunt.jax.core.trees import Flat, parse_path


class Subtree(NamedTuple):
    structure: Any
    start: int

    @property
    def positions(self) -> range:
        return range(self.start, self.start + self.structure.num_leaves)

    def children(self) -> list["Subtree"]:
        parts, start = [], self.start
        for child in self.structure.children():
            parts.append(Subtree(child, start))
            start += child.num_leaves
        return parts

    def names(self, root: str) -> list[str]:
        # Rebuilding the tree from placeholders could upset a class that checks its fields.
        try:
            tree = self.structure.unflatten(self.positions)
            paths = [jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(tree)]
        except Exception:
            paths = []
        if len(paths) != len(self.positions):
            paths = [f".{number}" for number in range(len(self.positions))]
        return [".".join((root, *parse_path(f"x{path}")[1:])) for path in paths]


class FlatSignature:
    """The inputs are `(args, kwargs, mutable)`, and the outputs `[result, *mutable, *args]`."""

    def __init__(
        self, inputs: Flat, outputs: Flat, arguments: Sequence[str], mutable: Sequence[str]
    ) -> None:
        self.inputs, self.outputs = inputs[1], outputs[1]
        given = [part for group in Subtree(self.inputs, 0).children() for part in group.children()]
        result, *in_place = Subtree(self.outputs, 0).children()
        self._input_names = _names(given, [*arguments, *mutable])
        self.names = _names([result, *in_place], ["result", *mutable, *arguments])
        # For each output that is state, its position among the inputs.
        self.next_inputs: dict[int, int] = {}
        self._sources: Mapping[int, int] = {}
        self._input_shapes = [getattr(leaf, "shape", ()) for leaf in inputs[0]]
        self._output_shapes = [getattr(leaf, "shape", ()) for leaf in outputs[0]]
        for old, new in zip(given[len(arguments) :], in_place, strict=False):
            self._pair(old, new)
        self._guess(given[: len(arguments)], result)

    def learn(self, sources: Mapping[int, int]) -> None:
        """`sources` says, for inputs of a step, which output of the step before each one is."""
        if sources == self._sources:
            return
        self._sources = sources
        for position, output in sources.items():
            self._feed(output, position)

    def _feed(self, output: int, position: int) -> None:
        if output < len(self.names):
            self.next_inputs[output] = position
            self.names[output] = self._input_names[position]

    def _pair(self, old: Subtree, new: Subtree) -> bool:
        pairs = list(zip(old.positions, new.positions, strict=False))
        alike = all(self._input_shapes[at] == self._output_shapes[out] for at, out in pairs)
        if not (alike and pairs and old.structure == new.structure):
            return False
        for position, output in pairs:
            self._feed(output, position)
        return True

    def _guess(self, arguments: list[Subtree], result: Subtree) -> None:
        """Until a second step shows it, state is the results with an argument's structure."""
        if arguments and self._pair(arguments[0], result):
            return
        waiting = result.children()
        for number, argument in enumerate(arguments):
            # A lone scalar may as well be the loss, unless it comes in the same place.
            is_scalar = [self._input_shapes[at] for at in argument.positions] == [()]
            for part in waiting[:1] if is_scalar and number else waiting:
                if self._pair(argument, part):
                    waiting = waiting[waiting.index(part) + 1 :] + waiting[: waiting.index(part)]
                    break
            else:
                return


def _names(parts: Sequence[Subtree], roots: Sequence[str]) -> list[str]:
    return [name for part, root in zip(parts, roots, strict=False) for name in part.names(root)]


def arguments_of(call: StepCall) -> dict[str, Any]:
    """By name, in the order in which a pytree has them."""
    names = _parameter_names(call.function, len(call.args))
    return dict(zip(names, call.args, strict=True)) | dict(sorted(call.kwargs.items()))


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind < inspect.Parameter.VAR_POSITIONAL]
    return (names + [f"argument{number}" for number in range(len(names), count)])[:count]
