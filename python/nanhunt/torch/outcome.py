"""The inputs, outputs and symptom of a finished step."""

import os
from typing import NamedTuple

from nanhunt.torch import tensors
from nanhunt.torch.log import Call, Observed, Ref
from nanhunt.torch.memory import Place
from nanhunt.torch.names import Names
from nanhunt.torch.step import Step
from nanhunt.trace.names import UniqueNames
from nanhunt.trace.source import is_user_file

_SYMPTOM_ORDER = ("loss", "gradient", "state", "returned", "fetched")
_MAX_TEST_OPS = 32
_KERAS_OPTIMIZERS = os.path.join("keras", "src", "optimizers", "")
_UPDATE_WORDS = frozenset({"step", "sub_", "add_", "addcdiv_", "copy_", "no_grad", "data"})


class Input(NamedTuple):
    name: str
    role: str
    ref: Ref
    batch_axis: int = 0


class Output(NamedTuple):
    name: str
    role: str
    observed: Observed
    is_symptom: bool
    excused: bool = False


class Outcome:
    def __init__(self, step: Step) -> None:
        self.names = Names(step.state, step.variables)
        self.inputs: list[Input] = []
        self.outputs: list[Output] = []
        self.notes: list[str] = []
        self.raised = _raising_call(step)
        self._step = step
        self._output_names = UniqueNames()

        state = self._state_outputs()
        spoiled = {_parameter_key(key) for key, output in state.items() if output.is_symptom}
        gradients = self._gradient_outputs(spoiled)
        discarded = any(output.excused for output in gradients)
        for loss in step.named_losses or step.gradients.losses:
            loss = _before_scaling(loss) if discarded and loss.bad else loss
            self._add(Output("loss", "loss", loss, loss.bad))
        for output in (*gradients, *self._sent_gradients(), *state.values()):
            self._add(output)
        for name, observed in step.returned:
            # A step may return the norm of the gradients that it discarded.
            excused = discarded and observed.bad and observed.ref.value.owner is not None
            is_symptom = not excused and _is_bad_result(observed)
            self._add(Output(name, "returned", observed, is_symptom, excused))
        self._add_fetched()
        self._add_batch()
        self._add_notes()

    def symptom(self) -> dict[str, str] | None:
        if self.raised is not None:
            return {"kind": "raised", "name": self.raised[0].lowered.name}
        for role in _SYMPTOM_ORDER:
            for output in self.outputs:
                if output.role == role and output.is_symptom:
                    return {"kind": role, "name": output.name}
        if isinstance(self._step.error, Exception):
            return {"kind": "raised", "name": type(self._step.error).__name__}
        return None

    def _add(self, output: Output) -> None:
        self.outputs.append(output._replace(name=self._output_names.take(output.name)))

    def _state_outputs(self) -> dict[object, Output]:
        memory, state = self._step.memory, self._step.state
        outputs: dict[object, Output] = {}
        for name, role, key, tensor in self.names.state:
            before = memory.initial(state.first_places.get(key) or Place.of(tensor))
            if before is not None:
                self.inputs.append(Input(name, role, before))
            after = memory.observe(tensor)
            if after is not None:
                is_mask = role == "buffer" and _is_new_mask(before, after)
                is_symptom = not is_mask and _went_bad(before, after)
                outputs[key] = Output(f"new.{name}", "state", after, is_symptom, is_mask)
        for key, place in state.earlier_gradients.items():
            if memory.slot(place.storage).leaf is not None and (before := memory.initial(place)):
                name = self.names.inputs.take(f"grad.{self.names.of(state.parameters[key])}")
                self.inputs.append(Input(name, "gradient", before))
        return outputs

    def _gradient_outputs(self, spoiled: set[object]) -> list[Output]:
        step = self._step
        state_keys = {entry.key: position for position, entry in enumerate(self.names.state)}
        gradients = step.gradients.by_parameter
        # The gradient of an input matters only to a program that trains nothing.
        keys = [key for key in gradients if key in state_keys] or list(gradients)
        may_discard = step.options.excuses_gradients and _tests_before_updating(step)
        outputs = []
        for key in sorted(keys, key=lambda key: state_keys.get(key, 0)):
            parameter, observed = gradients[key].parameter, gradients[key].observed
            excused = observed.bad and may_discard and key not in spoiled
            name = f"grad.{self.names.of(parameter)}"
            outputs.append(
                Output(name, "gradient", observed, observed.bad and not excused, excused)
            )
        return outputs

    def _sent_gradients(self) -> list[Output]:
        """A rank's bad gradients may all end up in the shards of others."""
        step, outputs = self._step, []
        for exchange in step.exchanges.scattered_faults():
            assert exchange.scattered is not None
            excused = step.options.excuses_gradients and _tests_before_updating(step)
            observed = Observed(exchange.scattered, exchange.sent)
            outputs.append(Output("sent_gradients", "gradient", observed, not excused, excused))
        return outputs

    def _add_fetched(self) -> None:
        step = self._step
        if step.gradients.ran_backward:
            return
        fetched = step.logger.bad_fetches
        if not fetched and self.raised is None and isinstance(step.error, Exception):
            fetched = _last_tested(step.memory.calls)
        for observed in fetched:
            self._add(Output("fetched", "fetched", observed, True))

    def _add_batch(self) -> None:
        state = {entry.ref.value for entry in self.inputs}
        for name, ref, axis in self._step.batch.find(state, self.names.variables, self.notes):
            self.inputs.append(Input(self.names.inputs.take(name), "batch", ref, axis))

    def _add_notes(self) -> None:
        step = self._step
        if step.error is not None and self.raised is None:
            error = f"{type(step.error).__name__}: {step.error}".splitlines()[0].rstrip(": ")
            self.notes.append(f"The step ended early, outside any op, with {error}")
        if any(output.excused and output.role == "gradient" for output in self.outputs):
            self.notes.append("Gradients held NaN or Inf; the program tested them and went on.")
        if step.ran_compiled_code:
            self.notes.append("Compiled code ran eagerly, so its rounding and draws may differ.")
        if step.logger.pins.skipped:
            skipped = step.logger.pins.skipped
            self.notes.append(f"{skipped} operands were not pinned, for lack of room.")
        if step.logger.untraceable:
            self.notes.append("Nested, quantized or MKL-DNN tensors were left out of the trace.")


def _raising_call(step: Step) -> tuple[Call, Exception] | None:
    """The op whose exception ended the step, directly or as the cause of another."""
    if step.logger.failed is None:
        return None
    _, raised = step.logger.failed
    error = step.error
    while error is not None:
        # The autograd engine may hand on a copy of the exception.
        if error is raised or (type(error) is type(raised) and str(error) == str(raised)):
            return step.logger.failed
        error = error.__cause__
    return None


def _tests_before_updating(step: Step) -> bool:
    """Whether a finiteness test stands between the gradients and an update."""
    if step.state.scalers:
        # Its test is certain to come, though with accumulated gradients in a later step.
        return True
    if isinstance(step.error, Exception):
        # The test ended the training instead.
        return False
    # An update that was skipped left no op, so only the code around the test shows it.
    stacks = step.attribution.stacks
    for stack in step.logger.gradient_tests:
        files = stacks.files(stack)
        if any(_KERAS_OPTIMIZERS in file for file in files):
            return True
        nearest = [n for n, file in enumerate(files) if n < 2 or is_user_file(file)][:6]
        if any(stacks.mentions(stack[2 * n : 2 * n + 2], _UPDATE_WORDS) for n in nearest):
            return True
    return False


def _parameter_key(key: object) -> object:
    """The key of the parameter, for a key of its state in an optimizer."""
    return key[1] if isinstance(key, tuple) and len(key) == 3 else key


def _is_new_mask(before: Ref | None, after: Observed) -> bool:
    """A buffer that the step built, or built anew in another shape, was never finite."""
    is_new = before is None or before.layout.shape != after.ref.layout.shape
    return is_new and after.bad and after.counts is not None and after.counts.nan == 0


def _is_bad_result(observed: Observed) -> bool:
    """An infinity among finite elements is taken for a mask. The engine follows it to be sure."""
    counts = observed.counts
    return counts is not None and (counts.nan > 0 or counts.inf == observed.ref.layout.size > 0)


def _went_bad(before: Ref | None, after: Observed) -> bool:
    """NaN in state is always a failure, and Inf only where it is new."""
    if after.counts is None or not after.bad:
        return False
    if after.counts.nan or before is None or before.value.contents is None:
        return True
    flat = tensors.flat_view(before.value.contents, before.layout.dtype)
    counts = tensors.count(flat.as_strided(*before.layout[1:]))
    return counts is None or after.counts.inf > counts.inf


def _is_scaled(loss: Observed) -> bool:
    producer = loss.ref.value.producer
    return producer is not None and producer.lowered.name == "aten.mul"


def _before_scaling(loss: Observed) -> Observed:
    """The loss of a hand-written scaler, whose product with the scale is allowed to overflow."""
    producer = loss.ref.value.producer
    if producer is not None and _is_scaled(loss):
        for operand in producer.operands:
            if (observed := _as_computed(operand)) is not None:
                return observed
    return loss


def _as_computed(ref: Ref) -> Observed | None:
    """The result that made this value, with its counts."""
    results = ref.value.producer.results if ref.value.producer else []
    for result in results:
        if result.value is ref.value and result.counts is not None:
            return Observed(Ref(result.value, result.layout), result.counts)
    return None


def _last_tested(calls: list[Call]) -> list[Observed]:
    """The NaN behind the last test that Python made, as when a distribution rejects its logits."""
    fetch = next((call for call in reversed(calls) if call.lowered.kind == "fetch"), None)
    waiting = list(fetch.operands) if fetch else []
    for ref in waiting:
        if ref.value.dtype.is_inexact:
            if ref.value.has_nan:
                return [_as_computed(ref) or Observed(ref, None)]
        elif ref.value.producer is not None and len(waiting) < _MAX_TEST_OPS:
            waiting += ref.value.producer.operands
    return []
