"""Finds a graph's own loss from its results, and from what it adds to its metrics.

Keras returns a mean over the epoch. But its graph holds `total += loss * n` and `count += n`, and
these can be solved: n is what `count` gained, and the loss is what `total` gained, divided by n.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from nanhunt.tensorflow.capture.updates import scales_loss
from nanhunt.tensorflow.checks.formulas import ARITHMETIC, PASSING, Formula, Given
from nanhunt.tensorflow.checks.terms import Flow, Term, is_made_in, is_returned_by

_SUMS = ("Add", "AddV2", "AddN")
_INVERSES: dict[str, Callable[..., Any]] = {
    "Mul": operator.truediv,
    "Neg": operator.neg,
    "Sqrt": np.square,
    "Exp": np.log,
}
# The count, the total, and what is computed from the loss.
_SWEEPS = 3
# A gain must be so many times the rounding of its total.
_LEAST_GAIN = 16

Known = dict[Term, Formula]


def loss_formula(flow: Flow, tests_finiteness: bool) -> Formula | None:
    """The sum of all that the graph differentiates, from before any loss scale."""
    known = _solve(flow)
    targets = [_unscaled(x, flow, tests_finiteness) for x in dict.fromkeys(flow.targets)]
    targets = targets or _keras_losses(known)
    if not targets or all(each in known for each in targets):
        return _sum(targets, known)
    # As where the replicas' losses are added up.
    addends = _addends(targets)
    for term in known:
        if term.kind in _SUMS and term.has_data and _addends([term]) == addends:
            return known[term]
    # A penalty on the weights is often left out of what a step reports.
    reported = [each for each in _addends(targets, known).elements() if each.has_data]
    return _sum(reported, known) if all(each in known for each in reported) else None


def _sum(terms: list[Term], known: Known) -> Formula | None:
    return Formula(ARITHMETIC["AddN"], *(known[each] for each in terms)) if terms else None


def _solve(flow: Flow) -> Known:
    known = {x: x.formula for x in (*flow.arguments, *flow.terms) if x.formula is not None}
    for position, term in flow.variables.items():
        if term.is_scalar and term is not flow.arguments[position]:
            known[term] = Given("after", position)
    known.update((x, Given("result", at)) for at, x in enumerate(flow.results) if x.is_scalar)
    scalars = [term for term in flow.terms if term.is_scalar]
    for _ in range(_SWEEPS):
        for term in reversed(scalars):
            if term in known:
                _solve_for_operand(term, known)
        _share_reductions(scalars, known)
        for term in scalars:
            if term.function and term not in known and all(x in known for x in term.operands):
                known[term] = Formula(term.function, *(known[x] for x in term.operands))
    return known


def _solve_for_operand(term: Term, known: Known) -> None:
    is_float = term.tensor is not None and term.tensor.dtype.is_floating
    is_passing = term.kind in PASSING or (term.kind == "Cast" and is_float)
    operands = term.operands[:1] if is_passing else term.operands
    unknown = [each for each in operands if each not in known]
    if len(unknown) != 1 or not unknown[0].is_scalar:
        return
    others = [known[each] for each in operands if each is not unknown[0]]
    if is_passing or (term.kind in _SUMS and not others):
        known[unknown[0]] = known[term]
    elif inverse := _inverse(term.kind, is_first=unknown[0] is operands[0]):
        known[unknown[0]] = Formula(inverse, known[term], *others)


def _share_reductions(scalars: list[Term], known: Known) -> None:
    """A step may differentiate the sum of its samples' losses, and report their mean."""
    sums: Known = {}
    reductions = [(term, count) for term in scalars if (count := _divisor(term))]
    for term, count in reductions:
        if term in known:
            sums[term.operands[0]] = Formula(partial(operator.mul, count), known[term])
    for term, count in reductions:
        if term not in known and (total := sums.get(term.operands[0])):
            known[term] = Formula(partial(operator.mul, 1 / count), total)


def _divisor(term: Term) -> int | None:
    """Of a sum or a mean over a whole tensor."""
    if term.kind == "Mean" and term.op is not None:
        return term.op.inputs[0].shape.num_elements()
    return 1 if term.kind == "Sum" else None


def _inverse(kind: str, is_first: bool) -> Callable[..., Any] | None:
    if kind in ("RealDiv", "DivNoNan"):
        return operator.mul if is_first else None
    return _gain if kind in _SUMS else _INVERSES.get(kind)


def _gain(total: Any, *others: Any) -> Any:
    earlier = sum(others)
    gain = total - earlier
    return gain if earlier == 0 or abs(gain) >= _LEAST_GAIN * abs(np.spacing(total)) else math.nan


def _unscaled(target: Term, flow: Flow, tests_finiteness: bool) -> Term:
    """A loss scale is an optimizer's; or a changing factor, in a graph that tests its gradients
    or returns the loss without it.
    """
    term = _source(target)
    losses = [each for each in term.operands if each.formula is None]
    if term.kind != "Mul" or len(losses) != 1:
        return target
    is_scaled = is_made_in(term.op, scales_loss)
    (scale,) = (each.formula for each in term.operands if each.formula is not None)
    is_beside = tests_finiteness or _source(losses[0]) in map(_source, flow.results)
    return losses[0] if is_scaled or (is_beside and not scale.is_constant) else target


def _source(term: Term) -> Term:
    while term.kind in ("Identity", "Choice"):
        term = term.operands[0]
    return term


def _keras_losses(known: Known) -> list[Term]:
    """A graph that was traced before the hooks existed has no notes of its targets."""
    candidates = (term for term in known if term.has_data and term.is_scalar)
    return [x for x in candidates if is_returned_by(x, lambda _, name: name == "compute_loss")]


def _addends(terms: Iterable[Term], whole: Known | None = None) -> Counter[Term]:
    found: Counter[Term] = Counter()
    waiting = list(terms)
    while waiting:
        term = waiting.pop()
        if term.kind in (*_SUMS, "Identity") and term.is_scalar and term not in (whole or ()):
            waiting += term.operands
        else:
            found[term] += 1
    return found
