"""What each output of a step means for the training. It goes by the data flow, never by names."""

from functools import cached_property

from nanhunt.jax.capture import gradients
from nanhunt.jax.capture.grouping import MOVES
from nanhunt.jax.capture.loops import Trained, find_training
from nanhunt.jax.capture.outline import Outline, Output
from nanhunt.jax.capture.state import is_differentiated
from nanhunt.jax.capture.translation import Translation
from nanhunt.jax.core.program import Fill, Loop, Op, Var
from nanhunt.step.rule import spoils_state
from nanhunt.trace.counts import Counts
from nanhunt.trace.dtypes import DType

# The roles of state that the training depends on. Any other state is a `metric`, or a
# `placeholder`, as are results that are only passed through.
STATE = ("parameter", "optimizer", "buffer")
_AVERAGES = frozenset((*MOVES, "reduce_sum", "add", "mul", "div", "convert_element_type"))


def fault_kind(role: str, before: Counts | None, after: Counts, is_mask: bool) -> str | None:
    """The kind of symptom that an output is, if any."""
    if not after.bad or role == "placeholder":
        return None
    if role in ("loss", "gradient"):
        return role
    was_there = before is not None and after.nan <= before.nan and after.inf <= before.inf
    if was_there and role in ("buffer", "metric"):
        return None
    if role in STATE:
        role = "buffer" if is_mask and role != "parameter" else role
        return "state" if spoils_state(role, before, after, not is_mask) else None
    return None if is_mask else "fetched" if role == "fetched" else "returned"


class Roles:
    def __init__(self, step: Translation, outline: Outline) -> None:
        self._step, self._outline = step, outline
        self._flow = flow = outline.flow
        self.trains = outline.has_gradients or any(op.phase == "optimizer" for op in flow.steps)
        scalings = {loss: gradients.find_scaling(flow, loss) for loss in outline.losses}
        self.unscaled = {loss: found[0] for loss, found in scalings.items() if found}
        self.scale = next((found[1] for found in scalings.values() if found), None)
        self._gradients = [output.var for output in outline.outputs if output.role == "gradient"]
        # All that is computed from gradients.
        sources = ("backward",) if outline.has_gradients else ("optimizer",)
        made = [op for op in flow.steps if op.phase in sources and not op.is_factor]
        self.learned = flow.spread([var for op in made for var in op.outputs], lambda op: True)
        self._read = [var for op in flow.steps if is_differentiated(op) for var in op.inputs]
        state = {x.var: x.partner for x in outline.outputs if x.partner is not None}
        updated = [new for new, old in state.items() if old in outline.parameters]
        self._needed = flow.ancestors([*(outline.losses or self._read), *updated], lambda op: True)
        self._copies = flow.spread(updated, lambda op: True)
        self._state = {new: self._state_role(new, old) for new, old in state.items()}
        # What an update changes, with the earlier versions. A counter may go on without one.
        self.trained = {
            new: state[new]
            for new, role in self._state.items()
            if role == "parameter" or (role == "optimizer" and new.shape and new.is_inexact)
        }
        self.trained_inputs = outline.parameters.union(self.trained.values())
        # The loss as it is returned: averaged, cast or unscaled.
        self.losses = flow.spread([*outline.losses, *self.unscaled.values()], self._averages)

    @property
    def is_guarded(self) -> bool:
        """Whether the step asks a question of its gradients or its loss."""
        asked = self.learned | self._flow.spread(list(self.losses), lambda op: True)
        return any(var.dtype is DType.BOOL and var.size == 1 for var in asked)

    @cached_property
    def loops(self) -> dict[Loop, Trained]:
        """Those that hold a whole training."""
        return find_training(self._step.program, self._flow)

    def of(self, output: Output) -> str:
        if output.partner is not None:
            return self._state[output.var]
        if output.role in ("returned", "fetched") and not self._outline.is_unseen(output):
            moved = self._flow.ancestors([output.var], gradients.only_moves)
            if all(gradients.only_moves(op) for var in moved for op in self._flow.makers(var)):
                return "placeholder"
        return output.role

    def is_gradient_norm(self, var: Var) -> bool:
        maker = self._flow.maker.get(var)
        if var.size > 1 or maker is None or maker.eqns[-1].name != "sqrt" or not self._gradients:
            return False
        behind = self._flow.ancestors([var], lambda op: op.phase != "backward")
        leaves = behind.intersection(self._step.leaves) - {self.scale}
        return behind.issuperset(self._gradients) and not leaves

    def _averages(self, op: Op) -> bool:
        terms = [var for var in op.inputs if var is not self.scale and not isinstance(var, Fill)]
        is_plain = all(eqn.name in _AVERAGES for eqn in op.eqns)
        return is_plain and op.phase != "backward" and len(terms) == 1

    def _state_role(self, new: Var, old: Var) -> str:
        flow, declared = self._flow, self._outline.declared.get(old)
        if old in self._outline.parameters:
            return "parameter"
        if self._step.has_opaque_calls and not self.trains:
            return "buffer"
        if declared == "metric" or not self.trains:
            return "metric"
        if not flow.readers(old):
            return "placeholder"
        is_sum = bool(new.shape) and new not in self._copies
        if new in self.learned and old is not self.scale and (old in self._needed or is_sum):
            return "optimizer"
        if old in self._needed or declared:
            return "buffer"
        # The statistics of a normalisation are read only once the training is over.
        behind = flow.ancestors(
            [new], lambda op: op.outputs[0].is_inexact and op.phase == "forward"
        )
        is_statistic = any(is_differentiated(op) for var in behind for op in flow.makers(var))
        return "buffer" if is_sum and is_statistic else "metric"
