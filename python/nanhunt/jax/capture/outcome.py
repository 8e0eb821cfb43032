"""Runs a step's program op by op, and finds its faults by what the real step computed."""

import math
import os
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from nanhunt.jax.capture.analysis.interface import StepInput, StepInterface, StepOutput
from nanhunt.jax.capture.analysis.roles import OutputRoles, fault_kind
from nanhunt.jax.capture.analysis.scopes import find_scopes
from nanhunt.jax.capture.analysis.state import is_differentiated
from nanhunt.jax.capture.analysis.step_program import StepProgram
from nanhunt.jax.capture.analysis.vmap_axes import find_maps
from nanhunt.jax.capture.export import Exporter
from nanhunt.jax.capture.interpreter import Interpreter, RunSpec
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

    output: StepOutput
    is_real: bool


class Outcome:
    def __init__(
        self,
        step: StepProgram,
        interface: StepInterface,
        roles: OutputRoles,
        options: RecorderOptions,
    ) -> None:
        self._step, self._interface, self._roles, self._options = step, interface, roles, options
        self.notes = list(step.notes)
        self._interpreter = self._run(None)
        self._unfused: Interpreter | None = None
        self._matches_real_step = True
        if differences := self._differences(self._interpreter):
            self._explain_fusion(differences)
        self.graph = self._interpreter.export.graph
        self.reading = self._add_outputs()
        self.failed_test, self.has_raised = (
            self._interpreter.failed_test,
            self._interpreter.has_raised,
        )
        self._add_inputs()
        self.notes += self._interpreter.notes
        if unpinned := self._interpreter.export.unpinned:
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
        self, unfused: Interpreter | None, on_result: Callable[[Value], None] | None = None
    ) -> Interpreter:
        step, interface = self._step, self._interface
        watched = {output.var for output in interface.outputs}.union(self._roles.unscaled.values())
        labels, maps = interface.label_readers(), find_maps(step.program)
        may_differ = any(
            eqn.name in _UNREPEATABLE for op in interface.flow.steps for eqn in op.eqns
        )
        export = Exporter(
            step.sources, self._options, labels, find_scopes(interface), maps, may_differ
        )
        export.on_result = on_result or export.on_result
        losses = {var for loss in interface.losses for var in interface.flow.passed_from(loss)}
        losses = {
            var
            for var in losses
            if (op := interface.flow.producer.get(var)) and is_differentiated(op)
        }
        spec = RunSpec(step.leaves, watched, self._roles.loops, losses, self._suspects(), step.test)
        interpreter = Interpreter(export, spec, unfused)
        interpreter.run(step.program)
        return interpreter

    def _suspects(self) -> set[Var]:
        """The ancestors of the bad results. If the step returns its state, only that counts."""
        results = self._roles.trained or [x.var for x in self._interface.outputs]
        held = ((var, self._step.native.get(var)) for var in results if self._roles.loops)
        bad = [var for var, own in held if own is not None and own.counts().bad]
        return self._interface.flow.ancestors(bad)

    def _real_counts(self, output: StepOutput, interpreter: Interpreter) -> Counts | None:
        if interpreter.spoiled is not None:
            return interpreter.spoiled[1].get(output.var)
        held = self._step.native.get(output.var)
        return None if held is None or held.is_lost() else held.counts()

    def _differences(self, interpreter: Interpreter) -> list[_Difference]:
        differences = []
        for output in self._outputs(interpreter):
            real, value = self._real_counts(output, interpreter), interpreter.value(output.var)
            if real is not None and value is not None and real.bad != value.counted().bad:
                differences.append(_Difference(output, real.bad))
        return differences

    def _outputs(self, interpreter: Interpreter) -> list[StepOutput]:
        """Leaves out an input that was donated before it could be copied."""
        step, outputs = self._step, self._interface.outputs
        outputs = [x for x in outputs if x.var not in step.leaves or step.is_readable(x.var)]
        if interpreter.spoiled is None:
            return outputs
        loop = interpreter.spoiled[0]
        state = [
            StepOutput(f"new.{self._input_of(loop, at).name}", "state", loop.outputs[at])
            for at in self._roles.loops[loop]
        ]
        return [x for x in outputs if x.previous is None and x.var not in loop.outputs] + state

    def _input_of(self, loop: Loop, at: int) -> StepInput:
        """An input of a training loop's iteration, named after the step's input or result."""
        interface, var = self._interface, loop.inputs[at]
        origins, trained = interface.flow.passed_from(var), self._roles.loops[loop]
        given = next((entry for entry in interface.inputs if entry.var in origins), None)
        if at >= loop.carries:
            given = given or StepInput(f"batch.{at - loop.carries}", "batch", var, is_guess=True)
            return given._replace(batch_axis=max(given.batch_axis - 1, 0))
        onward = interface.flow.passed_to(loop.outputs[at])
        result = next((x.name for x in interface.outputs if x.var in onward), f"result.{at}")
        name = given.name if given else f"carry.{result.partition('.')[2]}".rstrip(".")
        return StepInput(name, trained.get(at, "buffer"), given.var if given else var)

    def _explain_fusion(self, differences: list[_Difference]) -> None:
        """XLA contracts and reorders arithmetic across ops, which can make or hide a NaN."""
        unfused, fused = self._interpreter, self._run(self._interpreter)
        is_closer = len(self._differences(fused)) < len(differences)
        made = [output for output, is_real in differences if is_real]
        hidden = [output for output, is_real in differences if not is_real]
        # The fused run is written if XLA hides a NaN, so that the replay is as finite as the step.
        # If XLA makes one, the unfused run is written, and what-ifs find the rewrite.
        self._matches_real_step = is_closer and bool(hidden)
        if self._matches_real_step:
            self._interpreter, self._unfused = fused, unfused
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
        """Stores the counts of the real step's outputs, and of its other calls' results."""
        interpreter, step = self._interpreter, self._step
        graph, names = interpreter.export.graph, {x.var: x.name for x in step.results}
        seen = {
            var: (names.get(var, "result"), view, held.counts())
            for var, held in step.native.items()
            if (view := interpreter.views.get(var)) and not (interpreter.spoiled or held.is_lost())
        }
        for output in reversed(self._outputs(interpreter)):
            real, value = self._real_counts(output, interpreter), interpreter.value(output.var)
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
        line = f" at {os.path.basename(frame['file'])}:{frame['line']}" if frame else ""
        return f" in {birth.op.name}{line}"

    def _add_inputs(self) -> None:
        inputs = {x.name: (x, self._interpreter.value(x.var)) for x in self._interface.inputs}
        for place, start in self._interpreter.starts.items():
            entry = self._input_of(*place)
            inputs[entry.name] = entry, start
        for (name, role, _, axis, is_guess), value in inputs.values():
            if value is not None and value.view is not None:
                # In a step without a fault, state that holds NaN is only a placeholder.
                is_idle = role != "batch" and not self.reading.faults and value.counted().nan
                role = "constant" if is_idle else role
                self.graph.add_input(name, role, value.view, axis, guessed=is_guess)

    def _counts(self, output: StepOutput) -> Counts | None:
        """The counts that an output had in the real step, if they are known."""
        real = self._real_counts(output, self._interpreter)
        if real is not None or not self._matches_real_step:
            return real
        value = self._interpreter.value(output.var)
        return None if value is None else value.counted()

    def _is_bad(self, output: StepOutput) -> bool:
        return (self._counts(output) or arrays.FINITE).bad

    def _kind(self, output: StepOutput) -> str | None:
        counts = self._counts(output) or arrays.FINITE
        if not counts.bad:
            return None
        if output.role == "state" and output.previous is None:
            return "state"
        before = None if output.previous is None else self._step.native[output.previous].counts()
        value = self._interpreter.value(output.var)
        is_tested = output.role == "fetched" and output.var not in self._step.fetched
        if is_tested and output.var.size > 1 and value is not None and value.birth is None:
            # The program only tests its input for missing values.
            return None
        is_mask = value is not None and value.counted().bad and _is_mask(value.birth)
        # An infinity in state is a mask only if an op filled it in: it may be the batch's.
        is_mask = is_mask and bool(
            before is None or isinstance(output.var, Fill) or (value and value.birth)
        )
        return fault_kind(self._roles.of(output), before, counts, is_mask and not counts.nan)

    def _is_filled(self, output: StepOutput) -> bool:
        value = self._interpreter.value(output.var)
        return bool(value and value.birth and any(map(math.isnan, value.birth.op.fills)))

    def _has_changed(self, new: Var, old: Var) -> bool:
        after, before = self._interpreter.value(new), self._interpreter.value(old)
        real = None if self._matches_real_step else self._step.native.get(new)
        if real is not None and before is not None and not real.is_lost():
            # The compiled step may have skipped an update that its ops, one by one, make.
            return not np.array_equal(real.data(), before.data)
        return after is None or before is None or not np.array_equal(after.data, before.data)

    def _unscaled(self, output: StepOutput) -> StepOutput:
        """A loss times its scale is allowed to overflow."""
        if output.role != "loss" or not self._is_bad(output):
            return output
        return output._replace(var=self._roles.unscaled.get(output.var, output.var))

    def _add_outputs(self) -> Reading:
        roles, interface = self._roles, self._interface
        outputs = list(map(self._unscaled, self._outputs(self._interpreter)))
        kinds = {output: kind for output in outputs if (kind := self._kind(output))}
        if not {"loss", "gradient"}.isdisjoint(kinds.values()):
            # A NaN that the program returns on purpose only marks the step as bad.
            kinds = {x: y for x, y in kinds.items() if y != "returned" or not self._is_filled(x)}
        found, has_recovered = set(kinds.values()), False
        updates = any(self._has_changed(*pair) for pair in roles.trained.items())
        if roles.loops and "gradient" not in found:
            goes_on = updates or not roles.trained
            updates = goes_on and (self._interpreter.has_updated_badly or "loss" not in found)
            has_recovered = goes_on and not updates
        elif "gradient" in found and "state" not in found:
            # The program has kept the bad gradients out of its state.
            if "loss" not in found and (updates or self._options.excuses_gradients):
                kinds = self._without_gradients(kinds, with_results=not updates)
            else:
                has_recovered, updates = updates and bool(roles.loops), False
        names, faults = UniqueNames(), []
        for output in outputs:
            value, is_bad = self._interpreter.value(output.var), self._is_bad(output)
            if value is None or value.view is None or (output.role == "fetched" and not is_bad):
                continue
            name = names.take(output.name)
            counts = self._counts(output) if output.var.is_inexact else None
            if is_bad and interface.is_unseen(output):
                self.notes.append(f"{name} was computed out of sight, as in another thread.")
            else:
                is_excused = is_bad and output not in kinds
                self.graph.add_output(name, output.role, value.view, counts, is_excused)
            if output in kinds:
                faults.append({"kind": kinds[output], "name": name})
        for name, _, var, *_ in interface.inputs:
            if var in roles.trained_inputs and self._step.native[var].counts().nan:
                faults.append({"kind": "state", "name": name})
        return Reading(faults, trains=roles.trains, updates=updates, has_recovered=has_recovered)

    def _without_gradients(
        self, kinds: dict[StepOutput, str], with_results: bool
    ) -> dict[StepOutput, str]:
        self.notes.append("Gradients held NaN or Inf; the program kept them out and went on.")
        starts = [output.var for output, kind in kinds.items() if kind == "gradient"]
        # Results that derive from them, such as their norm, are excused too.
        derived = self._interface.flow.descendants(
            [*starts, *self._roles.unscaled], lambda _: with_results
        )
        return {output: kind for output, kind in kinds.items() if output.var not in derived}


def _is_mask(birth: Birth | None) -> bool:
    """Whether an infinity was there from the start, or an op was told to fill it in."""
    if birth is None:
        return True
    return not birth.op.inputs or math.inf in birth.op.fills
