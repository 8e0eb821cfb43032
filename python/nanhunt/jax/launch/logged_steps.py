"""Groups the logged calls of `nanhunt record` into steps, and checks them."""

import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from nanhunt.jax import internals
from nanhunt.jax.capture.analysis.interface import Declarations
from nanhunt.jax.capture.calls.logged import HeldArray, LoggedCall
from nanhunt.jax.capture.recorder import Recording
from nanhunt.jax.capture.scalars.reader import CallLogReader
from nanhunt.jax.checks.check import StepChecker, TentativeReading
from nanhunt.jax.checks.new_model import NewModelDetector
from nanhunt.jax.core import trees
from nanhunt.jax.core.array_stats import ArrayStats, is_inexact
from nanhunt.step.rule import Reading

# The limit on the backward passes that one step may add up.
_MAX_ACCUMULATED = 256
_MAX_VARIANTS = 256


class OpenStep:
    """The step that is running: its gradient computations, and the update so far."""

    def __init__(self, number: int, variables: list[trees.NamedArray], is_compiled: bool) -> None:
        self.number = number
        self.variables = variables
        self.is_compiled = is_compiled
        # Its last call so far. What follows may be the preparation of the next step.
        self.last: LoggedCall | None = None
        self.results: list[HeldArray] = []
        self.passes = 0
        self.in_backward = False
        self.is_consumed = self.is_judged = False
        self._latest_scalar: HeldArray | None = None
        # The gradients and what is computed from them, and the shapes that those may have.
        self.from_gradients: set[HeldArray] = set()
        self.updated: set[HeldArray] = set()
        self.shapes: set[tuple[int, ...]] = {()}

    def add(self, call: LoggedCall, part: str | None) -> None:
        if part is None:
            self._add_if_update(call)
            return
        if part == "jvp":
            # This forward pass may yet turn out to be the next step's.
            self.passes += self.in_backward
            self.in_backward = False
            scalars = [held for held in call.made if not held.shape and is_inexact(held.array)]
            self._latest_scalar = scalars[0] if scalars else self._latest_scalar
            return
        if not self.in_backward and self._latest_scalar is not None:
            self.results.append(self._latest_scalar)
        self.last, self.in_backward = call, True
        self.from_gradients.update(call.made)
        self.shapes.update(held.shape for held in call.made)
        self.results += call.made

    def _add_if_update(self, call: LoggedCall) -> None:
        reads_gradients = not self.from_gradients.isdisjoint(call.read)
        if call.kind == "fetch" or not reads_gradients:
            return
        # A forward pass on new data, as for an evaluation, has other shapes.
        sizes = {math.prod(shape) for shape in self.shapes}
        if all(math.prod(held.shape) in sizes for held in call.arrays) or _is_optimizer(call):
            self.last = call
            self.from_gradients.update(call.made)
            self.updated.update(call.made)
            self.results += call.made
            self.is_consumed |= any(held.shape for held in call.made) or self.shapes == {()}

    def ends_before(self, call: LoggedCall, part: str | None) -> bool:
        if part == "whole" or (part == "jvp" and self.is_compiled):
            return True
        if part != "jvp":
            return False
        # Gradients that are added up belong to one step, until the parameters change.
        is_alone = self.in_backward and (not self.is_consumed or self.passes >= _MAX_ACCUMULATED)
        return is_alone or not self.updated.isdisjoint(call.read)


def _is_optimizer(call: LoggedCall) -> bool:
    frames = internals.raw_frames(call.source_info.traceback)
    return any(f"-packages{os.sep}optax{os.sep}" in code.co_filename for code, _ in frames)


@dataclass
class CheckerCache:
    """The checkers of earlier steps, reused for steps that make the same calls."""

    by_variant: dict[Hashable, tuple[StepChecker, CallLogReader]] = field(default_factory=dict)
    new_model: NewModelDetector = field(default_factory=NewModelDetector)


class LoggedStep:
    """Checks some logged calls as one step."""

    def __init__(
        self,
        calls: Sequence[LoggedCall],
        results: Sequence[HeldArray],
        declared: Declarations,
        checkers: CheckerCache,
    ) -> None:
        self._calls = list(calls)
        self.recording = Recording(self._calls, declared)
        made = {held for call in calls for held in call.made}
        operands = (operand for call in calls for operand in call.operands)
        self._inputs = [x for x in operands if not (isinstance(x, HeldArray) and x in made)]
        self._outputs, self._inner = list(results), sum(call.bad_print_count for call in calls)
        kept = {id(entry.array) for entry in declared.after}
        variant = (
            tuple(call.cache_key for call in calls),
            tuple(id(held.array) in kept for held in results),
            len(self._inputs),
        )
        known = checkers.by_variant
        if variant not in known:
            if len(known) >= _MAX_VARIANTS:
                known.clear()
            inputs = [getattr(x, "array", x) for x in self._inputs]
            checker = StepChecker(
                self.recording, inputs, [held.array for held in results], checkers.new_model
            )
            known[variant] = checker, CallLogReader(self.recording.equations())
        self.checker, self._scalars = known[variant]

    @cached_property
    def reading(self) -> Reading:
        checker = self.checker
        before = _stats(self._inputs, checker.inputs)
        after = _stats(self._outputs, list(checker.roles))
        reading = checker.read(before, after, self._scalars.read(self._calls), self._inner)
        if isinstance(reading, TentativeReading) and reading.resolve is not None:
            return reading.resolve(self.recording.reading())
        return reading

    def state_bytes(self) -> int:
        return sum(self._outputs[at].nbytes for at in self.checker.earlier)

    def versions(self) -> tuple[list[Any], list[Any]]:
        """The old and the new arrays of the state that the step has spoiled."""
        pairs = self.checker.spoiled(self.reading).items()
        old = [self._inputs[at].array for _, at in pairs]
        return old, [self._outputs[at].array for at, _ in pairs]

    def undone(self) -> dict[HeldArray, Any]:
        """For each result that is state, the array that the step was given."""
        pairs = ((self._outputs[x], self._inputs[y]) for x, y in self.checker.earlier.items())
        return {new: old.saved.restored() if old.saved else old.array for new, old in pairs}


def _stats(values: Sequence[Any], positions: Sequence[Any]) -> dict[int, ArrayStats]:
    chosen = {at: values[at] for at in positions}
    held = {
        at: x if isinstance(x, HeldArray) else HeldArray(np.asarray(x)) for at, x in chosen.items()
    }
    return {at: x.measure() for at, x in held.items() if not x.is_lost()}


def is_bad(held: HeldArray) -> bool:
    return is_inexact(held.array) and not held.is_lost() and held.measure().counts.bad


def _has_nan(held: HeldArray) -> bool:
    return is_bad(held) and held.counts().nan > 0


def has_birth(calls: Sequence[LoggedCall]) -> bool:
    """Whether any of these calls, which all gave NaN or Inf, had only finite operands."""
    return any(not any(map(is_bad, call.read)) for call in calls)


def unmasked_nan_results(calls: Sequence[LoggedCall]) -> list[HeldArray]:
    """The results with a NaN that these calls made, and that no later one masked or replaced."""
    masked: set[HeldArray] = set()
    tainted: dict[HeldArray, None] = {}
    for call in calls:
        given = list(filter(_has_nan, call.read))
        if not given or any(held in tainted for held in given):
            tainted |= dict.fromkeys(filter(_has_nan, call.made))
    for call in reversed(calls if tainted else ()):
        bad = set(filter(is_bad, call.made))
        if masked.issuperset(bad) if bad else call.replaces_nan:
            masked.update(call.read)
    return [held for held in tainted if held not in masked]


def declarations(
    step: OpenStep, calls: Sequence[LoggedCall], variables: list[trees.NamedArray]
) -> Declarations:
    if variables or not step.updated:
        return Declarations(before=step.variables, after=variables)
    # With no variables to name them, the last results of the update stand for the new state.
    read = {held for call in calls for held in call.read}
    unread = [held for held in step.results if held in step.updated and held not in read]
    after = [trees.NamedArray((f"update{at}",), held.array) for at, held in enumerate(unread)]
    return Declarations(before=step.variables, after=after, ends_with_after=True)
