"""The data flow of a step by single equations, since an op may hold many."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from nanhunt.jax.capture.analysis.grouping import MOVES
from nanhunt.jax.capture.analysis.interface import StepInterface
from nanhunt.jax.capture.analysis.roles import OutputRoles
from nanhunt.jax.capture.analysis.step_program import StepProgram
from nanhunt.jax.core.array_stats import is_short
from nanhunt.jax.core.program import Cond, Eqn, Fill, Var, walk

# Gives the current value of a visible variable: an operand or a result of a logged call. It raises
# `LookupError` for any other.
Values = Callable[[Var], float]


class EquationFlow:
    def __init__(self, step: StepProgram, interface: StepInterface, roles: OutputRoles) -> None:
        self.step, self.interface, self.roles = step, interface, roles
        self.producer: dict[Var, Eqn] = {}
        self.gradients: set[Var] = set()
        for op in interface.flow.steps:
            made = {var: eqn for eqn in op.eqns for var in eqn.outputs}
            self.producer.update(made)
            self.gradients.update(made if op.phase == "backward" and not op.is_residual else ())
        for cond in (each for each in walk(step.program) if isinstance(each, Cond)):
            self._add_branches(cond)
        self._from_gradients: dict[Var, bool] = {}

    def _add_branches(self, cond: Cond) -> None:
        """Treats a `cond` as a select between its branches' results."""
        for at, var in enumerate(cond.outputs):
            cases = [block.results[at] for block in cond.blocks]
            self.producer[var] = Eqn(
                "select_n", [*cond.inputs, *cases], [var], cond.source, _choose
            )

    def depends_on_gradient(self, var: Var) -> bool:
        """Whether it is computed from a gradient."""
        if var not in self._from_gradients:
            is_inner = var in self.producer and var not in self.interface.flow.producer
            self._from_gradients[var] = var in self.gradients or (
                any(map(self.depends_on_gradient, self.producer[var].inputs))
                if is_inner
                else var in self.roles.from_gradients
            )
        return self._from_gradients[var]

    def is_number(self, var: Var) -> bool:
        """Whether it has one value. Under `pmap` each device has a copy of that."""
        if isinstance(var, Fill) or var.size == 1:
            return True
        readers = self.interface.flow.readers(var) if is_short(var.shape) else []
        return {op.source.function for op in readers} == {"shard_map"}

    def underlying(self, var: Var) -> Var:
        """The scalar that a variable is a broadcast or cast of, or else the variable itself."""
        origin = var
        while (eqn := self.producer.get(origin)) is not None and _repeats(eqn):
            origin = eqn.inputs[0]
            var = origin if self.is_number(origin) else var
        return var

    def behind(self, var: Var) -> set[Var]:
        """The variable, and all that it is computed from."""
        found, waiting = {var}, [var]
        while waiting:
            var = waiting.pop()
            fresh = set(self.operands(var)) - found
            found |= fresh
            waiting += fresh
        return found

    def operands(self, var: Var) -> list[Var]:
        """The inputs of the variable's equation, or what a loop passes to it."""
        return (
            self.producer[var].inputs
            if var in self.producer
            else self.interface.flow.passed_from(var)[1:]
        )


def _repeats(eqn: Eqn) -> bool:
    if eqn.name == "convert_element_type":
        return eqn.outputs[0].is_inexact or not eqn.inputs[0].is_inexact
    if eqn.name == "reduce_sum":
        return eqn.inputs[0].size == 1
    return eqn.name in MOVES


def _choose(index: Any, *cases: Any) -> list[Any]:
    return [lax.select_n(jnp.clip(index, 0, len(cases) - 1), *cases)]
