"""Finds a graph's loss from its results, and from what it adds to its metrics.

Keras returns a mean over the epoch, not the step's loss. But its graph holds `total += loss * n`
and `count += n`, which can be solved. If a call takes `count` from 64 to 96 and `total` from 40 to
56, then n is 32 and the loss is 16 / 32.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from nanhunt.tensorflow.capture.updates import scales_loss
from nanhunt.tensorflow.checks.expressions import ARITHMETIC, PASSING, CallValue, Expression
from nanhunt.tensorflow.checks.value_graph import ValueGraph, ValueNode, is_made_in, is_returned_by

_SUMS = ("Add", "AddV2", "AddN")
_INVERSES: dict[str, Callable[..., Any]] = {
    "Mul": operator.truediv,
    "Neg": operator.neg,
    "Sqrt": np.square,
    "Exp": np.log,
}
# One sweep each to solve for the count, the loss, and what is computed from the loss.
_SWEEPS = 3
# An increase of a total is trusted only if it is at least this many ulps of the total.
_LEAST_GAIN = 16

Known = dict[ValueNode, Expression]


def loss_expression(graph: ValueGraph, tests_finiteness: bool) -> Expression | None:
    """The sum of all targets that the graph differentiates, without any loss scale."""
    known = _solve(graph)
    targets = [_unscaled(x, graph, tests_finiteness) for x in dict.fromkeys(graph.targets)]
    targets = targets or _keras_losses(known)
    if not targets or all(each in known for each in targets):
        return _sum(targets, known)
    # The sum of the targets may be known even if they are not, as with several replicas.
    addends = _addends(targets)
    for node in known:
        if node.kind in _SUMS and node.has_data and _addends([node]) == addends:
            return known[node]
    # A penalty on the weights is often left out of what a step reports.
    reported = [each for each in _addends(targets, known).elements() if each.has_data]
    return _sum(reported, known) if all(each in known for each in reported) else None


def _sum(nodes: list[ValueNode], known: Known) -> Expression | None:
    return Expression(ARITHMETIC["AddN"], *(known[each] for each in nodes)) if nodes else None


def _solve(graph: ValueGraph) -> Known:
    known = {x: x.expression for x in (*graph.arguments, *graph.nodes) if x.expression is not None}
    for position, node in graph.variables.items():
        if node.is_scalar and node is not graph.arguments[position]:
            known[node] = CallValue("after", position)
    known.update((x, CallValue("result", at)) for at, x in enumerate(graph.results) if x.is_scalar)
    scalars = [node for node in graph.nodes if node.is_scalar]
    for _ in range(_SWEEPS):
        for node in reversed(scalars):
            if node in known:
                _solve_for_operand(node, known)
        _share_reductions(scalars, known)
        for node in scalars:
            if node.function and node not in known and all(x in known for x in node.operands):
                known[node] = Expression(node.function, *(known[x] for x in node.operands))
    return known


def _solve_for_operand(node: ValueNode, known: Known) -> None:
    """If only one operand of a known node is unknown, inverts the op to get it."""
    is_float = node.tensor is not None and node.tensor.dtype.is_floating
    is_passing = node.kind in PASSING or (node.kind == "Cast" and is_float)
    operands = node.operands[:1] if is_passing else node.operands
    unknown = [each for each in operands if each not in known]
    if len(unknown) != 1 or not unknown[0].is_scalar:
        return
    others = [known[each] for each in operands if each is not unknown[0]]
    if is_passing or (node.kind in _SUMS and not others):
        known[unknown[0]] = known[node]
    elif inverse := _inverse(node.kind, is_first=unknown[0] is operands[0]):
        known[unknown[0]] = Expression(inverse, known[node], *others)


def _share_reductions(scalars: list[ValueNode], known: Known) -> None:
    """A step may differentiate the sum of its samples' losses, and report their mean."""
    sums: Known = {}
    reductions = [(node, count) for node in scalars if (count := _divisor(node))]
    for node, count in reductions:
        if node in known:
            sums[node.operands[0]] = Expression(partial(operator.mul, count), known[node])
    for node, count in reductions:
        if node not in known and (total := sums.get(node.operands[0])):
            known[node] = Expression(partial(operator.mul, 1 / count), total)


def _divisor(node: ValueNode) -> int | None:
    """What a reduction over a whole tensor divides by: its size for a mean, and 1 for a sum."""
    if node.kind == "Mean" and node.op is not None:
        return node.op.inputs[0].shape.num_elements()
    return 1 if node.kind == "Sum" else None


def _inverse(kind: str, is_first: bool) -> Callable[..., Any] | None:
    if kind in ("RealDiv", "DivNoNan"):
        return operator.mul if is_first else None
    return _gain if kind in _SUMS else _INVERSES.get(kind)


def _gain(total: Any, *others: Any) -> Any:
    earlier = sum(others)
    gain = total - earlier
    return gain if earlier == 0 or abs(gain) >= _LEAST_GAIN * abs(np.spacing(total)) else math.nan


def _unscaled(target: ValueNode, graph: ValueGraph, tests_finiteness: bool) -> ValueNode:
    """Strips a loss scale from the target.

    That is a factor that an optimizer applies, or one that varies in a graph which tests its
    gradients or returns the loss without the factor.
    """
    node = _source(target)
    losses = [each for each in node.operands if each.expression is None]
    if node.kind != "Mul" or len(losses) != 1:
        return target
    is_scaled = is_made_in(node.op, scales_loss)
    (scale,) = (each.expression for each in node.operands if each.expression is not None)
    is_beside = tests_finiteness or _source(losses[0]) in map(_source, graph.results)
    return losses[0] if is_scaled or (is_beside and not scale.is_constant) else target


def _source(node: ValueNode) -> ValueNode:
    while node.kind in ("Identity", "Choice"):
        node = node.operands[0]
    return node


def _keras_losses(known: Known) -> list[ValueNode]:
    """The results of `compute_loss`, for a graph whose targets were not annotated."""
    candidates = (node for node in known if node.has_data and node.is_scalar)
    return [x for x in candidates if is_returned_by(x, lambda _, name: name == "compute_loss")]


def _addends(nodes: Iterable[ValueNode], whole: Known | None = None) -> Counter[ValueNode]:
    found: Counter[ValueNode] = Counter()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node.kind in (*_SUMS, "Identity") and node.is_scalar and node not in (whole or ()):
            waiting += node.operands
        else:
            found[node] += 1
    return found
