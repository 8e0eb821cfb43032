"""Runs a step's program, and judges its outputs by what the real step computed."""

from typing import NamedTuple

from nanhunt.jax import arrays, gradients
from nanhunt.jax.export import Export
from nanhunt.jax.outline import Outline, Output
from nanhunt.jax.program import Fill
from nanhunt.jax.runner import Runner
from nanhunt.jax.translation import Translation
from nanhunt.jax.values import Birth, Value
from nanhunt.step.recorder import RecorderOptions
from nanhunt.trace.counts import Counts
from nanhunt.trace.names import UniqueNames

_SYMPTOM_ORDER = ("loss", "gradient", "state", "returned", "fetched")


class _Difference(NamedTuple):
    """An output that is finite in only one of the real step and a run of its program."""

    output: Output
    is_real: bool


class Outcome:
    def __init__(self, step: Translation, outline: Outline, options: RecorderOptions) -> None:
        self._step, self._outline, self._options = step, outline, options
        self.notes = list(step.notes)
        self.symptom: dict[str, str] | None = None
        self._excused: set[Output] = set()
        self._runner = self._run(None)
        self._is_faithful = True
        if differences := self._differences(self._runner):
            self._explain_fusion(differences)
        self.graph = self._runner.export.graph
        self._add_inputs()
        self._add_outputs()
        self.notes += self._runner.notes
        if unpinned := self._runner.export.unpinned:
            self.notes.append(f"{unpinned} operands were not pinned, for lack of room.")

    @property
    def discarded_gradients(self) -> bool:
        return bool(self._excused)

    def _run(self, unfused: Runner | None) -> Runner:
        step, outline = self._step, self._outline
        watched = {output.var for output in outline.outputs}
        watched.update(gradients.before_scaling(outline.flow, loss) for loss in outline.losses)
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
                self.graph.add_input(name, role, value.view, batch_axis)

    def _counts(self, output: Output) -> Counts | None:
        """What the real step had, as far as that is known."""
        real = self._real_counts(output)
        if real is not None or not self._is_faithful:
            return real
        value = self._runner.value(output.var)
        return None if value is None else value.counted()

    def _excuse_gradients(self) -> None:
        """A finiteness test kept the bad gradients out of the parameters."""
        flow, outputs = self._outline.flow, self._outputs()
        bad = [out for out in outputs if out.role == "gradient" and self._is_bad(out)]
        if not (bad and self._options.excuses_gradients):
            return
        if not (
            gradients.is_tested(flow, [output.var for output in bad]) or self._may_test_on_host()
        ):
            return
        spoiled = {out.var for out in outputs if out.role == "state" and self._is_symptom(out)}
        self._excused = {output for output in bad if output.partner not in spoiled}
        # Such as the norm of the gradients, returned for a log.
        derived = flow.spread([output.var for output in self._excused], lambda op: True)
        self._excused.update(
            out for out in outputs if out.role == "returned" and out.var in derived
        )
        if self._excused:
            self.notes.append("Gradients held NaN or Inf; the program tested them and went on.")

    def _may_test_on_host(self) -> bool:
        """NumPy reads arrays out of our sight, so a scaled loss and the caller's words must do."""
        step, outline = self._step, self._outline
        scaled = (
            gradients.before_scaling(outline.flow, loss) is not loss for loss in outline.losses
        )
        return any(scaled) and any(map(step.sources.mentions_finiteness, step.callers))

    def _is_bad(self, output: Output) -> bool:
        return (self._counts(output) or arrays.FINITE).bad

    def _is_symptom(self, output: Output) -> bool:
        counts = self._counts(output) or arrays.FINITE
        if not counts.bad or output in self._excused:
            return False
        if counts.nan or output.role in ("loss", "gradient"):
            return True
        if output.partner is not None:
            return counts.inf > self._step.native[output.partner].counts().inf
        value = self._runner.value(output.var)
        return value is None or not value.counted().bad or not _is_mask(value.birth)

    def _add_outputs(self) -> None:
        self._excuse_gradients()
        names, symptoms = UniqueNames(), []
        for output in self._outputs():
            if output.role == "loss" and self._excused and self._is_bad(output):
                output = output._replace(
                    var=gradients.before_scaling(self._outline.flow, output.var)
                )
            value = self._runner.value(output.var)
            if value is None or value.view is None:
                continue
            if output.role == "fetched" and not self._is_bad(output):
                continue
            name = names.take(output.name)
            counts = self._counts(output) if output.var.is_inexact else None
            excused = output in self._excused and self._is_bad(output)
            if self._is_bad(output) and self._outline.is_unseen(output):
                self.notes.append(f"{name} was computed out of sight, as in another thread.")
            else:
                self.graph.add_output(name, output.role, value.view, counts, excused)
            if self._is_symptom(output):
                symptoms.append({"kind": output.role, "name": name})
        for name, role, var, _ in self._outline.inputs:
            if role != "batch" and self._step.native[var].counts().nan:
                symptoms.append({"kind": "state", "name": name})
        self.symptom = min(symptoms, key=lambda s: _SYMPTOM_ORDER.index(s["kind"]), default=None)


def _is_mask(birth: Birth | None) -> bool:
    """Whether an infinity was there from the start, or an op was told to fill it in."""
    if birth is None:
        return True
    fills = [var for eqn in birth.op.eqns for var in eqn.inputs if isinstance(var, Fill)]
    return not birth.op.inputs or any(abs(fill.value) == float("inf") for fill in fills)
