"""Reads each step's scalars: from the log of its calls, or from its arguments and results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nanhunt.jax.capture.analysis.step_program import CallPosition, StepProgram
from nanhunt.jax.capture.calls.logged import HeldArray, LoggedCall
from nanhunt.jax.capture.scalars.equations import EquationFlow
from nanhunt.jax.capture.scalars.loss import find_loss
from nanhunt.jax.capture.scalars.rate import RateFormula
from nanhunt.jax.core import arrays
from nanhunt.jax.core.array_stats import ArrayStats, is_short
from nanhunt.jax.core.program import Fill, Var
from nanhunt.jax.core.trees import Flat
from nanhunt.step.guard import attempt

_Measured = Mapping[int, ArrayStats]


class StepScalars(NamedTuple):
    loss: float | None = None
    gradient_norm: float | None = None
    learning_rate: float | None = None
    batch_bytes: int | None = None


# Takes the stats of a step's inputs and outputs, by position.
ReadScalars = Callable[[_Measured, _Measured], StepScalars]


class _Reader:
    """A scalar that cannot be found is None, and never an error."""

    def __init__(self, equations: EquationFlow, places: Mapping[Var, CallPosition]) -> None:
        visible = {var: None for var in places if var.dtype and is_short(var.shape)}
        trains = equations.roles.trains
        self._loss = attempt(find_loss, equations, visible) if trains else None
        self._rate = attempt(RateFormula, equations, visible) if trains else None
        self._norm = next(filter(equations.roles.is_gradient_norm, visible), None)
        read = [var for part in (self._loss, self._rate) if part for var in part.inputs]
        self._places = {var: places[var] for var in (*read, self._norm) if var is not None}
        batch = (x.var for x in equations.interface.inputs if x.role == "batch" and x.var.shape)
        self._batch = [places[var] for var in batch if var in places]

    def _read(self, number_at: Callable[[CallPosition], Any], batch_bytes: int) -> StepScalars:
        def values(var: Var) -> float:
            return float(number_at(self._places[var]))

        return StepScalars(
            attempt(self._loss, values) if self._loss else None,
            attempt(values, self._norm) if self._norm else None,
            attempt(self._rate, values) if self._rate else None,
            batch_bytes or None,
        )


class CallLogReader(_Reader):
    """For all steps that make the same calls. The operands and results of each are visible."""

    def __init__(self, equations: EquationFlow) -> None:
        super().__init__(equations, equations.step.places)

    def read(self, calls: Sequence[LoggedCall]) -> StepScalars:
        calls = [call for call in calls if call.kind != "fetch"]

        def value_at(place: CallPosition) -> Any:
            call = calls[place.call]
            return ((call.results or ()) if place.is_result else call.operands)[place.at]

        def number_at(place: CallPosition) -> Any:
            value = value_at(place)
            return value.measure().mean if isinstance(value, HeldArray) else value

        with jax.transfer_guard("allow"):
            return self._read(number_at, sum(value_at(place).nbytes for place in self._batch))


class CompiledStepReader(_Reader):
    """For a compiled step, of which only the flat inputs and outputs are visible."""

    def __init__(self, equations: EquationFlow, inputs: Flat, outputs: Sequence[Any]) -> None:
        leaves, structure = inputs
        arguments = leaves[: len(leaves) - structure.children()[-1].num_leaves]
        places = _places(equations.step, leaves, outputs) | _passed(equations.step, arguments)
        super().__init__(equations, places)
        # The positions that must be measured before and after each step.
        self.inputs = {x.at for x in self._places.values() if not x.is_result}
        self.outputs = {x.at for x in self._places.values() if x.is_result}
        passed = {x.at for x in places.values() if not x.is_result}
        numbers = ((at, x) for at, x in enumerate(arguments) if type(x) in (int, float))
        self._static = {at: x for at, x in numbers if at not in passed}

    def start(self, inputs: Sequence[Any]) -> ReadScalars:
        """Gives the function that reads this step once it is measured. No input is kept alive."""
        batch_bytes = sum([getattr(inputs[place.at], "nbytes", 0) for place in self._batch])
        changed = [(old, inputs[at]) for at, old in self._static.items() if inputs[at] is not old]

        def read(before: _Measured, after: _Measured) -> StepScalars:
            numbers = self._read(
                lambda x: (after if x.is_result else before)[x.at].mean, batch_bytes
            )
            if changed and numbers.learning_rate is not None:
                rate = attempt(self._recompiled, numbers.learning_rate, changed)
                return numbers._replace(learning_rate=rate)
            return numbers

        return read

    def _recompiled(self, rate: float, changed: Sequence[tuple[Any, Any]]) -> float | None:
        """Rescales the rate if the static argument that changed is one of its factors.

        Any other change may have compiled a different update, so the rate is unknown.
        """
        assert self._rate is not None
        for old, new in changed:
            if new != old and not np.isclose(self._rate.constants, abs(old), atol=0).any():
                return None
            rate = rate if new == old else rate / old * new
        return rate


def _places(
    step: StepProgram, inputs: Sequence[Any], outputs: Sequence[Any]
) -> dict[Var, CallPosition]:
    places: dict[Var, CallPosition] = {}
    for is_result, leaves in enumerate((inputs, outputs)):
        for at, leaf in enumerate(leaves):
            if (var := step.find(leaf)) is not None:
                places.setdefault(var, CallPosition(0, bool(is_result), at))
    return places


def _passed(step: StepProgram, arguments: Sequence[Any]) -> dict[Var, CallPosition]:
    """Finds the Python and NumPy arguments by order and value, since JAX wraps them anew."""
    waiting = [
        (at, leaf)
        for at, leaf in enumerate(arguments)
        if isinstance(leaf, int | float | np.generic | np.ndarray)
    ]
    places = {}
    for var in (var for var, place in step.places.items() if not place.is_result):
        if isinstance(var, Fill) or (var in step.leaves and step.native[var].sharding is None):
            found = next(
                (x for x, (_, leaf) in enumerate(waiting) if _holds(step, var, leaf)), None
            )
            if found is not None:
                places[var], waiting = (
                    CallPosition(0, False, waiting[found][0]),
                    waiting[found + 1 :],
                )
    return places


def _holds(step: StepProgram, var: Var, leaf: Any) -> bool:
    if isinstance(var, Fill):
        return type(leaf) in (bool, int, float) and leaf == var.value
    is_alike = np.shape(leaf) == var.shape
    return is_alike and arrays.host_copy(leaf).tobytes() == step.leaves[var]().tobytes()
