"""The inputs, outputs and symptom of a finished step."""

from typing import Any, NamedTuple

import tensorflow as tf

from nanhunt.tensorflow import internals, tensors
from nanhunt.tensorflow.batch import find_batch
from nanhunt.tensorflow.builder import Gradient, VariableState, leaf_of
from nanhunt.tensorflow.names import find_state, handle_of
from nanhunt.tensorflow.origin import Line, Stack
from nanhunt.tensorflow.step import Step
from nanhunt.tensorflow.tensors import VariableKey
from nanhunt.tensorflow.updates import Updates, is_loss_scaling
from nanhunt.tensorflow.values import Buffer, Call, Value
from nanhunt.trace.counts import Counts
from nanhunt.trace.names import UniqueNames

_SYMPTOM_ORDER = ("loss", "gradient", "state", "returned", "fetched")
# A function may run a whole epoch. Of its further losses only the bad ones are outputs.
_MAX_LOSSES = 16
_NATIVE_ONLY = (
    "The compiled step gave NaN or Inf where the same ops, run one by one, do not. Fused "
    "multiply-adds and reordered arithmetic can do that."
)


class Input(NamedTuple):
    name: str
    role: str
    value: Value
    batch_axis: int = 0


class Output(NamedTuple):
    name: str
    role: str
    value: Value
    counts: Counts | None
    is_symptom: bool
    excused: bool = False


class Outcome:
    def __init__(self, step: Step) -> None:
        self._step = step
        builder = self.builder = step.built()
        self.inputs: list[Input] = []
        self.outputs: list[Output] = []
        self.input_names = UniqueNames()
        self.raised = self._raising_call()
        self._output_names = UniqueNames()
        self._state = find_state(builder.variables)
        self._batch = find_batch(step, builder)

        state = self._state_outputs()
        for name, value, axis in self._batch.values():
            self.inputs.append(Input(self.input_names.take(name), "batch", value, axis))
        targets, gradients = self._differentiated()
        new_parameters = {
            state[gradient.source].value.buffer: self._state[gradient.source].name
            for gradient in gradients
            if isinstance(gradient.source, VariableKey) and gradient.source in state
        }
        flowing = {each.given.buffer for each in gradients if isinstance(each.source, VariableKey)}
        self.updates = Updates(builder.calls, flowing, new_parameters, self.places)
        spoiled = {key for key, output in state.items() if output.is_symptom}
        gradient_outputs, excused = self._gradient_outputs(gradients, spoiled)
        for output in (*self._losses(targets, bool(excused)), *gradient_outputs, *state.values()):
            self._add(output)
        self._add_returned(excused)
        self._add_notes()

    def symptom(self) -> dict[str, str] | None:
        if self.raised is not None:
            return {"kind": "raised", "name": self.raised[0].kind}
        for role in _SYMPTOM_ORDER:
            for output in self.outputs:
                if output.role == role and output.is_symptom:
                    return {"kind": role, "name": output.name}
        if isinstance(self._step.error, Exception):
            return {"kind": "raised", "name": type(self._step.error).__name__}
        return None

    def places(self, stack: Stack) -> list[tuple[str, str]]:
        entries: Any = stack
        if entries and isinstance(entries[0], Line):
            return [(line.file, line.function) for line in entries]
        stacks = self._step.stacks
        return list(zip(stacks.files(entries), stacks.functions(entries), strict=True))

    def _add(self, output: Output) -> None:
        counts = output.counts
        if counts is not None and self.builder.has_other_draws:
            counts = counts._replace(max_abs=None)
        name = self._output_names.take(output.name)
        self.outputs.append(output._replace(name=name, counts=counts))

    def _raising_call(self) -> tuple[Call, Exception] | None:
        """The op whose exception ended the step. Keras and tf.function raise copies of it."""
        failed, error = self.builder.failed, self._step.error
        while failed is not None and error is not None:
            if type(error) is type(failed[1]):
                return failed
            error = error.__cause__ or error.__context__
        return None

    def _state_outputs(self) -> dict[VariableKey, Output]:
        outputs = {}
        for key, (name, role, handle) in self._state.items():
            self.input_names.take(name)
            state, real = self.builder.variables.get(key), self._step.final.get(key)
            if state is None and handle is not None:
                real = tensors.read_variable(handle, key)
                unread = None if real is None else leaf_of(real, "state")
                state = VariableState(unread, unread)
            if state is None or state.initial is None or state.current is None:
                continue
            self.inputs.append(Input(name, role, state.initial))
            counts = state.current.counts if real is None else tensors.count(real)
            went_bad = _went_bad(state.initial.buffer.counts, counts)
            outputs[key] = Output(f"new.{name}", "state", state.current, counts, went_bad)
        return outputs

    def _differentiated(self) -> tuple[list[Value], list[Gradient]]:
        """The gradient of an input matters only to a program that trains nothing."""
        found = self.builder.differentiations
        trains = any(isinstance(each.source, VariableKey) for _, row in found for each in row)
        targets: list[Value] = []
        gradients: list[Gradient] = []
        for values, row in found:
            wanted = [each for each in row if isinstance(each.source, VariableKey) or not trains]
            targets += values if wanted or not trains else ()
            gradients += wanted
        return targets, gradients

    def _losses(self, targets: list[Value], discarded: bool) -> list[Output]:
        named = [self._value_of(loss) for loss in self._step.losses]
        losses: list[Value] = [value for value in named if value is not None]
        for target in () if losses else targets:
            target = self._before_scaling(target, discarded)
            if target not in losses and (len(losses) < _MAX_LOSSES or target.is_bad):
                losses.append(target)
        return [Output("loss", "loss", loss, loss.counts, loss.is_bad) for loss in losses]

    def _before_scaling(self, target: Value, discarded: bool) -> Value:
        """The product with a loss scale is allowed to overflow."""
        producer = target.buffer.producer
        if producer is None or producer.kind != "Mul":
            return target
        if not (is_loss_scaling(producer, self.places) or (discarded and target.is_bad)):
            return target
        return next((value for value in producer.operands if value.buffer.producer), target)

    def _gradient_outputs(
        self, gradients: list[Gradient], spoiled: set[VariableKey]
    ) -> tuple[list[Output], set[Buffer]]:
        """Of several gradients of one source: the first bad one, or else the last."""
        chosen: dict[VariableKey | int, Gradient] = {}
        for gradient in gradients:
            earlier = chosen.get(gradient.source)
            if earlier is None or not earlier.value.is_bad:
                chosen[gradient.source] = gradient
        may_excuse = self.updates.tested_gradients and self._step.options.excuses_gradients
        outputs, excused = [], set()
        for source, gradient in chosen.items():
            value = gradient.value
            is_excused = value.is_bad and may_excuse and source not in spoiled
            if is_excused:
                excused.add(gradient.given.buffer)
            name = f"grad.{self._source_name(gradient)}"
            is_symptom = value.is_bad and not is_excused
            outputs.append(Output(name, "gradient", value, value.counts, is_symptom, is_excused))
        return outputs, excused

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

    def _add_returned(self, excused: set[Buffer]) -> None:
        returned = [(name, "returned", self._value_of(item)) for name, item in self._step.returned]
        if not self.builder.differentiations:
            fetched = dict.fromkeys(self.builder.bad_fetches)
            returned += [("fetched", "fetched", value) for value in fetched]
        suspect = self._suspect_buffers() if returned else set()
        if excused:
            # A norm of the discarded gradients is as harmless as they are.
            excused = excused | {
                value.buffer for call in self.updates.scopes for value in call.results
            }
        for name, role, value in returned:
            if value is not None:
                is_excused = value.is_bad and value.buffer in excused
                counts, buffer = value.counts, value.buffer
                is_news = bool(counts and counts.nan) or buffer in suspect or not buffer.has_inf
                is_symptom = value.is_bad and is_news and not is_excused
                self._add(Output(name, role, value, counts, is_symptom, is_excused))

    def _suspect_buffers(self) -> set[Buffer]:
        """Those whose infinities do not all come from constants and starting state."""
        suspect = {value.buffer for value in self.builder.leaves.values() if value.is_bad}
        for call in self.builder.calls:
            if call.is_birth or any(value.buffer in suspect for value in call.operands):
                suspect.update(value.buffer for value in call.results if value.buffer.has_inf)
        return suspect

    def _add_notes(self) -> None:
        step = self._step
        if step.error is not None and self.raised is None:
            error = f"{type(step.error).__name__}: {step.error}".splitlines()[0].rstrip(": ")
            step.note(f"The step ended early, outside any op, with {error}")
        if any(output.excused for output in self.outputs):
            step.note("Gradients held NaN or Inf; the program tested them and went on.")
        if self.builder.unpinned:
            step.note(f"{self.builder.unpinned} operands were not pinned, for lack of room.")
        failing = [output.value.buffer for output in self.outputs if output.is_symptom]
        reproduced = any(buffer.has_nan or buffer.has_inf for buffer in failing)
        if failing and not reproduced and not self.builder.has_other_draws:
            step.note(_NATIVE_ONLY)


def _went_bad(before: Counts | None, after: Counts | None) -> bool:
    """NaN in state is always a failure, and Inf only where it is new."""
    if after is None:
        return False
    return after.nan > 0 or after.inf > (before.inf if before else 0)
