"""Checks a step by the stats of its inputs and outputs, so that it need not run op by op."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from nanhunt.catch.mask_sizes import MaskSizes
from nanhunt.jax.capture.analysis.roles import STATE, fault_kind
from nanhunt.jax.capture.recorder import Recording
from nanhunt.jax.capture.scalars.reader import StepScalars
from nanhunt.jax.checks.new_model import NewModelDetector
from nanhunt.jax.core.array_stats import ArrayStats, is_inexact
from nanhunt.jax.core.program import Fill
from nanhunt.step.rule import Reading, Symptom

# Steps with the same pattern of faults may differ inside, so the 1st, 16th, 256th... of them are
# run op by op.
_RECHECKED_AT = frozenset(16**power for power in range(8))
_SAMPLED_STATE = 16


@dataclass(slots=True)
class TentativeReading(Reading):
    """A reading that only a recording can settle. `resolve` takes the recording's reading."""

    resolve: Callable[[Reading], Reading] | None = None


class StepChecker:
    """Knows the role of each flat input and output, for all steps of one variant."""

    def __init__(
        self,
        recording: Recording,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        new_model: NewModelDetector,
        names: Sequence[str] = (),
        next_inputs: Mapping[int, int] | None = None,
    ) -> None:
        """With `names`, outputs count even if no logged call made them."""
        step, interface, roles = recording.structure()
        given = {step.find(leaf): at for at, leaf in enumerate(inputs)}
        given.pop(None, None)
        known = {output.var: output for output in reversed(interface.outputs)}
        self.trains, self.is_guarded = roles.trains, roles.is_guarded
        # Whether the call holds a whole training, and returns no state. A skip cannot be seen then,
        # and a re-run would repeat the training.
        self.is_whole_training = not roles.trained and bool(roles.loops)
        self.roles: dict[int, str] = {}
        self.names: dict[int, str] = {}
        # For each output that is state, its position among the inputs.
        self.earlier: dict[int, int] = {}
        # The result that is reported as the loss. It may be a mean over many steps.
        self.loss: int | None = None
        self._trained: list[int] = []
        self._unseen: set[int] = set()
        losses = [step.native[var] for var in roles.losses if var in step.native and var.size == 1]
        values = [held.measure().value_or_norm for held in losses if not held.is_lost()]
        passed = set(map(id, inputs))
        for at, leaf in enumerate(outputs):
            var = None if id(leaf) in passed else step.find(leaf)
            output = None if var is None else known.get(var)
            is_fed = at in (next_inputs or ()) and id(leaf) not in passed
            if output is not None and not interface.is_unseen(output):
                role, self.names[at] = roles.of(output), output.name
                if output.previous in given:
                    self.earlier[at] = given[output.previous]
                    self._trained += [at] * (var in roles.trained)
                elif role in ("returned", "fetched") and var in roles.losses:
                    role = "loss"
                is_fed = is_fed and step.has_opaque_calls and not self.trains
            elif names and id(leaf) not in passed and is_inexact(leaf):
                role, self.names[at] = "returned", names[at]
                self._unseen.add(at)
                if isinstance(leaf, float) and repr(float(leaf)) in map(repr, values):
                    role, is_fed = "loss", False
                is_fed = is_fed and not isinstance(leaf, float)
            else:
                continue
            if is_fed and next_inputs and is_inexact(inputs[next_inputs[at]]):
                role, self.earlier[at] = "buffer", next_inputs[at]
            if is_inexact(leaf) and role != "placeholder":
                self.roles[at] = role
            if role == "loss" and var not in roles.unscaled and getattr(leaf, "size", 1) == 1:
                self.loss = at if self.loss is None else self.loss
        self._own_loss = self.loss
        self._scale = given.get(roles.scale)
        if isinstance(roles.scale, Fill):
            scalars = {x: at for at, x in enumerate(inputs) if type(x) in (int, float)}
            self._scale = scalars.get(roles.scale.value)
        self.has_scale = roles.scale is not None
        input_names = {entry.var: entry.name for entry in interface.inputs}
        self.state = {given[x]: input_names.get(x, "") for x in roles.trained_inputs if x in given}
        self._parameters = {given[var] for var in interface.parameters if var in given}
        # The inputs that `read` looks at.
        earlier = (at for output, at in self.earlier.items() if output in self.roles)
        self.inputs = [x for x in {*self.state, *earlier, self._scale} if x is not None]
        self._new_model = new_model
        self._sampled = self._trained[:: len(self._trained) // _SAMPLED_STATE + 1]
        self._answers: dict[Hashable, Reading] = {}
        self._seen: Counter[Hashable] = Counter()
        self._mask_sizes = MaskSizes()

    def read(
        self,
        before: Mapping[int, ArrayStats],
        after: Mapping[int, ArrayStats],
        scalars: StepScalars,
        inner: Hashable = None,
    ) -> Reading:
        """`inner` describes the NaN and Inf that were seen inside a step of Python."""
        updates = any(
            at not in after or before.get(self.earlier[at]) != after[at] for at in self._trained
        )
        faults: dict[int, Symptom] = {}
        for at, (counts, _, _) in after.items():
            if counts.nan or counts.posinf or counts.neginf:
                old, role = before.get(self.earlier.get(at, -1)), self.roles.get(at, "placeholder")
                if kind := fault_kind(role, old and old.counts, counts, False):
                    faults[at] = {"kind": kind, "name": self.names[at]}
        spoiled = {at: before[at].counts for at in self.state if at in before}
        inherited = [
            {"kind": "state", "name": self.state[at]} for at, x in spoiled.items() if x.nan
        ]
        reading = self._with_scalars(before, after, scalars, [*faults.values(), *inherited])
        # The caller makes the update from the gradients that it gets.
        hands_over = not self._trained and "gradient" in self.roles.values()
        reading.updates = updates or (hands_over and not faults)
        may_have_skipped = self.trains and not updates and not hands_over and self.is_guarded
        if not (reading.faults or inner or (may_have_skipped and not self.is_whole_training)):
            return reading
        reading.is_inherited = reading.has("state") and any(x.bad for x in spoiled.values())
        with_nan = [fault for at, fault in faults.items() if after[at].counts.nan]
        is_metric = len(with_nan) == len(faults) and not reading.has("loss", "gradient")
        is_beside = not inner and (not self.trains or (updates and self.loss is not None))
        if inherited or any(x["kind"] == "state" for x in with_nan) or (is_metric and is_beside):
            return reading
        signs = tuple((at, *map(bool, after[at].counts[:3])) for at in faults)
        sizes = tuple(after[at].counts.inf for at, x in faults.items() if x["kind"] == "returned")
        pattern = signs, updates, inner, sizes and self._mask_sizes.note(sizes)
        self._seen[pattern] += 1
        unseen = [fault for at, fault in faults.items() if at in self._unseen and fault in with_nan]
        is_due = self._seen[pattern] in _RECHECKED_AT or self._mask_sizes.may_hide_failure
        if pattern in self._answers and not is_due:
            return self._resolve(pattern, reading, unseen, self._answers[pattern])
        suspected = reading.faults or [{"kind": "gradient", "name": "gradient"}]
        tentative = TentativeReading(*(getattr(reading, each.name) for each in fields(reading)))
        resolve = partial(self._resolve, pattern, reading, unseen)
        return replace(tentative, faults=suspected, is_tentative=True, resolve=resolve)

    def _resolve(
        self, pattern: Hashable, reading: Reading, unseen: list[Symptom], recorded: Reading
    ) -> Reading:
        self._answers[pattern] = recorded = recorded.without("raised")
        updates = recorded.updates if recorded.faults else reading.updates
        faults = [*recorded.faults, *unseen]
        return replace(
            reading, faults=faults, updates=updates, has_recovered=recorded.has_recovered
        )

    def _with_scalars(
        self,
        before: Mapping[int, ArrayStats],
        after: Mapping[int, ArrayStats],
        scalars: StepScalars,
        faults: list[Symptom],
    ) -> Reading:
        def value_of(stats: Mapping[int, ArrayStats], at: int | None) -> float | None:
            return stats[at].value_or_norm if at is not None and at in stats else None

        if scalars.loss is None:
            scalars = scalars._replace(loss=value_of(after, self._own_loss))
        pairs = [(before.get(self.earlier[at]), after.get(at)) for at in self._sampled]
        changes = [(x.value_or_norm, y.value_or_norm) for x, y in pairs if x and y]
        norms = {
            self.state[at]: abs(before[at].value_or_norm) for at in self._parameters if at in before
        }
        return Reading(
            faults,
            trains=self.trains,
            # A scale that is no input cannot be seen to fall, so it counts as a scaler's.
            has_scaler=self.has_scale and self._scale is None,
            is_new_model=self._new_model.is_new(changes),
            **scalars._asdict(),
            parameter_norm=math.hypot(*norms.values()) if norms else None,
            loss_scale=value_of(before, self._scale),
            parameter_norms=norms or None,
        )

    def spoiled(self, reading: Reading) -> dict[int, int]:
        """The entries of `earlier` whose output the reading names as bad state."""
        names = {fault["name"] for fault in reading.faults if fault["kind"] == "state"}
        pairs = self.earlier.items()
        return {x: y for x, y in pairs if self.roles.get(x) in STATE and self.names[x] in names}
