"""Runs a step's program, and judges its outputs by what the real step computed."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from nanhunt.jax.capture.export import Export
from nanhunt.jax.capture.maps import find_maps
from nanhunt.jax.capture.outline import Input, Outline, Output
from nanhunt.jax.capture.roles import Roles, fault_kind
from nanhunt.jax.capture.runner import Runner, Task
from nanhunt.jax.capture.scopes import find_scopes
from nanhunt.jax.capture.state import is_differentiated
from nanhunt.jax.capture.translation import Translation
from nanhunt.jax.capture.values import Birth, Value
from nanhunt.jax.core import arrays
from nanhunt.jax.core.program import Fill, Loop, Var
from nanhunt.step.recorder import RecorderOptions
from nanhunt.step.rule import Reading
from nanhunt.trace.counts import Counts
from nanhunt.trace.graph import ReadBytes, ValueId
from nanhunt.trace.names import UniqueNames

_UNREPEATABLE = ("pure_callback", "io_callback", "rng_uniform")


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
        self._unfused: Runner | None = None
        self._is_faithful = True
        if differences := self._differences(self._runner):
            self._explain_fusion(differences)
        self.graph = self._runner.export.graph
        self.reading = self._add_outputs()
        self.refusal, self.has_raised = self._runner.refusal, self._runner.has_raised
        self._add_inputs()
        self.notes += self._runner.notes
        if unpinned := self._runner.export.unpinned:
            self.notes.append(f"{unpinned} operands were not pinned, for lack of room.")

    def fetch(
        self, values: Collection[ValueId], take: Callable[[ValueId, ReadBytes], None]
    ) -> None:
        """Runs the program once more, for results that the graph does not store."""

        def on_result(value: Value) -> None:
            if value.view is not None and value.view.value in values:
                take(value.view.value, partial(arrays.to_bytes, value.data))

        self._run(self._unfused, on_result)

    def _run(
        self, unfused: Runner | None, on_result: Callable[[Value], None] | None = None
    ) -> Runner:
        step, outline = self._step, self._outline
        watched = {output.var for output in outline.outputs}.union(self._roles.unscaled.values())
        labels, maps = outline.label_readers(), find_maps(step.program)
        may_differ = any(eqn.name in _UNREPEATABLE for op in outline.flow.steps for eqn in op.eqns)
        export = Export(step.sources, self._options, labels, find_scopes(outline), maps, may_differ)
        export.on_result = on_result or export.on_result
        losses = {var for loss in outline.losses for var in outline.flow.origins(loss)}
        losses = {
            var for var in losses if (op := outline.flow.maker.get(var)) and is_differentiated(op)
        }
        task = Task(step.leaves, watched, self._roles.loops, losses, self._suspects(), step.test)
        runner = Runner(export, task, unfused)
        runner.run(step.program)
        return runner

    def _suspects(self) -> set[Var]:
        """A step that hands its state back is judged by that, whatever a loop did on the way."""
        results = self._roles.trained or [x.var for x in self._outline.outputs]
        held = ((var, self._step.native.get(var)) for var in results if self._roles.loops)
        bad = [var for var, own in held if own is not None and own.counts().bad]
        return self._outline.flow.ancestors(bad, lambda op: True)

    def _real_counts(self, output: Output, runner: Runner) -> Counts | None:
        if runner.spoiled is not None:
            return runner.spoiled[1].get(output.var)
        held = self._step.native.get(output.var)
        return None if held is None or held.is_lost() else held.counts()

    def _differences(self, runner: Runner) -> list[_Difference]:
        differences = []
        for output in self._outputs(runner):
            real, value = self._real_counts(output, runner), runner.value(output.var)
            if real is not None and value is not None and real.bad != value.counted().bad:
                differences.append(_Difference(output, real.bad))
        return differences

    def _outputs(self, runner: Runner) -> list[Output]:
        """An input that was donated out of our sight cannot be stored."""
        step, outputs = self._step, self._outline.outputs
        outputs = [x for x in outputs if x.var not in step.leaves or step.is_readable(x.var)]
        if runner.spoiled is None:
            return outputs
        loop = runner.spoiled[0]
        state = [
            Output(f"new.{self._input_of(loop, at).name}", "state", loop.outputs[at])
            for at in self._roles.loops[loop]
        ]
        return [x for x in outputs if x.partner is None and x.var not in loop.outputs] + state

    def _input_of(self, loop: Loop, at: int) -> Input:
        """What a pass of a training loop starts from, named after the step's input or result."""
        outline, var = self._outline, loop.inputs[at]
        origins, trained = outline.flow.origins(var), self._roles.loops[loop]
        given = next((entry for entry in outline.inputs if entry.var in origins), None)
        if at >= loop.carries:
            given = given or Input(f"batch.{at - loop.carries}", "batch", var, is_guessed=True)
            return given._replace(batch_axis=max(given.batch_axis - 1, 0))
        onward = outline.flow.onward(loop.outputs[at])
        result = next((x.name for x in outline.outputs if x.var in onward), f"result.{at}")
        name = given.name if given else f"carry.{result.partition('.')[2]}".rstrip(".")
        return Input(name, trained.get(at, "buffer"), given.var if given else var)

    def _explain_fusion(self, differences: list[_Difference]) -> None:
        """XLA contracts and reorders arithmetic across ops, which can make or hide a NaN."""
        unfused, fused = self._runner, self._run(self._runner)
        is_closer = len(self._differences(fused)) < len(differences)
        made = [output for output, is_real in differences if is_real]
        hidden = [output for output, is_real in differences if not is_real]
        # A NaN that XLA hides must not fail the replay, and one that it makes is for what-ifs.
        self._is_faithful = is_closer and bool(hidden)
        if self._is_faithful:
            self._runner, self._unfused = fused, unfused
        if made:
            self._add_compiled_results()
        if made and is_closer and (place := self._place(fused.value(made[0].var))):
            self.notes.append(
                f"Compiled again so that it gives every op's result, the step first has the NaN "
                f"or Inf of {made[0].name}{place}."
            )
        if hidden:
            self.notes.append(
                f"XLA's fusion hides a NaN or Inf: {hidden[0].name} is finite in the compiled "
                "step, and not when the ops run one by one. It then first appears"
                f"{self._place(unfused.value(hidden[0].var)) or ' in an input'}."
            )

    def _add_compiled_results(self) -> None:
        """The outputs, and what any other call gave."""
        runner, step = self._runner, self._step
        graph, names = runner.export.graph, {x.var: x.name for x in step.results}
        seen = {
            var: (names.get(var, "result"), view, held.counts())
            for var, held in step.native.items()
            if (view := runner.views.get(var)) and not (runner.spoiled or held.is_lost())
        }
        for output in reversed(self._outputs(runner)):
            real, value = self._real_counts(output, runner), runner.value(output.var)
            if real is not None and value is not None and value.view is not None:
                seen[output.var] = output.name, value.view, real
        for var, result in seen.items():
            if var.is_inexact and graph.regions:
                graph.add_compiled_result(len(graph.regions) - 1, *result)

    def _place(self, value: Value | None) -> str:
        birth: Birth | None = value.birth if value else None
        if birth is None:
            return ""
        frames = (self._step.sources.describe(*frame) for frame in birth.op.source.stack)
        frame = next((frame for frame in frames if frame.get("user", True)), None)
        return f" in {birth.op.name}" + (f" at {frame['file']}:{frame['line']}" if frame else "")

    def _add_inputs(self) -> None:
        inputs = {x.name: (x, self._runner.value(x.var)) for x in self._outline.inputs}
        for place, start in self._runner.starts.items():
            entry = self._input_of(*place)
            inputs[entry.name] = entry, start
        for (name, role, _, axis, is_guessed), value in inputs.values():
            if value is not None and value.view is not None:
                # In a step with no fault, the NaN of such state is a placeholder.
                is_idle = role != "batch" and not self.reading.faults and value.counted().nan
                role = "constant" if is_idle else role
                self.graph.add_input(name, role, value.view, axis, guessed=is_guessed)

    def _counts(self, output: Output) -> Counts | None:
        """What the real step had, as far as that is known."""
        real = self._real_counts(output, self._runner)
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
        if output.role == "state" and output.partner is None:
            return "state"
        before = None if output.partner is None else self._step.native[output.partner].counts()
        value = self._runner.value(output.var)
        is_tested = output.role == "fetched" and output.var not in self._step.fetched
        if is_tested and output.var.size > 1 and value is not None and value.birth is None:
            # The program asks whether data is missing.
            return None
        is_mask = value is not None and value.counted().bad and _is_mask(value.birth)
        # State may also get an infinity from the batch.
        is_mask = is_mask and bool(
            before is None or isinstance(output.var, Fill) or (value and value.birth)
        )
        return fault_kind(self._roles.of(output), before, counts, is_mask and not counts.nan)

    def _is_filled(self, output: Output) -> bool:
        value = self._runner.value(output.var)
        return bool(value and value.birth and any(map(math.isnan, value.birth.op.fills)))

    def _has_changed(self, new: Var, old: Var) -> bool:
        after, before = self._runner.value(new), self._runner.value(old)
        real = None if self._is_faithful else self._step.native.get(new)
        if real is not None and before is not None and not real.is_lost():
            # The compiled step may have skipped an update that its ops, one by one, make.
            return not np.array_equal(real.data(), before.data)
        return after is None or before is None or not np.array_equal(after.data, before.data)

    def _unscaled(self, output: Output) -> Output:
        """A loss times its scale is allowed to overflow."""
        if output.role != "loss" or not self._is_bad(output):
            return output
        return output._replace(var=self._roles.unscaled.get(output.var, output.var))

    def _add_outputs(self) -> Reading:
        roles, outline = self._roles, self._outline
        outputs = list(map(self._unscaled, self._outputs(self._runner)))
        kinds = {output: kind for output in outputs if (kind := self._kind(output))}
        if not {"loss", "gradient"}.isdisjoint(kinds.values()):
            # The program's own sign that the step went wrong.
            kinds = {x: y for x, y in kinds.items() if y != "returned" or not self._is_filled(x)}
        found, has_recovered = set(kinds.values()), False
        updates = any(self._has_changed(*pair) for pair in roles.trained.items())
        if roles.loops and "gradient" not in found:
            goes_on = updates or not roles.trained
            updates = goes_on and (self._runner.has_updated_badly or "loss" not in found)
            has_recovered = goes_on and not updates
        elif "gradient" in found and "state" not in found:
            # The program has kept them out of its state.
            if "loss" not in found and (updates or self._options.excuses_gradients):
                kinds = self._without_gradients(kinds, with_results=not updates)
            else:
                has_recovered, updates = updates and bool(roles.loops), False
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
        for name, _, var, *_ in outline.inputs:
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
    return not birth.op.inputs or math.inf in birth.op.fills
