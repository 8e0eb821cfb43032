"""The inputs, outputs and symptom of a finished step."""

import itertools
import re
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import torch

from nanhunt.step.raises import RaiseSite, chain_of
from nanhunt.step.rule import Reading, read_outputs, spoils_state
from nanhunt.torch.capture.gradients import Gradient
from nanhunt.torch.capture.memory import StorageView
from nanhunt.torch.capture.names import Names
from nanhunt.torch.capture.pins import is_birth
from nanhunt.torch.capture.step_log import StepLog
from nanhunt.torch.collectives.groups import has_peers
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import Observed, OpCall, Ref, Value
from nanhunt.torch.core.model_state import STATISTICS, has_statistics
from nanhunt.trace.counts import Counts
from nanhunt.trace.dtypes import DType
from nanhunt.trace.graph import Samples
from nanhunt.trace.names import UniqueNames

_MAX_TEST_OPS = 32
# Finds NaN or Inf in the text of an op's arguments.
_NOT_FINITE = re.compile(r"\b(inf|nan)\b", re.IGNORECASE)
_CUBLAS = {f"aten.{name}" for name in ("mm", "addmm", "bmm", "baddbmm")}
_COPIES = {f"aten.{name}" for name in ("clone", "_to_copy", "copy_", "cat", "stack", "index")}


class Input(NamedTuple):
    name: str
    role: str
    ref: Ref
    batch_axis: int = 0
    is_guess: bool = False
    samples: Samples | None = None


class Output(NamedTuple):
    name: str
    role: str
    observed: Observed
    is_symptom: bool
    excused: bool = False


class Outcome:
    def __init__(self, step: StepLog) -> None:
        self.names = Names(step.state, step.variables)
        self.inputs: list[Input] = []
        self.outputs: list[Output] = []
        self.notes: list[str] = []
        self.raised = _raising_call(step)
        self._step = step
        self._output_names = UniqueNames()

        # Whether a result holds infinities that were put there on purpose.
        self.returns_masks = False
        # The bad buffers, by key: those that no op reads, and the contents of those that one does.
        self.unread_buffers: set[Hashable] = set()
        self._read_buffers: dict[Hashable, tuple[Observed, bool]] = {}

        state = self._state_outputs()
        losses = step.named_losses or step.gradients.losses
        may_discard = step.options.excuses_gradients and _has_scaler(step)
        gradients = self._gradient_outputs(may_discard and not any(x.is_symptom for x in state))
        discarded = any(output.excused for output in gradients)
        has_bad_gradients = any(output.observed.bad for output in gradients)
        for loss in losses:
            loss = _before_scaling(loss) if has_bad_gradients and loss.bad else loss
            self._add(Output("loss", "loss", loss, loss.bad))
        for output in (*gradients, *self._sent_gradients(may_discard), *state):
            self._add(output)
        for role, name, observed in self._results():
            # A step may return the norm of the gradients that it discarded.
            is_discarded = discarded and observed.ref.value.owner is not None
            is_symptom = observed.bad and not (is_discarded or self._is_placeholder(observed, True))
            self._add(Output(name, role, observed, is_symptom, observed.bad and not is_symptom))
            self.returns_masks |= not is_symptom and bool(observed.counts and observed.counts.inf)
        self._add_batch()
        self._add_notes()

    def reading(self) -> Reading:
        step, op = self._step, None
        if self.raised is not None:
            call, error = self.raised
            op = type(error).__name__ if call.lowered.kind == "fetch" else call.lowered.name
        trains = step.gradients.ran_backward
        updates = trains and any(x.settled and x.observed.bad for x in self._gradients_used())
        return read_outputs(self.outputs, op, step.error, trains=trains, updates=updates)

    def keeps_bad(self, key: Hashable, earlier: Counts) -> bool:
        """Whether the step computes from a buffer that was bad before it, and leaves it so."""
        observed, was_written = self._read_buffers.get(key, (None, False))
        if observed is None or observed.counts is None:
            return False
        if observed.counts.nan:
            return earlier.nan > 0
        return (
            was_written
            and observed.counts.inf >= earlier.inf
            and not _is_filled(observed.ref.value)
        )

    def _gradients_used(self) -> list[Gradient]:
        return (
            list(self._step.gradients.by_parameter.values()) if self._step.state.optimizers else []
        )

    @cached_property
    def _read_values(self) -> set[Value]:
        calls = (call for call in self._step.memory.calls if call.lowered.kind != "fetch")
        return {ref.value for call in calls for ref in call.operands}

    @cached_property
    def _overflowed(self) -> set[Value | None]:
        """The values with an Inf that an op computed, and that is no constant or older tensor's."""
        found: set[Value | None] = set()
        for call in self._step.memory.calls:
            read = [ref.value for ref in call.operands]
            is_given = _NOT_FINITE.search(call.lowered.arguments) or any(x.has_inf for x in read)
            for result in call.results:
                is_new = not is_given and result.counts is not None and result.counts.inf > 0
                if result.value.has_inf and (is_new or not found.isdisjoint((*read, result.base))):
                    found.add(result.value)
        return found

    def _is_placeholder(self, observed: Observed, may_be_passed_on: bool) -> bool:
        """Whether its NaN and Inf come from a constant, or are only copied from an input."""
        value, counts = observed.ref.value, observed.counts
        is_shown = value.has_nan if counts and counts.nan else value.has_inf
        if self._step.runs.all and value.producer is not None and not is_shown:
            # Only the compiled code gave the NaN or Inf, so it is no constant.
            return False
        if not (observed.counts and observed.counts.nan):
            return value not in self._overflowed
        waiting = [value]
        for value in waiting:
            if value.producer is None:
                slots = self._step.memory.slots.values()
                if not (may_be_passed_on or any(x.leaf is value and x.is_literal for x in slots)):
                    return False
            elif value.producer.lowered.name in _COPIES and len(waiting) < _MAX_TEST_OPS:
                waiting += [x.value for x in value.producer.operands if x.value.has_nan]
            elif not _is_filled(value):
                return False
        return True

    def _add(self, output: Output) -> None:
        self.outputs.append(output._replace(name=self._output_names.take(output.name)))

    def _state_outputs(self) -> list[Output]:
        memory, state, outputs = self._step.memory, self._step.state, []
        statistics = {
            (key, name)
            for key, module in state.modules.items()
            for name in (STATISTICS if has_statistics(module) else ())
        }
        for name, role, key, tensor in self.names.state:
            before = memory.initial(state.initial_views.get(key) or StorageView.of(tensor))
            if before is not None:
                self.inputs.append(Input(name, role, before))
            after = memory.observe(tensor)
            if after is not None:
                is_used = role != "buffer" or key in statistics or self._is_used(key, before, after)
                old = _counts_of(before) if after.bad else None
                is_symptom = spoils_state(role, old, after.counts, is_used)
                is_excused = after.bad and not is_used
                outputs.append(Output(f"new.{name}", "state", after, is_symptom, is_excused))
        for key, view in state.earlier_gradients.items():
            if memory.slot(view.storage).leaf is not None and (before := memory.initial(view)):
                name = self.names.inputs.take(f"grad.{self.names.of(state.parameters[key])}")
                self.inputs.append(Input(name, "gradient", before))
        return outputs

    def _is_used(self, key: Hashable, before: Ref | None, after: Observed) -> bool:
        """False for a bad buffer that no op reads, that was bad before, or is a placeholder."""
        if not after.bad:
            return True
        was_written = before is None or before.value is not after.ref.value
        is_unread = self._read_values.isdisjoint((after.ref.value, before and before.value))
        if is_unread and key not in self._step.read_buffers:
            self.unread_buffers.add(key)
            return False
        self._read_buffers[key] = after, was_written
        return was_written and not self._is_placeholder(after, may_be_passed_on=False)

    def _gradient_outputs(self, may_discard: bool) -> list[Output]:
        state_keys = {entry.key: position for position, entry in enumerate(self.names.state)}
        gradients = self._step.gradients.by_parameter
        # The gradient of an input matters only to a program that trains nothing.
        keys = [key for key in gradients if key in state_keys] or list(gradients)
        outputs = []
        for key in sorted(keys, key=lambda key: state_keys.get(key, 0)):
            name, observed = self.names.of(gradients[key].parameter), gradients[key].observed
            is_symptom, excused = observed.bad and not may_discard, observed.bad and may_discard
            outputs.append(Output(f"grad.{name}", "gradient", observed, is_symptom, excused))
        return outputs

    def _sent_gradients(self, excused: bool) -> list[Output]:
        """A rank's bad gradients may all end up in the shards of others."""
        outputs = []
        for collective in self._step.collectives.scattered_faults():
            assert collective.scattered is not None
            observed = Observed(collective.scattered, collective.sent)
            outputs.append(Output("sent_gradients", "gradient", observed, not excused, excused))
        return outputs

    def _results(self) -> list[tuple[str, str, Observed]]:
        step = self._step
        fetched = step.logger.bad_fetches
        results = [("returned", *entry) for entry in step.returned]
        return results + [("fetched", "fetched", observed) for observed in fetched]

    def _add_batch(self) -> None:
        state = {entry.ref.value for entry in self.inputs}
        for entry in self._step.batch.find(state, self.names.variables, self.notes):
            self.inputs.append(Input(self.names.inputs.take(entry.name), "batch", *entry[1:]))

    def _sums_in_float16(self) -> bool:
        is_allowed = torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction
        return is_allowed and any(tensors.is_on_gpu(entry.tensor) for entry in self.names.state)

    def _add_notes(self) -> None:
        step = self._step
        if step.error is not None and self.raised is None:
            error = f"{type(step.error).__name__}: {step.error}".splitlines()[0].rstrip(": ")
            self.notes.append(f"The step ended early, outside any op, with {error}")
        if any(output.excused and output.role == "gradient" for output in self.outputs):
            self.notes.append("Gradients held NaN or Inf; a loss scaler discards those.")
        if step.ran_compiled_code:
            self.notes.append("Compiled code ran eagerly, so its rounding and draws may differ.")
        if has_peers() and not all(run.can_run_again for run in step.runs.all):
            self.notes.append(
                "A compiled graph is one opaque op. If it has collectives, its NaN or Inf may have "
                "come from any rank. `watch` sees into such a graph."
            )
        if any(map(_may_overflow_in_parts, step.memory.calls)) and self._sums_in_float16():
            self.notes.append(
                "A float16 product overflowed, and cuBLAS was allowed to add its partial sums in "
                "float16. If the result fits, set torch.backends.cuda.matmul."
                "allow_fp16_reduced_precision_reduction = False."
            )
        if step.logger.pins.skipped:
            skipped = step.logger.pins.skipped
            self.notes.append(f"{skipped} operands were not pinned, for lack of room.")
        if step.logger.untraceable:
            self.notes.append("Nested, quantized or MKL-DNN tensors were left out of the trace.")


def _may_overflow_in_parts(call: OpCall) -> bool:
    is_product = call.lowered.name in _CUBLAS and call.results[0].layout.dtype is DType.FLOAT16
    return is_product and is_birth(call.operands, call.results, ())


def _raising_call(step: StepLog) -> tuple[OpCall, Exception] | None:
    """The op whose exception ended the step, or the test on whose outcome the program raised."""
    failed = step.logger.failed
    for error in chain_of(step.error):
        if not isinstance(error, Exception):
            continue
        raise_site = RaiseSite(error)
        # The autograd engine may hand on a copy of the exception.
        if failed and (type(error), str(error)) == (type(failed[1]), str(failed[1])):
            return failed
        tests = (call for call in reversed(step.memory.calls) if call.lowered.kind == "fetch")
        for call in itertools.islice(tests, _MAX_TEST_OPS):
            if call.operands and raise_site.follows(call.site.stack):
                return call, error
        if failed and raise_site.gives_up_on(torch.Tensor, failed[0].site.stack):
            return failed
    return None


def _has_scaler(step: StepLog) -> bool:
    """A GradScaler, or code that multiplies the loss and tests the gradients for NaN or Inf."""
    is_by_hand = step.logger.tests_gradients and any(map(_is_scaled, step.gradients.losses))
    return bool(step.state.scalers) or (is_by_hand and not isinstance(step.error, Exception))


def _is_filled(value: Value) -> bool:
    """Whether an op was told to write NaN or Inf, or to copy a constant."""
    call = value.producer
    if call is not None and call.lowered.name in _COPIES and len(call.operands) == 1:
        source = call.operands[0].value
        return source.producer is None or _is_filled(source)
    return call is not None and bool(_NOT_FINITE.search(call.lowered.arguments))


def _counts_of(before: Ref | None) -> Counts | None:
    if before is None or before.value.contents is None:
        return None
    flat = tensors.flat_view(before.value.contents, before.layout.dtype)
    return tensors.count(flat.as_strided(*before.layout[1:]))


def _is_scaled(loss: Observed) -> bool:
    producer = loss.ref.value.producer
    return producer is not None and producer.lowered.name == "aten.mul"


def _before_scaling(loss: Observed) -> Observed:
    """The unscaled loss under a scaler written by hand, whose scaled loss may overflow."""
    producer = loss.ref.value.producer
    if producer is not None and _is_scaled(loss) and not (loss.counts and loss.counts.nan):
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
