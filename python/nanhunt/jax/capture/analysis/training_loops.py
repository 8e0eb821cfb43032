"""Finds the loops that hold a whole training, as in a `scan` over batches."""

from nanhunt.jax.capture.analysis import gradients
from nanhunt.jax.capture.analysis.state import distances, is_differentiated
from nanhunt.jax.core.program import Block, DataFlow, Loop, Op, walk

# The roles of the carries that a training loop updates, by position.
TrainedCarries = dict[int, str]


def find_training(program: Block, flow: DataFlow) -> dict[Loop, TrainedCarries]:
    """The loops that carry parameters from one update to the next."""
    if not any(op.phase == "backward" for op in flow.steps):
        return {}
    loops = [step for step in walk(program) if isinstance(step, Loop)]
    found = {loop: trained for loop in loops if (trained := _trained(loop, flow))}
    inside = {step for loop in found for step in walk(loop.body)}
    later = [op for op in flow.steps if is_differentiated(op) and op not in inside]
    # An inner optimisation, as in meta-learning, is part of the forward pass of its step.
    prepared = flow.ancestors([var for op in later for var in op.inputs])
    return {loop: trained for loop, trained in found.items() if prepared.isdisjoint(loop.outputs)}


def _trained(loop: Loop, flow: DataFlow) -> TrainedCarries:
    ops = {step for step in walk(loop.body) if isinstance(step, Op)}
    made = {
        var for op in ops if op.phase == "backward" and not op.is_residual for var in op.outputs
    }
    read = [var for op in ops if is_differentiated(op) for var in op.inputs] if made else []
    needed = flow.ancestors(read, ops.__contains__)
    parameters = flow.ancestors(read, gradients.only_moves)
    trained = {}
    for at, old in enumerate(loop.body.params[: loop.carries]):
        if old.is_inexact and old in needed:
            new = loop.body.results[at]
            near = distances(flow, new, lambda op: op in ops and op.phase != "backward")
            if old in near and not made.isdisjoint(near) and made.isdisjoint(flow.passed_from(new)):
                trained[at] = "parameter" if old in parameters else "optimizer"
    return trained
