"""The inputs, outputs and faults of a finished step."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from nanhunt.step.rule import Reading, read_outputs, spoils_state
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.batch import find_batch
from nanhunt.tensorflow.capture.builder import Gradient, VariableState, leaf_of
from nanhunt.tensorflow.capture.raising_op import find_raising_op
from nanhunt.tensorflow.capture.recorded_step import RecordedStep
from nanhunt.tensorflow.capture.updates import Updates, downstream, is_loss_scaling
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.errors import is_static_assertion
from nanhunt.tensorflow.core.op_context import SourceLine, Stack
from nanhunt.tensorflow.core.op_kinds import writes_variable
from nanhunt.tensorflow.core.state_variables import find_state, handle_of
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.core.values import Buffer, Value
from nanhunt.trace.counts import Counts
from nanhunt.trace.names import UniqueNames

# Ops that only move values. A NaN label that passes through them is still a label.
_MOVES = frozenset(
    {"Cast", "StridedSlice", "Slice", "GatherV2", "ConcatV2", "Pack", "Unpack", "Transpose", "Fill"}
)
# A function may run a whole epoch. Beyond this many losses, only the bad ones become outputs.
_MAX_LOSSES = 16


class StepInput(NamedTuple):
    name: str
    role: str
    value: Value
    batch_axis: int = 0
    is_guess: bool = False


class StepOutput(NamedTuple):
    name: str
    role: str
    value: Value
    counts: Counts | None
    is_symptom: bool
    excused: bool = False


class Outcome:
    def __init__(self, step: RecordedStep) -> None:
        self._step = step
        builder = self.builder = step.built()
        self.inputs: list[StepInput] = []
        self.outputs: list[StepOutput] = []
        self.input_names = UniqueNames()
        raising = find_raising_op(builder, step.error)
        self.is_shape_error = raising.tests_shape if raising else is_static_assertion(step.error)
        self.raised = None if self.is_shape_error else raising
        self._output_names = UniqueNames()
        self._state = find_state(builder.variables)
        self.settings = [setting for each in self._state.values() for setting in each.settings]
        self._batch = find_batch(step, builder)

        # By name: the outputs whose NaN or Inf is deliberate, and the state that counts as a
        # result.
        self.placeholders: set[str] = set()
        self._result_like: set[str] = set()
        # The variable that holds a hand-written loss scale.
        self.scale_key: VariableKey | None = None
        self._is_scaled = False
        self._has_gradients = bool(tensors.trained or builder.differentiations or step.has_tape)

        targets, gradients = self._differentiated()
        sources = {each.source for each in gradients if isinstance(each.source, VariableKey)}
        self._written = {
            key: state.current.buffer
            for key, state in builder.variables.items()
            if state.current is not None and state.current is not state.initial
        }
        self._trained = sources | (tensors.trained & self._written.keys())
        new_parameters = {
            self._written[key]: self._state[key].name
            for key in self._trained & self._written.keys()
        }
        flowing = {each.given.buffer for each in gradients if each.source in sources}
        self.updates = Updates(builder.ops, flowing, new_parameters, self.frame_names)
        self._computed_inf = self._buffers_with_computed_inf()
        state = self._state_outputs(downstream(builder.ops, new_parameters))
        for entry in self._batch.values():
            self.inputs.append(StepInput(self.input_names.take(entry.name), "batch", *entry[1:]))

        stopped_at = [] if builder.differentiations else self._before_gradient()
        losses = self._losses(targets or stopped_at)
        self._trains = bool(self._trained or stopped_at)
        self._applies_update = bool(new_parameters) and not self._is_guarded(
            flowing.union(output.value.buffer for output in losses), set(new_parameters)
        )
        self._has_scaler = self._is_scaled and self.updates.tested_gradients
        is_nonfinite = any(output.is_symptom for output in (*losses, *state))
        self.is_routine_skip = (
            self._has_scaler and not is_nonfinite and step.options.excuses_gradients
        )
        for output in (*losses, *self._gradient_outputs(gradients), *state):
            self._add(output)
        self.is_routine_skip &= any(each.value.is_bad for each in gradients)
        self._add_returned(downstream(builder.ops, flowing if self.is_routine_skip else ()))
        self._add_notes()

    def reading(self) -> Reading:
        """The step's faults. If nothing is trained, a loss and gradients are mere results."""
        outputs = [
            output._replace(role="returned")
            if output.name in self._result_like
            or (output.role in ("loss", "gradient") and not self._trains)
            else output
            for output in self.outputs
        ]
        facts = {
            "trains": self._trains,
            "updates": self._applies_update,
            "has_scaler": self._has_scaler,
        }
        return read_outputs(outputs, self.raised and self.raised.name, self._step.error, **facts)

    def compiled_results(self) -> list[tuple[str, Value, Counts]]:
        """The functions' results and new state, if any is bad natively but finite op by op."""
        seen = {
            value.buffer: ("result", value, value.buffer.native_counts)
            for op in self.builder.ops
            for value in op.results
            if value.buffer.native_counts is not None
        }
        for name, role, value, counts, *_ in reversed(self.outputs):
            is_real = role == "state" or value.buffer in seen
            if is_real and counts is not None and value.buffer.producer is not None:
                seen[value.buffer] = name, value, counts
        differs = any(
            real.bad and not (buffer.has_nan or buffer.has_inf)
            for buffer, (_, _, real) in seen.items()
        )
        return list(seen.values()) if differs else []

    def frame_names(self, stack: Stack) -> list[tuple[str, str]]:
        """The file and function of each frame."""
        entries: Any = stack
        if entries and isinstance(entries[0], SourceLine):
            return [(line.file, line.function) for line in entries]
        stacks = self._step.stacks
        return list(zip(stacks.files(entries), stacks.functions(entries), strict=True))

    def _add(self, output: StepOutput) -> None:
        counts = output.counts
        if counts is not None and self.builder.has_other_draws:
            counts = counts._replace(max_abs=None)
        name = self._output_names.take(output.name)
        self.outputs.append(output._replace(name=name, counts=counts))

    def _state_outputs(self, from_new_parameters: set[Buffer]) -> list[StepOutput]:
        outputs = []
        read = {
            value.buffer
            for op in self.builder.ops
            for value in op.operands[1 if writes_variable(op.kind) else 0 :]
        }
        for key, (name, role, handle, is_metric, _) in self._state.items():
            self.input_names.take(name)
            state, real = self.builder.variables.get(key), self._step.final.get(key)
            if state is None and handle is not None:
                real = tensors.read_variable(handle, key)
                unread = None if real is None else leaf_of(real, "state")
                state = VariableState(unread, unread)
            if state is None or state.initial is None or state.current is None:
                continue
            self.inputs.append(StepInput(name, role, state.initial))
            name, before, new = f"new.{name}", state.initial.buffer, state.current.buffer
            counts = state.current.counts if real is None else tensors.count(real)
            if role == "parameter" and key in self._written and key not in self._trained:
                role = "buffer"
            # Where nothing is trained, what a step leaves in a variable is one of its results.
            is_metric |= not (self._has_gradients or before in read or new is before)
            is_set = new is not before and self._is_from_constants(new, counts)
            is_used = (is_metric or before in read) and not is_set
            is_symptom = spoils_state(role, before.counts, counts, is_used)
            if is_metric or (role == "buffer" and new in from_new_parameters):
                # A metric or an average of the weights. It stays NaN, so only its first NaN is a
                # symptom.
                self._result_like.add(name)
                is_symptom &= not state.initial.is_bad
            elif role == "buffer" and counts and counts.bad and not is_used:
                self.placeholders.add(name)
            excused = bool(counts and counts.nan) and not is_symptom
            outputs.append(StepOutput(name, "state", state.current, counts, is_symptom, excused))
        return outputs

    def _is_from_constants(self, buffer: Buffer, counts: Counts | None) -> bool:
        """Whether its NaN and Inf come from constants.

        If `counts` has NaN and `buffer` has none, the compiler made them.
        """
        if counts and counts.nan:
            return buffer.has_nan and self._source_of(buffer).is_constant
        return buffer.has_inf and (buffer not in self._computed_inf or buffer.producer is None)

    def _source_of(self, buffer: Buffer) -> Buffer:
        """Follows NaN and Inf back through ops that only move values."""
        while buffer.producer and buffer.producer.kind in _MOVES and not buffer.producer.is_birth:
            bad = {value.buffer for value in buffer.producer.operands if value.is_bad}
            if len(bad) != 1:
                break
            (buffer,) = bad
        return buffer

    def _before_gradient(self) -> list[Value]:
        """The bad loss of a step that opened a tape, but stopped before it took a gradient."""
        returned = [self._value_of(item) for _, item in self._step.returned]
        seen = [*self.builder.bad_tests, *self.builder.bad_fetches, *filter(None, returned)]
        bad = [x for x in seen if x.is_bad and self._source_of(x.buffer).producer is not None]
        scalars = [value for value in bad if value.buffer.size == 1]
        return (scalars or (bad if self._step.error else []))[:1] if self._step.has_tape else []

    def _is_guarded(self, faults: set[Buffer], new_parameters: set[Buffer]) -> bool:
        """Whether the update depends on a test of a bad loss or gradient, as with `tf.where`."""
        ops = self.builder.ops
        tested = downstream(ops, faults) & {value.buffer for value in self.builder.bad_tests}
        answers = [
            result.buffer
            for op in ops
            if any(value.buffer in tested for value in op.operands)
            for result in op.results
            if not result.buffer.dtype.is_inexact
        ]
        is_branched = any(op.kind in ("If", "Case") for op in ops) and bool(answers)
        return is_branched or not downstream(ops, answers).isdisjoint(new_parameters)

    def _differentiated(self) -> tuple[list[Value], list[Gradient]]:
        """The targets and gradients. Those of inputs count only if no variable has a gradient."""
        found = self.builder.differentiations
        trains = any(isinstance(each.source, VariableKey) for _, row in found for each in row)
        targets: list[Value] = []
        gradients: list[Gradient] = []
        for values, row in found:
            wanted = [each for each in row if isinstance(each.source, VariableKey) or not trains]
            targets += values if wanted or not trains else ()
            gradients += wanted
        return targets, gradients

    def _losses(self, targets: list[Value]) -> list[StepOutput]:
        named = [self._value_of(loss) for loss in self._step.losses]
        losses: list[Value] = [value for value in named if value is not None]
        for target in () if losses else targets:
            target = self._before_scaling(target)
            if target not in losses and (len(losses) < _MAX_LOSSES or target.is_bad):
                losses.append(target)
        return [StepOutput("loss", "loss", loss, loss.counts, loss.is_bad) for loss in losses]

    def _before_scaling(self, target: Value) -> Value:
        """The loss without its loss scale, since the scaled loss is allowed to overflow."""
        producer = target.buffer.producer
        if producer is None or producer.kind != "Mul":
            return target
        loss = next((value for value in producer.operands if value.buffer.producer), None)
        factors = [_uncast(value.buffer) for value in producer.operands if value is not loss]
        is_by_hand = self.updates.tested_gradients and any(map(self._is_loss_scale, factors))
        if loss is None or not (is_by_hand or is_loss_scaling(producer, self.frame_names)):
            return target
        self._is_scaled = True
        return loss

    def _is_loss_scale(self, factor: Buffer) -> bool:
        """Whether it is a variable that the step updates, or a power of two given as input."""
        for key, state in self.builder.variables.items():
            if state.initial and state.initial.buffer is factor and key not in self._trained:
                self.scale_key = key if key in self._written else self.scale_key
        size = factor.counts and factor.counts.max_abs or 0
        is_given = factor.producer is None and not factor.is_constant and factor.size == 1
        return is_given and (
            self.scale_key is not None or (size > 1 and math.frexp(size)[0] == 0.5)
        )

    def _gradient_outputs(self, gradients: list[Gradient]) -> list[StepOutput]:
        """One output for each source: its first bad gradient, or else its last."""
        chosen: dict[VariableKey | int, Gradient] = {}
        for gradient in gradients:
            earlier = chosen.get(gradient.source)
            if earlier is None or not earlier.value.is_bad:
                chosen[gradient.source] = gradient
        outputs = []
        for gradient in chosen.values():
            name, value = f"grad.{self._source_name(gradient)}", gradient.value
            excused = value.is_bad and self.is_routine_skip
            outputs.append(
                StepOutput(
                    name, "gradient", value, value.counts, value.is_bad and not excused, excused
                )
            )
        return outputs

    def _source_name(self, gradient: Gradient) -> str:
        source = gradient.source
        if isinstance(source, VariableKey):
            return self._state[source].name if source in self._state else source.name
        if source in self._batch:
            return self._batch[source].name
        names = self._step.tensor_names | self.builder.argument_names
        return names.get(source, "source")

    def _value_of(self, item: Any) -> Value | None:
        handle = None if isinstance(item, internals.EagerTensor) else handle_of(item)
        if handle is not None:
            key = tensors.variable_key(handle)
            state = self.builder.variables.get(key) if key else None
            return state.current if state else self.builder.value_of(tf.convert_to_tensor(item))
        item = item.values if isinstance(item, tf.IndexedSlices) else item
        return self.builder.value_of(item) if isinstance(item, internals.EagerTensor) else None

    def _add_returned(self, discarded: set[Buffer]) -> None:
        """Adds the returned and fetched values.

        `discarded` has what was computed from gradients that a loss scaler dropped, which is
        excused.
        """
        builder = self.builder
        returned = [(name, "returned", self._value_of(item)) for name, item in self._step.returned]
        known = {output.value.buffer for output in self.outputs if output.role != "state"}
        tested = () if self._step.has_tape or self._trains or self.raised else self._tested()
        fetched = [
            x for x in dict.fromkeys((*builder.bad_fetches, *tested)) if x.buffer not in known
        ]
        returned += [("fetched", "fetched", value) for value in fetched]
        metrics = (x.initial for key, x in builder.variables.items() if self._state[key].is_metric)
        stale = downstream(builder.ops, (x.buffer for x in metrics if x and x.is_bad))
        for name, role, value in returned:
            if value is not None:
                counts, buffer, is_bad = value.counts, value.buffer, value.is_bad
                is_passed_on = self._source_of(buffer).producer is None
                is_placeholder = is_passed_on and not self._step.counts_data
                is_placeholder |= not is_passed_on and self._is_from_constants(buffer, counts)
                excused = is_bad and (buffer in discarded or buffer in stale)
                is_symptom = is_bad and not (is_placeholder or excused)
                excused |= is_placeholder and bool(counts and counts.nan)
                self._add(StepOutput(name, role, value, counts, is_symptom, excused))
                self.placeholders.update([name] if is_bad and is_placeholder else ())

    def _tested(self) -> list[Value]:
        """The bad values behind the booleans and counts that Python read."""
        wanted: set[Buffer] = set()
        found = []
        for op in reversed(self.builder.ops if self.builder.bad_tests else ()):
            if op.kind == "numpy" or not wanted.isdisjoint(x.buffer for x in op.results):
                wanted.update(x.buffer for x in op.operands if not x.buffer.dtype.is_inexact)
                found += [value for value in op.operands if value in self.builder.bad_tests]
        return found

    def _buffers_with_computed_inf(self) -> set[Buffer]:
        """The buffers with an Inf that does not come from a constant or the starting state."""
        suspect = {value.buffer for value in self.builder.leaves.values() if value.is_bad}
        for op in self.builder.ops:
            if op.is_birth or any(value.buffer in suspect for value in op.operands):
                suspect.update(value.buffer for value in op.results if value.buffer.has_inf)
        return suspect

    def _add_notes(self) -> None:
        step = self._step
        if step.error is not None and self.raised is None:
            error = f"{type(step.error).__name__}: {step.error}".splitlines()[0].rstrip(": ")
            step.note(f"The step ended early, outside any op, with {error}")
        if self.is_routine_skip:
            step.note("Gradients held NaN or Inf, and a loss scaler left out the update.")
        if self.builder.unpinned:
            step.note(f"{self.builder.unpinned} operands were not pinned, for lack of room.")


def _uncast(buffer: Buffer) -> Buffer:
    while buffer.producer is not None and buffer.producer.kind == "Cast":
        buffer = buffer.producer.operands[0].buffer
    return buffer
