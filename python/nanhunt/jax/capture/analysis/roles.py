"""What each output of a step means for the training. It goes by the data flow, never by names."""

from functools import cached_property

from nanhunt.jax.capture.analysis import gradients
from nanhunt.jax.capture.analysis.grouping import MOVES
from nanhunt.jax.capture.analysis.interface import StepInterface, StepOutput
from nanhunt.jax.capture.analysis.state import forward_inputs, is_differentiated
from nanhunt.jax.capture.analysis.step_program import StepProgram
from nanhunt.jax.capture.analysis.training_loops import TrainedCarries, find_training
from nanhunt.jax.core.program import Fill, Loop, Op, Var
from nanhunt.step.rule import spoils_state
from nanhunt.trace.counts import Counts
from nanhunt.trace.dtypes import DType

# The roles of state that the training depends on. Other state is a `metric`. State and results that
# are only passed through are a `placeholder`.
STATE = ("parameter", "optimizer", "buffer")
_AVERAGES = frozenset((*MOVES, "reduce_sum", "add", "mul", "div"))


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


class OutputRoles:
    def __init__(self, step: StepProgram, interface: StepInterface) -> None:
        self._step, self._interface = step, interface
        self._flow = flow = interface.flow
        self.trains = interface.has_gradients or any(op.phase == "optimizer" for op in flow.steps)
        scalings = {loss: gradients.find_scaling(flow, loss) for loss in interface.losses}
        self.unscaled = {loss: found[0] for loss, found in scalings.items() if found}
        self.scale = next((found[1] for found in scalings.values() if found), None)
        self._gradients = [output.var for output in interface.outputs if output.role == "gradient"]
        # All that is computed from gradients.
        sources = ("backward",) if interface.has_gradients else ("optimizer",)
        made = [op for op in flow.steps if op.phase in sources and not op.is_residual]
        self.from_gradients = flow.descendants([var for op in made for var in op.outputs])
        state = {x.var: x.previous for x in interface.outputs if x.previous is not None}
        updated = [new for new, old in state.items() if old in interface.parameters]
        self._needed = flow.ancestors([*(interface.losses or forward_inputs(flow)), *updated])
        self._copies = flow.descendants(updated)
        self._state = {new: self._state_role(new, old) for new, old in state.items()}
        # The state that an update changes, as {new: old}. Counters also change on a skip.
        self.trained = {
            new: state[new]
            for new, role in self._state.items()
            if role == "parameter" or (role == "optimizer" and new.shape and new.is_inexact)
        }
        self.trained_inputs = interface.parameters.union(self.trained.values())
        # The loss as it is returned: averaged, cast or unscaled.
        self.losses = flow.descendants([*interface.losses, *self.unscaled.values()], self._averages)

    @property
    def is_guarded(self) -> bool:
        """Whether the step tests its gradients or its loss, and so may skip its update."""
        asked = self.from_gradients | self._flow.descendants(list(self.losses))
        return any(var.dtype is DType.BOOL and var.size == 1 for var in asked)

    @cached_property
    def loops(self) -> dict[Loop, TrainedCarries]:
        """The loops that hold a whole training."""
        return find_training(self._step.program, self._flow)

    def of(self, output: StepOutput) -> str:
        if output.previous is not None:
            return self._state[output.var]
        if output.role in ("returned", "fetched") and not self._interface.is_unseen(output):
            moved = self._flow.ancestors([output.var], gradients.only_moves)
            if all(gradients.only_moves(op) for var in moved for op in self._flow.producers(var)):
                return "placeholder"
        return output.role

    def is_gradient_norm(self, var: Var) -> bool:
        producer = self._flow.producer.get(var)
        if (
            var.size > 1
            or producer is None
            or producer.eqns[-1].name != "sqrt"
            or not self._gradients
        ):
            return False
        behind = self._flow.ancestors([var], lambda op: op.phase != "backward")
        leaves = behind.intersection(self._step.leaves) - {self.scale}
        return behind.issuperset(self._gradients) and not leaves

    def _averages(self, op: Op) -> bool:
        terms = [var for var in op.inputs if var is not self.scale and not isinstance(var, Fill)]
        is_plain = all(eqn.name in _AVERAGES for eqn in op.eqns)
        return is_plain and op.phase != "backward" and len(terms) == 1

    def _state_role(self, new: Var, old: Var) -> str:
        flow, declared = self._flow, self._interface.declared.get(old)
        if old in self._interface.parameters:
            return "parameter"
        if self._step.has_opaque_calls and not self.trains:
            return "buffer"
        if declared == "metric" or not self.trains:
            return "metric"
        if not flow.readers(old):
            return "placeholder"
        is_sum = bool(new.shape) and new not in self._copies
        if new in self.from_gradients and old is not self.scale and (old in self._needed or is_sum):
            return "optimizer"
        if old in self._needed or declared:
            return "buffer"
        # A normalisation's running statistics are buffers, though no training step needs them.
        behind = flow.ancestors(
            [new], lambda op: op.outputs[0].is_inexact and op.phase == "forward"
        )
        is_statistic = any(is_differentiated(op) for var in behind for op in flow.producers(var))
        return "buffer" if is_sum and is_statistic else "metric"
