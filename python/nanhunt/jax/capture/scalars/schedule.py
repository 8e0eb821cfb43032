"""Computes a number that exists only inside a compiled step, from the step's counters."""

from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from nanhunt.jax import internals
from nanhunt.jax.capture.scalars.equations import EquationFlow, Values
from nanhunt.jax.core import kernels
from nanhunt.jax.core.program import Eqn, Fill, Var
from nanhunt.jax.lowering.registry import RULES

_STEPS_AHEAD = 256


class Schedule:
    """The equations behind one scalar, back to visible variables.

    They are compiled apart from the step. To save calls they run for many steps ahead, assuming
    that each input keeps changing by the same amount.
    """

    def __init__(self, equations: EquationFlow, var: Var, visible: Container[Var]) -> None:
        """Raises `LookupError` if the scalar needs more than visible variables and constants."""
        self.inputs: list[Var] = []
        self._params: list[Var] = []
        self._constants: dict[Var, Any] = {}
        self._eqns: list[Eqn] = []
        self._result = self._add(equations, var, visible, {})
        self._known: dict[tuple[float, ...], float] = {}
        self._last: tuple[float, ...] | None = None
        self._is_x64 = jax.config.jax_enable_x64
        trace = partial(_trace, self._eqns, self._constants, self._params, self._result)
        self._compiled = jax.jit(jax.vmap(trace))

    def _add(
        self, equations: EquationFlow, var: Var, visible: Container[Var], added: dict[Var, Var]
    ) -> Var:
        if var in added:
            return added[var]
        step, eqn, given = equations.step, equations.producer.get(var), var.original
        added[var] = var
        if given in visible and equations.is_number(var):
            added[var] = Var(var.jax_type, var.shape)
            self.inputs.append(given)
            self._params.append(added[var])
        elif eqn is not None and eqn.name in RULES and eqn.kind == "compute":
            inputs = [self._add(equations, operand, visible, added) for operand in eqn.inputs]
            self._eqns.append(replace(eqn, inputs=inputs))
        elif var in step.leaves and var not in step.places:
            self._constants[var] = step.leaves[var]().copy()
        elif not isinstance(var, Fill):
            raise LookupError("the schedule reads a value that cannot be seen")
        return added[var]

    def __call__(self, values: Values) -> float:
        now = tuple(map(values, self.inputs))
        if now not in self._known:
            self._look_ahead(now)
        self._last = now
        return self._known[now]

    def _look_ahead(self, now: tuple[float, ...]) -> None:
        pace = np.ones(len(now)) if self._last is None else np.subtract(now, self._last)
        with np.errstate(all="ignore"):
            rows = now + np.outer(range(_STEPS_AHEAD), pace)
            pairs = zip(rows.T, self._params, strict=True)
            columns = [column.astype(param.jax_type) for column, param in pairs]
        with internals.on_one_device(_host(), self._is_x64):
            results = np.asarray(self._compiled(np.zeros(_STEPS_AHEAD, bool), columns), float)
        self._known = dict(zip(map(tuple, rows.tolist()), results.tolist(), strict=True))


def _trace(
    eqns: Sequence[Eqn],
    constants: dict[Var, Any],
    params: Sequence[Var],
    result: Var,
    _: Any,
    numbers: Sequence[Any],
) -> Any:
    """The unused argument gives `vmap` its length, since a schedule may have no input."""
    given = {x: jax.lax.broadcast(y, x.shape) for x, y in zip(params, numbers, strict=True)}
    return kernels.run_equations(eqns, constants | given, traced=True)[result].reshape(-1)[0]


def _host() -> Any:
    """The CPU, since on an accelerator the schedule would queue behind the step."""
    with suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return None
