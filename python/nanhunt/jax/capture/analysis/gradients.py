"""Finds the losses and the gradients of a step, which a jaxpr does not mark."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from nanhunt.jax.capture.analysis.grouping import MOVES
from nanhunt.jax.capture.analysis.state import (
    common_ending,
    distances,
    forward_inputs,
    from_backward,
    is_differentiated,
)
from nanhunt.jax.capture.analysis.step_program import NamedVar
from nanhunt.jax.core.program import DataFlow, Fill, Op, Var

# The derivative of these is the identity, so they leave no equation in the backward pass.
_SUMS = frozenset(("add", "add_any", "sub", "convert_element_type"))
# A smaller constant factor is taken for part of the loss, not for a loss scale.
_LEAST_SCALE = 16


def is_gradient(flow: DataFlow, var: Var) -> bool:
    return any(
        producer.phase == "backward" and not producer.is_residual
        for producer in flow.producers(var)
    )


def mark_accumulation(flow: DataFlow) -> None:
    """The program's own sums of gradients, over micro-batches or shards, are gradients too."""
    for op in flow.steps:
        adds = op.phase == "forward" and all(eqn.name == "add" for eqn in op.eqns)
        if not adds or is_differentiated(op) or len(op.inputs) < 2:
            continue
        others = [var for var in op.inputs if not is_gradient(flow, var)]
        # In a loop the other term is the sum so far, which began as a constant.
        if len(others) < len(op.inputs) and all(flow.producers(var) == [op] for var in others):
            starts = (origin for var in others for origin in flow.passed_from(var))
            if not others or any(getattr(origin, "value", None) == 0 for origin in starts):
                op.phase, op.gradient = "backward", "accumulate"


def find_losses(flow: DataFlow) -> list[Var]:
    """The scalars from which the outermost backward passes start."""
    active = {op.forward: None for op in flow.steps if op.forward and not op.is_residual}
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


def _last_of_function(flow: DataFlow, op: Op) -> Op:
    readers = (reader for var in op.outputs for reader in flow.readers(var))
    later = [other for other in readers if other.phase == "forward" and other is not op]
    inside = [other for other in later if other.source.link_key == op.source.link_key]
    if inside:
        return _last_of_function(flow, inside[-1])
    return op


def _total(flow: DataFlow, term: Var) -> Var:
    """Follows a term through the sums that it is part of, to the total loss."""
    seen = set()
    while term not in seen:
        seen.add(term)
        for reader in flow.readers(term):
            if _is_sum(reader) and is_differentiated(reader) and reader.outputs[0] not in seen:
                term = reader.outputs[0]
                break
    # A branch may put something else in its place, such as a NaN for a skipped step.
    onward = (
        var for var in flow.passed_to(term)[1:] if all(map(is_differentiated, flow.producers(var)))
    )
    return [term, *(var for var in onward if var.size == term.size)][-1]


def find_scaling(flow: DataFlow, loss: Var) -> tuple[Var, Var] | None:
    """For a loss that is a product with a scale: the loss before that, and the scale."""
    producer = flow.producer.get(loss)
    if producer is None or producer.eqns[-1].name != "mul":
        return None
    computed = [var for var in producer.inputs if any(map(is_differentiated, flow.producers(var)))]
    factors = [
        *producer.inputs,
        *(var for var in producer.eqns[-1].inputs if isinstance(var, Fill)),
    ]
    for factor in factors:
        for var in flow.ancestors([factor], lambda op: len(op.inputs) == 1 and _is_sum(op)):
            is_scale = abs(var.value) >= _LEAST_SCALE if isinstance(var, Fill) else var.size == 1
            others = [other for other in computed if other is not factor]
            if is_scale and others and not flow.producers(var):
                return others[0], var
    return None


def find_gradients(
    flow: DataFlow,
    state: Mapping[NamedVar, NamedVar],
    before: Sequence[NamedVar],
    after: Sequence[NamedVar],
) -> dict[NamedVar, Var]:
    """The gradient of each parameter: the one that its update reads, or one that is returned."""
    # Optimizer state may reach a later forward pass too, but only through an update.
    updated = from_backward(flow)
    used = flow.ancestors(forward_inputs(flow), lambda op: updated.isdisjoint(op.outputs))
    gradients: dict[NamedVar, Var] = {}
    for old, new in state.items():
        if old.var in used and old.var.is_inexact and new.var is not old.var:
            near = distances(flow, new.var, lambda op: op.phase != "backward")
            # Under pmap and shard_map the gradient has the shape of one shard.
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


def _owner(flow: DataFlow, gradient: NamedVar, inputs: Sequence[NamedVar]) -> NamedVar | None:
    """The input that a returned gradient belongs to: by its path, and else by the data flow."""
    alike = [old for old in inputs if old.var.shape == gradient.var.shape]
    if len(alike) <= 1:
        return alike[0] if alike else None
    near = distances(flow, gradient.var, lambda op: op.forward is None or only_moves(op))
    rules = [flow.producer[var] for var in near if var in flow.producer]
    operands = [var for op in rules if op.forward is not None for var in op.forward.inputs]
    differentiated = flow.ancestors(operands, lambda op: not is_differentiated(op) or _is_sum(op))
    # The gradient of one factor of a product reads the other factor.
    factors = {origin for op in rules for var in op.inputs for origin in flow.passed_from(var)}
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


def last_gradients(flow: DataFlow) -> list[Var]:
    """The results of backward ops that no other backward op reads."""
    made = (op.outputs for op in flow.steps if op.phase == "backward" and not op.is_residual)
    return [
        var
        for outputs in made
        for var in outputs
        if all(reader.phase != "backward" for reader in flow.readers(var))
    ]
