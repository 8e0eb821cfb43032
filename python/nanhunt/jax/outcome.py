"""Runs a step's program, and judges its outputs by what the real step computed."""

from typing import NamedTuple

import numpy as np

from nanhunt.jax import arrays
from nanhunt.jax.export import Export
from nanhunt.jax.outline import Outline, Output
from nanhunt.jax.program import Fill, Var
from nanhunt.jax.roles import Roles, fault_kind
from nanhunt.jax.runner import Runner
from nanhunt.jax.translation import Translation
from nanhunt.jax.values import Birth, Value
from nanhunt.step.recorder import RecorderOptions
from nanhunt.step.rule import Reading
from nanhunt.trace.counts import Counts
from nanhunt.trace.names import UniqueNames


class _Difference(NamedTuple):
    """An output that is finite in only one of the real step and a run of its program."""

    output: Output
    is_real: bool


class Outcome:
    def __init__(
        self, step: Translation, outline: Outline, roles: Roles, options: RecorderOptions
    ) -> None:
        self._step, self._outline, self._roles, self._options = step, outline, roles, options
        self.notes = list(step.notes)
        self._runner = self._run(None)
        self._is_faithful = True
        if differences := self._differences(self._runner):
            self._explain_fusion(differences)
        self.graph = self._runner.export.graph
        self.reading = self._add_outputs()
        self._add_inputs()
        self.notes += self._runner.notes
        if unpinned := self._runner.export.unpinned:
            self.notes.append(f"{unpinned} operands were not pinned, for lack of room.")

    def _run(self, unfused: Runner | None) -> Runner:
        step, outline = self._step, self._outline
        watched = {output.var for output in outline.outputs}.union(self._roles.unscaled.values())
        export = Export(step.sources, self._options, outline.label_readers(), outline.scopes())
        runner = Runner(export, step.leaves, watched, unfused)
        runner.run(step.program)
        return runner

    def _real_counts(self, output: Output) -> Counts | None:
        held = self._step.native.get(output.var)
        return None if held is None or held.is_lost() else held.counts()

    def _differences(self, runner: Runner) -> list[_Difference]:
        differences = []
        for output in self._outputs():
            real, value = self._real_counts(output), runner.value(output.var)
            if real is not None and value is not None and real.bad != value.counted().bad:
                differences.append(_Difference(output, real.bad))
        return differences

    def _outputs(self) -> list[Output]:
        """An input that was donated out of our sight cannot be stored."""
        step = self._step
        return [
            output
            for output in self._outline.outputs
            if output.var not in step.leaves or step.is_readable(output.var)
        ]

    def _explain_fusion(self, differences: list[_Difference]) -> None:
        """XLA contracts and reorders arithmetic across ops, which can make or hide a NaN."""
        unfused, fused = self._runner, self._run(self._runner)
        self._is_faithful = len(self._differences(fused)) < len(differences)
        if self._is_faithful:
            self._runner = fused
        made = [output for output, is_real in differences if is_real]
        hidden = [output for output, is_real in differences if not is_real]
        if made:
            place = self._place(fused.value(made[0].var)) if self._is_faithful else ""
            found = (
                f"With fusion it first appears{place}; the trace keeps the fused operands there."
                if place
                else "It could not be placed, since looking at the ops changes how they are fused."
            )
            self.notes.append(
                f"XLA's fusion made the NaN or Inf in {made[0].name}: it is in the compiled step, "
                f"and not when the ops run one by one. {found}"
            )
        if hidden:
            self.notes.append(
                f"XLA's fusion hides a NaN or Inf: {hidden[0].name} is finite in the compiled "
                "step, and not when the ops run one by one. It then first appears"
                f"{self._place(unfused.value(hidden[0].var)) or ' in an input'}."
            )

    def _place(self, value: Value | None) -> str:
        birth: Birth | None = value.birth if value else None
        if birth is None:
            return ""
        frames = (self._step.sources.describe(*frame) for frame in birth.op.source.stack)
        frame = next((frame for frame in frames if frame.get("user", True)), None)
        return f" in {birth.op.name}" + (f" at {frame['file']}:{frame['line']}" if frame else "")

    def _add_inputs(self) -> None:
        for name, role, var, batch_axis in self._outline.inputs:
            value = self._runner.value(var)
            if value is not None and value.view is not None:
                # In a step with no fault, the NaN of such state is a placeholder.
                is_idle = role != "batch" and not self.reading.faults and value.counted().nan
                self.graph.add_input(name, "constant" if is_idle else role, value.view, batch_axis)

    def _counts(self, output: Output) -> Counts | None:
        """What the real step had, as far as that is known."""
        real = self._real_counts(output)
        if real is not None or not self._is_faithful:
            return real
        value = self._runner.value(output.var)
        return None if value is None else value.counted()

    def _is_bad(self, output: Output) -> bool:
        return (self._counts(output) or arrays.FINITE).bad

    def _kind(self, output: Output) -> str | None:
        counts = self._counts(output) or arrays.FINITE
        if not counts.bad:
            return None
        before = None if output.partner is None else self._step.native[output.partner].counts()
        value = self._runner.value(output.var)
        is_mask = value is not None and value.counted().bad and _is_mask(value.birth)
        # State may also get an infinity from the batch.
        is_mask = is_mask and bool(
            before is None or isinstance(output.var, Fill) or (value and value.birth)
        )
        return fault_kind(self._roles.of(output), before, counts, is_mask and not counts.nan)

    def _has_changed(self, new: Var, old: Var) -> bool:
        after, before = self._runner.value(new), self._runner.value(old)
        return after is None or before is None or not np.array_equal(after.data, before.data)

    def _unscaled(self, output: Output) -> Output:
        """A loss times its scale is allowed to overflow."""
        if output.role != "loss" or not self._is_bad(output):
            return output
        return output._replace(var=self._roles.unscaled.get(output.var, output.var))

    def _add_outputs(self) -> Reading:
        roles, outline = self._roles, self._outline
        outputs = list(map(self._unscaled, self._outputs()))
        kinds = {output: kind for output in outputs if (kind := self._kind(output))}
        found, has_recovered = set(kinds.values()), False
        updates = any(self._has_changed(*pair) for pair in roles.trained.items())
        if roles.loops and not roles.trained:
            updates = any(x.var in roles.learned for x in kinds if x.role == "returned")
        elif "gradient" in found and "state" not in found:
            # The program has kept them out of its state.
            if "loss" not in found and (updates or self._options.excuses_gradients):
                kinds = self._without_gradients(kinds, with_results=not updates)
            else:
                has_recovered, updates = updates and roles.loops, False
        names, faults = UniqueNames(), []
        for output in outputs:
            value, is_bad = self._runner.value(output.var), self._is_bad(output)
            if value is None or value.view is None or (output.role == "fetched" and not is_bad):
                continue
            name = names.take(output.name)
            counts = self._counts(output) if output.var.is_inexact else None
            if is_bad and outline.is_unseen(output):
                self.notes.append(f"{name} was computed out of sight, as in another thread.")
            else:
                is_excused = is_bad and output not in kinds
                self.graph.add_output(name, output.role, value.view, counts, is_excused)
            if output in kinds:
                faults.append({"kind": kinds[output], "name": name})
        for name, _, var, _ in outline.inputs:
            if var in roles.trained_inputs and self._step.native[var].counts().nan:
                faults.append({"kind": "state", "name": name})
        return Reading(faults, trains=roles.trains, updates=updates, has_recovered=has_recovered)

    def _without_gradients(self, kinds: dict[Output, str], with_results: bool) -> dict[Output, str]:
        self.notes.append("Gradients held NaN or Inf; the program kept them out and went on.")
        starts = [output.var for output, kind in kinds.items() if kind == "gradient"]
        # Such as the norm of the gradients, returned for a log.
        derived = self._outline.flow.spread(
            [*starts, *self._roles.unscaled], lambda _: with_results
        )
        return {output: kind for output, kind in kinds.items() if output.var not in derived}


def _is_mask(birth: Birth | None) -> bool:
    """Whether an infinity was there from the start, or an op was told to fill it in."""
    if birth is None:
        return True
    fills = [var for eqn in birth.op.eqns for var in eqn.inputs if isinstance(var, Fill)]
    return not birth.op.inputs or any(abs(fill.value) == float("inf") for fill in fills)
