"""Finds the losses and the gradients of a step, which a jaxpr does not mark."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from nanhunt.jax.capture.grouping import MOVES
from nanhunt.jax.capture.state import common_ending, distances, is_differentiated
from nanhunt.jax.capture.translation import Named
from nanhunt.jax.core.program import Fill, Flow, Op, Var

# These leave no equation in the backward pass.
_SUMS = frozenset(("add", "add_any", "sub", "convert_element_type"))
# A smaller constant factor is part of the loss.
_LEAST_SCALE = 16


def is_gradient(flow: Flow, var: Var) -> bool:
    return any(maker.phase == "backward" and not maker.is_factor for maker in flow.makers(var))


def mark_accumulation(flow: Flow) -> None:
    """The program's own sums of gradients, over micro-batches or shards, are gradients too."""
    for op in flow.steps:
        adds = op.phase == "forward" and all(eqn.name == "add" for eqn in op.eqns)
        if not adds or is_differentiated(op) or len(op.inputs) < 2:
            continue
        others = [var for var in op.inputs if not is_gradient(flow, var)]
        # In a loop the other term is the sum so far, which began as a constant.
        if len(others) < len(op.inputs) and all(flow.makers(var) == [op] for var in others):
            starts = (origin for var in others for origin in flow.origins(var))
            if not others or any(getattr(origin, "value", None) == 0 for origin in starts):
                op.phase, op.gradient = "backward", "accumulate"


def find_losses(flow: Flow) -> list[Var]:
    """The scalars from which the outermost backward passes start."""
    active = {op.forward: None for op in flow.steps if op.forward and not op.is_factor}
    read = [var for op in active for var in op.inputs]
    feeding = flow.ancestors(read, lambda op: op.phase == "forward")
    ends = [op for op in active if feeding.isdisjoint(op.outputs)]
    losses = {}
    for op in ends:
        # The function with a custom derivative goes on after its first op.
        last = _last_of_function(flow, op) if op.source.is_handwritten else op
        # Under vmap each member has a loss of its own.
        members = [*takewhile("jvp".__ne__, op.source.transforms)].count("vmap")
        if last.outputs[0].size == 1 or len(last.outputs[0].shape) <= members:
            losses[_total(flow, last.outputs[0])] = op.source.transforms.count("jvp")
    outermost = min(losses.values(), default=0)
    return [loss for loss, depth in losses.items() if depth == outermost and loss not in feeding]


def _last_of_function(flow: Flow, op: Op) -> Op:
    readers = (reader for var in op.outputs for reader in flow.readers(var))
    later = [other for other in readers if other.phase == "forward" and other is not op]
    inside = [other for other in later if other.source.family == op.source.family]
    if inside:
        return _last_of_function(flow, inside[-1])
    return op


def _total(flow: Flow, term: Var) -> Var:
    seen = set()
    while term not in seen:
        seen.add(term)
        for reader in flow.readers(term):
            if _is_sum(reader) and is_differentiated(reader) and reader.outputs[0] not in seen:
                term = reader.outputs[0]
                break
    # A branch may put something else in its place, such as a NaN for a skipped step.
    onward = (var for var in flow.onward(term)[1:] if all(map(is_differentiated, flow.makers(var))))
    return [term, *(var for var in onward if var.size == term.size)][-1]


def find_scaling(flow: Flow, loss: Var) -> tuple[Var, Var] | None:
    """For a loss that is a product with a scale: the loss before that, and the scale."""
    maker = flow.maker.get(loss)
    if maker is None or maker.eqns[-1].name != "mul":
        return None
    computed = [var for var in maker.inputs if any(map(is_differentiated, flow.makers(var)))]
    factors = [*maker.inputs, *(var for var in maker.eqns[-1].inputs if isinstance(var, Fill))]
    for factor in factors:
        for var in flow.ancestors([factor], lambda op: len(op.inputs) == 1 and _is_sum(op)):
            is_scale = abs(var.value) >= _LEAST_SCALE if isinstance(var, Fill) else var.size == 1
            others = [other for other in computed if other is not factor]
            if is_scale and others and not flow.makers(var):
                return others[0], var
    return None


def find_gradients(
    flow: Flow, state: Mapping[Named, Named], before: Sequence[Named], after: Sequence[Named]
) -> dict[Named, Var]:
    """The gradient of each parameter: the one that its update reads, or one that is returned."""
    read = [var for op in flow.steps if is_differentiated(op) for var in op.inputs]
    # An optimizer's state reaches a later forward pass too, but only along with a gradient.
    learned = [var for op in flow.steps if op.phase == "backward" for var in op.outputs]
    updated = flow.spread(learned, lambda op: True)
    used = flow.ancestors(read, lambda op: updated.isdisjoint(op.outputs))
    gradients: dict[Named, Var] = {}
    for old, new in state.items():
        if old.var in used and old.var.is_inexact and new.var is not old.var:
            near = distances(flow, new.var, lambda op: op.phase != "backward")
            # Under pmap and shard_map it is that of one shard.
            shapes = old.var.shape, old.var.shape[1:]
            alike = (var for var in near if var.shape in shapes or var.size != old.var.size)
            found = (var for var in alike if is_gradient(flow, var))
            if (gradient := next(found, None)) is not None:
                gradients[old] = gradient
    known = set(gradients.values())
    waiting = [old for old in before if old.var in used and old.var.is_inexact]
    for new in after:
        if new.var not in known and is_gradient(flow, new.var):
            open_ = [old for old in waiting if old not in gradients]
            if (owner := _owner(flow, new, open_)) is not None:
                gradients[owner] = new.var
                known.add(new.var)
    return {old: gradients[old] for old in before if old in gradients}


def _owner(flow: Flow, gradient: Named, inputs: Sequence[Named]) -> Named | None:
    """By the path, and else by what the ops behind the gradient differentiate."""
    alike = [old for old in inputs if old.var.shape == gradient.var.shape]
    if len(alike) <= 1:
        return alike[0] if alike else None
    near = distances(flow, gradient.var, lambda op: op.forward is None or only_moves(op))
    rules = [flow.maker[var] for var in near if var in flow.maker]
    operands = [var for op in rules if op.forward is not None for var in op.forward.inputs]
    differentiated = flow.ancestors(operands, lambda op: not is_differentiated(op) or _is_sum(op))
    # The gradient of one factor reads the other.
    factors = {origin for op in rules for var in op.inputs for origin in flow.origins(var)}
    return max(
        alike,
        key=lambda old: (
            common_ending(gradient.path, old.path),
            old.var in differentiated,
            old.var not in factors,
        ),
    )


def only_moves(op: Op) -> bool:
    return all(eqn.name in MOVES for eqn in op.eqns)


def _is_sum(op: Op) -> bool:
    return all(eqn.name in _SUMS for eqn in op.eqns)


def last_gradients(flow: Flow) -> list[Var]:
    """What the backward passes end with."""
    made = (op.outputs for op in flow.steps if op.phase == "backward" and not op.is_factor)
    return [
        var
        for outputs in made
        for var in outputs
        if all(reader.phase != "backward" for reader in flow.readers(var))
    ]
