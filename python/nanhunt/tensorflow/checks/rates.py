"""Finds the learning rate of an update, in a graph or among eager ops.

An optimizer says which value is its rate. In a hand-written update it is the last scalar that
multiplies the gradient on its way into a parameter: in `w.assign_sub(lr * clip(grad))` it is `lr`.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.updates import is_optimizer_file
from nanhunt.tensorflow.checks.value_graph import ValueGraph, ValueNode, is_made_in, is_returned_by
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.op_kinds import writes_variable
from nanhunt.tensorflow.core.state_variables import handle_of
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.internals import Tensor

# The names that Keras and `tf_keras` give an optimizer's rate variable.
_VARIABLES = ("learning_rate", "current_learning_rate")
_DIVISIONS = ("RealDiv", "DivNoNan")


class Rate(NamedTuple):
    """A learning rate, as the product of `factors`."""

    factors: tuple[Any, ...]
    # Set for a hand-written update, where the sign depends on how the program wrote it.
    parameter: VariableKey | None = None


class _Scaling(NamedTuple):
    """How a value that is computed from gradients has been scaled."""

    # The latest run of scalar factors, and the number of scalar products so far.
    factors: tuple[Any, ...] = ()
    depth: int = 0
    # Whether the last op was a scalar product, so that another one extends `factors`.
    is_open: bool = False


def _scaling_after(
    kind: str,
    operands: Sequence[Any],
    scalings: Sequence[_Scaling | None],
    is_scalar: Callable[[Any], bool],
) -> _Scaling | None:
    reached = [(x, y) for x, y in zip(operands, scalings, strict=True) if y is not None]
    if not reached:
        return None
    value, scaling = reached[0]
    if kind in _DIVISIONS and scalings[0] is not None:
        return scaling._replace(is_open=False)
    if len(reached) == 1 and (kind == "Mul" or kind in _DIVISIONS):
        factor = operands[0 if scalings[0] is None else 1]
        if is_scalar(factor):
            earlier = scaling.factors if scaling.is_open else ()
            return _Scaling((*earlier, factor), scaling.depth + 1, not is_scalar(value))
    scaled = [entry for entry in reached if entry[1].factors] or reached
    if kind == "Mul":
        # Prefer the tensor: a scalar that is computed from gradients is a clipping factor.
        _, scaling = max(scaled, key=lambda entry: (not is_scalar(entry[0]), entry[1].depth))
    else:
        # Take the least scaled term. In `momentum * (momentum * speed - rate * gradient) - rate *
        # gradient`, that is the last.
        _, scaling = min(scaled, key=lambda entry: entry[1].depth)
    return scaling._replace(is_open=False)


@cache
def _rate_position(kind: str) -> int | None:
    """The position of the rate among the operands of a fused update such as `ApplyAdam`."""
    is_update = kind.removeprefix("Resource").removeprefix("Sparse").startswith("Apply")
    declared = internals.op_definition(kind).input_arg if is_update else ()
    return next((at for at, each in enumerate(declared) if each.name in ("lr", "alpha")), None)


def rate_in(graph: ValueGraph) -> Rate | None:
    """The rate of the graph's first update. Its factors are nodes of the graph."""
    for node in graph.nodes:
        if (position := _rate_position(node.kind)) is not None:
            return Rate((node.operands[position],))
    for node in graph.nodes:
        is_candidate = (
            node.is_scalar and node.expression is not None and not node.expression.is_constant
        )
        if is_candidate and _is_keras_rate(node, graph):
            return Rate((node,))
    return _rate_by_hand(graph)


def _in_optimizer(file: str, function: str) -> bool:
    return is_optimizer_file(file)


def _in_schedule(file: str, function: str) -> bool:
    return function == "learning_rate" and is_optimizer_file(file)


def _is_keras_rate(node: ValueNode, graph: ValueGraph) -> bool:
    if node.kind == "Identity" and (variable := node.operands[0].variable) is not None:
        is_rate = any(part in _VARIABLES for part in graph.keys[variable].name.split("/")[-2:])
        if is_rate and is_made_in(node.op, _in_optimizer) and not is_made_in(node.op, _in_schedule):
            return True
    return is_returned_by(node, _in_schedule)


def _rate_by_hand(graph: ValueGraph) -> Rate | None:
    # A function that only updates is given its gradients.
    gradients = set(graph.gradients or (each for each in graph.arguments if each.has_data))
    scalings: dict[ValueNode, _Scaling | None] = dict.fromkeys(gradients, _Scaling())
    for node in (each for each in graph.nodes if each not in gradients):
        known = [scalings.get(each) for each in node.operands]
        found = _scaling_after(node.kind, node.operands, known, lambda each: each.is_scalar)
        scalings[node] = found
        if found and node.variable is not None and graph.keys[node.variable] in tensors.trained:
            is_plain = found.factors and not is_made_in(node.op, _in_optimizer)
            return Rate(found.factors, graph.keys[node.variable]) if is_plain else None
    return None


class EagerUpdate:
    """Follows eager ops from some gradients to the first write of a parameter."""

    def __init__(self) -> None:
        self._scalings: dict[int | None, _Scaling] = {}

    def add_gradients(self, gradients: Iterable[Tensor]) -> None:
        self._scalings.update((internals.identity_of(each), _Scaling()) for each in gradients)

    def after_op(self, kind: str, arguments: Sequence[Any], results: Any) -> Rate | None:
        """Returns the rate if the op writes a parameter. The rate may have no factors."""
        if (position := _rate_position(kind)) is not None:
            return Rate((arguments[position],))
        operands = [x for each in arguments for x in (each if type(each) is list else [each])]
        scalings = [self._scalings.get(_identity(each)) for each in operands]
        if (scaling := _scaling_after(kind, operands, scalings, _is_number)) is None:
            return None
        if writes_variable(kind):
            if (key := tensors.variable_key(operands[0])) in tensors.trained:
                return Rate(scaling.factors, key)
            results = operands[0]
        for result in results if isinstance(results, list | tuple) else [results]:
            if (identity := _identity(result)) is not None:
                self._scalings[identity] = scaling
        return None


def _identity(item: Any) -> int | None:
    """An op may be given a variable itself, or Python's numbers."""
    item = handle_of(item) if isinstance(item, internals.Variable) else item
    return internals.identity_of(item) if type(item) is internals.EagerTensor else None


def _is_number(item: Any) -> bool:
    return isinstance(item, int | float | np.number) or getattr(item, "shape", None) == ()
