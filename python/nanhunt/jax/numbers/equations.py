"""The data flow of a step by single equations, since an op may hold many."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from nanhunt.jax.capture.grouping import MOVES
from nanhunt.jax.capture.measures import is_short
from nanhunt.jax.capture.outline import Outline
from nanhunt.jax.capture.roles import Roles
from nanhunt.jax.capture.translation import Translation
from nanhunt.jax.core.program import Cond, Eqn, Fill, Var, walk

# Gives the present value of a variable that can be seen. It raises `LookupError` for any other.
Values = Callable[[Var], float]


class Equations:
    def __init__(self, step: Translation, outline: Outline, roles: Roles) -> None:
        self.step, self.outline, self.roles = step, outline, roles
        self.maker: dict[Var, Eqn] = {}
        self.gradients: set[Var] = set()
        for op in outline.flow.steps:
            made = {var: eqn for eqn in op.eqns for var in eqn.outputs}
            self.maker.update(made)
            self.gradients.update(made if op.phase == "backward" and not op.is_factor else ())
        for cond in (each for each in walk(step.program) if isinstance(each, Cond)):
            self._add_branches(cond)
        self._learned: dict[Var, bool] = {}

    def _add_branches(self, cond: Cond) -> None:
        """A branch has no effects, so a choice between the results stands for it."""
        for at, var in enumerate(cond.outputs):
            cases = [block.results[at] for block in cond.blocks]
            self.maker[var] = Eqn("select_n", [*cond.inputs, *cases], [var], cond.source, _choose)

    def is_learned(self, var: Var) -> bool:
        """Whether it is computed from a gradient."""
        if var not in self._learned:
            is_inner = var in self.maker and var not in self.outline.flow.maker
            self._learned[var] = var in self.gradients or (
                any(map(self.is_learned, self.maker[var].inputs))
                if is_inner
                else var in self.roles.learned
            )
        return self._learned[var]

    def is_number(self, var: Var) -> bool:
        """Whether it has one value. Under `pmap` each device has a copy of that."""
        if isinstance(var, Fill) or var.size == 1:
            return True
        readers = self.outline.flow.readers(var) if is_short(var.shape) else []
        return {op.source.function for op in readers} == {"shard_map"}

    def unmoved(self, var: Var) -> Var:
        """The number that a variable only repeats, in another shape or type. Or else itself."""
        origin = var
        while (eqn := self.maker.get(origin)) is not None and _repeats(eqn):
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
        """Those of its equation, or what a loop hands on to it."""
        return self.maker[var].inputs if var in self.maker else self.outline.flow.origins(var)[1:]


def _repeats(eqn: Eqn) -> bool:
    if eqn.name == "convert_element_type":
        return eqn.outputs[0].is_inexact or not eqn.inputs[0].is_inexact
    if eqn.name == "reduce_sum":
        return eqn.inputs[0].size == 1
    return eqn.name in MOVES


def _choose(index: Any, *cases: Any) -> list[Any]:
    return [lax.select_n(jnp.clip(index, 0, len(cases) - 1), *cases)]
