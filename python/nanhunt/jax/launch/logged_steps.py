"""The steps of `nanhunt record` as logs of calls, and what those calls say of their results."""

import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from nanhunt.jax import internals
from nanhunt.jax.capture.call_log import Call, Held
from nanhunt.jax.capture.measures import Measure, is_inexact
from nanhunt.jax.capture.outline import Declarations
from nanhunt.jax.capture.recorder import Recording
from nanhunt.jax.checks.check import Checker, Question
from nanhunt.jax.checks.models import Models
from nanhunt.jax.core import trees
from nanhunt.jax.numbers.reader import LogReader
from nanhunt.step.rule import Reading

# The limit on the backward passes that one step may add up.
_MAX_ACCUMULATED = 256
_MAX_FORMS = 256


class Step:
    def __init__(self, number: int, variables: list[trees.Entry], is_compiled: bool) -> None:
        self.number = number
        self.variables = variables
        self.is_compiled = is_compiled
        # Its last call so far. What follows may be the preparation of the next step.
        self.last: Call | None = None
        self.results: list[Held] = []
        self.passes = 0
        self.in_backward = False
        self.is_consumed = self.is_judged = False
        self._latest_scalar: Held | None = None
        # The gradients and what is computed from them, and the shapes that those may have.
        self.learned: set[Held] = set()
        self.updated: set[Held] = set()
        self.shapes: set[tuple[int, ...]] = {()}

    def add(self, call: Call, part: str | None) -> None:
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
        self.learned.update(call.made)
        self.shapes.update(held.shape for held in call.made)
        self.results += call.made

    def _add_if_update(self, call: Call) -> None:
        reads_gradients = not self.learned.isdisjoint(call.read)
        if call.kind == "fetch" or not reads_gradients:
            return
        # A forward pass on new data, as for an evaluation, has other shapes.
        sizes = {math.prod(shape) for shape in self.shapes}
        if all(math.prod(held.shape) in sizes for held in call.arrays) or _is_optimizer(call):
            self.last = call
            self.learned.update(call.made)
            self.updated.update(call.made)
            self.results += call.made
            self.is_consumed |= any(held.shape for held in call.made) or self.shapes == {()}

    def ends_before(self, call: Call, part: str | None) -> bool:
        if part == "whole" or (part == "jvp" and self.is_compiled):
            return True
        if part != "jvp":
            return False
        # Gradients that are added up belong to one step, until the parameters change.
        is_alone = self.in_backward and (not self.is_consumed or self.passes >= _MAX_ACCUMULATED)
        return is_alone or not self.updated.isdisjoint(call.read)


def _is_optimizer(call: Call) -> bool:
    frames = internals.raw_frames(call.source_info.traceback)
    return any(f"-packages{os.sep}optax{os.sep}" in code.co_filename for code, _ in frames)


@dataclass
class Checkers:
    """What is known from earlier steps."""

    by_form: dict[Hashable, tuple[Checker, LogReader]] = field(default_factory=dict)
    models: Models = field(default_factory=Models)


class Logged:
    """Some calls, read as one step."""

    def __init__(
        self,
        calls: Sequence[Call],
        results: Sequence[Held],
        declared: Declarations,
        checkers: Checkers,
    ) -> None:
        self._calls = list(calls)
        self.recording = Recording(self._calls, declared)
        made = {held for call in calls for held in call.made}
        operands = (operand for call in calls for operand in call.operands)
        self._inputs = [x for x in operands if not (isinstance(x, Held) and x in made)]
        self._outputs, self._inner = list(results), any(call.has_shown_bad for call in calls)
        kept = {id(entry.array) for entry in declared.after}
        form = (
            tuple(call.form for call in calls),
            tuple(id(held.array) in kept for held in results),
            len(self._inputs),
        )
        known = checkers.by_form
        if form not in known:
            if len(known) >= _MAX_FORMS:
                known.clear()
            inputs = [getattr(x, "array", x) for x in self._inputs]
            checker = Checker(
                self.recording, inputs, [held.array for held in results], checkers.models
            )
            known[form] = checker, LogReader(self.recording.equations())
        self.checker, self._numbers = known[form]

    @cached_property
    def reading(self) -> Reading:
        checker = self.checker
        before = _measures(self._inputs, checker.inputs)
        after = _measures(self._outputs, list(checker.roles))
        reading = checker.read(before, after, self._numbers.read(self._calls), self._inner)
        if isinstance(reading, Question) and reading.answer is not None:
            return reading.answer(self.recording.reading())
        return reading

    def state_bytes(self) -> int:
        return sum(self._outputs[at].nbytes for at in self.checker.earlier)

    def versions(self) -> tuple[list[Any], list[Any]]:
        """The state that the step has spoiled, from before and after."""
        pairs = self.checker.spoiled(self.reading).items()
        old = [self._inputs[at].array for _, at in pairs]
        return old, [self._outputs[at].array for at, _ in pairs]

    def undone(self) -> dict[Held, Any]:
        """For each result that is state, the array that the step was given."""
        pairs = ((self._outputs[x], self._inputs[y]) for x, y in self.checker.earlier.items())
        return {new: old.saved.restored() if old.saved else old.array for new, old in pairs}


def _measures(values: Sequence[Any], positions: Sequence[Any]) -> dict[int, Measure]:
    chosen = {at: values[at] for at in positions}
    held = {at: x if isinstance(x, Held) else Held(np.asarray(x)) for at, x in chosen.items()}
    return {at: x.measure() for at, x in held.items() if not x.is_lost()}


def is_bad(held: Held) -> bool:
    return is_inexact(held.array) and not held.is_lost() and held.measure().counts.bad


def _has_nan(held: Held) -> bool:
    return is_bad(held) and held.counts().nan > 0


def has_birth(calls: Sequence[Call]) -> bool:
    """Of calls that each made NaN or Inf."""
    return any(not any(map(is_bad, call.read)) for call in calls)


def loose_results(calls: Sequence[Call]) -> list[Held]:
    """Those with NaN that the calls made, and that none of them has put right."""
    mended: set[Held] = set()
    tainted: dict[Held, None] = {}
    for call in calls:
        given = list(filter(_has_nan, call.read))
        if not given or any(held in tainted for held in given):
            tainted |= dict.fromkeys(filter(_has_nan, call.made))
    for call in reversed(calls if tainted else ()):
        bad = set(filter(is_bad, call.made))
        if mended.issuperset(bad) if bad else call.replaces_nan:
            mended.update(call.read)
    return [held for held in tainted if held not in mended]


def declarations(step: Step, calls: Sequence[Call], variables: list[trees.Entry]) -> Declarations:
    if variables or not step.updated:
        return Declarations(before=step.variables, after=variables)
    # With no variables to name them, the last results of the update stand for the new state.
    read = {held for call in calls for held in call.read}
    unread = [held for held in step.results if held in step.updated and held not in read]
    after = [trees.Entry((f"update{at}",), held.array) for at, held in enumerate(unread)]
    return Declarations(before=step.variables, after=after, ends_with_after=True)
