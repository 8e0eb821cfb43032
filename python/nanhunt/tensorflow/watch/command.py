"""Finds the steps of an unmodified program, for `nanhunt record`.

A traced function that updates variables can be run again, so it goes to a watcher. All else is
logged as it runs. Such a step is complete once it has its gradients, or its optimizer's update,
but stays open for what follows from them until the next one shows: by new data, a tape or a call.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import tensorflow as tf

from nanhunt.catch.adapter import Call
from nanhunt.catch.reporter import Failure
from nanhunt.catch.watcher import Watcher
from nanhunt.launch.session import Hook, Session
from nanhunt.messages import warn_unchecked
from nanhunt.step.recorder import RecorderOptions
from nanhunt.tensorflow import internals, tensors
from nanhunt.tensorflow.eager import EagerLog, Original, Purpose, is_data
from nanhunt.tensorflow.hooks import prepare
from nanhunt.tensorflow.internals import Function, Tensor
from nanhunt.tensorflow.log import ConstantEvent
from nanhunt.tensorflow.notes import Differentiation
from nanhunt.tensorflow.origin import role_in, unlogged
from nanhunt.tensorflow.recorder import TensorFlowRecorder
from nanhunt.tensorflow.step import Step
from nanhunt.tensorflow.traits import Traits, traits_of, writes_variable
from nanhunt.tensorflow.updates import is_optimizer_file
from nanhunt.tensorflow.watch.adapter import TensorFlowAdapter
from nanhunt.tensorflow.watch.check import Check, Tolerance
from nanhunt.tensorflow.watch.state import State

_SLICES = frozenset({"StridedSlice", "GatherV2", "Slice"})
# An optimizer that takes none of this many gradients belongs to something else.
_MAX_GRADIENTS_PER_UPDATE = 256


@dataclass
class _Progress:
    """Of the open step."""

    check: Check = field(default_factory=lambda: Check(Tolerance()))
    # What makes it a step: `training`, `element` or `call`. Each has its own count.
    kind: str | None = None
    gradients: int = 0
    is_complete: bool = False
    # Tensors are numbered as they are made, so this tells those of the step from older ones.
    first_tensor: int | None = None
    error: Exception | None = None


class _FunctionAdapter(TensorFlowAdapter):
    def batch_of(self, call: Call) -> list[tuple[str, Any]]:
        function, *inputs = call.args
        return internals.named_arguments(function, inputs)


class Steps(EagerLog, Hook):
    def __init__(self, session: Session) -> None:
        internals.names.require("record")
        prepare()
        super().__init__(Step(RecorderOptions()), Purpose.TRAINING)
        self._session = session
        self._now = _Progress()
        self._counts: Counter[str] = Counter()
        self._state = State()
        self._watcher: Watcher | None = None
        self._has_optimizer = self._has_gradients = False
        self._open = contextlib.ExitStack()
        self._open.enter_context(self.opened())

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self._close()
        with unlogged():
            yield

    def finish(self) -> None:
        self._open.close()
        self._close(is_last=True)

    def tape_begins(self) -> None:
        if self._now.is_complete and not internals.is_under_tape():
            self._close()
        self._now.kind, self._now.is_complete = "training", False

    def differentiated(self, found: Differentiation) -> None:
        super().differentiated(found)
        now = self._now
        with unlogged(), internals.untaped():
            self.step.guard(now.check.add_gradients, found, True)
        now.gradients += 1
        self._has_gradients = True
        waits = self._has_optimizer and now.gradients < _MAX_GRADIENTS_PER_UPDATE
        now.is_complete = not (waits or internals.is_under_tape())

    def constant(self, value: Any, tensor: Tensor, caller: FrameType) -> None:
        if self._now.is_complete and is_data(value, tensor, caller):
            self._data_arrives()
        super().constant(value, tensor, caller)

    def fetched(self, tensor: Tensor) -> None:
        super().fetched(tensor)
        if not self._has_gradients:
            self._now.check.add_fetched(tensor)

    def op(self, kind: str, attrs: Any, inputs: Sequence[Tensor], run: Original) -> Any:
        if kind.startswith("IteratorGetNext"):
            self._element_begins()
        elif self.step.is_full and (self._now.kind != "training" or self._now.is_complete):
            self._close()
        try:
            outputs = super().op(kind, attrs, inputs, run)
        except internals.KERNEL_ERRORS as failure:
            self._raised(internals.public_error(failure))
            raise
        if outputs and self._now.first_tensor is None:
            self._now.first_tensor = internals.identity_of(outputs[0])
        if writes_variable(kind):
            self._after_write()
        elif kind in _SLICES and self._cuts_batch(inputs[0], outputs[0]):
            # The rows of a report are those of the batch, not of the dataset.
            self.step.waiting.pop()
            self._data_arrives()
        return outputs

    def takeover(self, function: Function, traits: Traits) -> Original | None:
        if not traits.writes_variables or not self._is_step(traits):
            return None
        if internals.only_initialises(function) or not self._session.claim("tensorflow"):
            return None
        self._close()
        self._has_gradients |= traits.has_gradients
        return lambda *inputs: self._run_watched(function, inputs)

    def call(self, function: Function, inputs: Sequence[Tensor], *args: Any) -> Any:
        traits = traits_of(function)
        is_step = self._is_step(traits) and traits.has_gradients
        is_inference = self._now.kind in (None, "call") and not (
            self._trains or self._counts["element"]
        )
        if is_step or (is_inference and not traits.writes_variables and self._is_outermost):
            if self._now.kind is not None:
                self._close()
            self._now.kind, self._now.is_complete = "training" if is_step else "call", True
        try:
            results = super().call(function, inputs, *args)
        except tf.errors.OpError as error:
            self._raised(error)
            raise
        if is_step:
            self._has_gradients = self._now.check.has_gradients = True
            self.step.returned = list(tensors.named_leaves("result", list(results or ())))
        elif traits.writes_variables and self._now.gradients and self._is_outermost:
            self._now.is_complete = True
        return results

    @property
    def _trains(self) -> bool:
        return self._has_gradients or self._has_optimizer or self._counts["training"] > 0

    @property
    def _is_outermost(self) -> bool:
        return not internals.is_under_tape() and role_in(None).phase == "forward"

    def _is_step(self, traits: Traits) -> bool:
        """In a program with gradients, a function without any is an update or a metric."""
        return self._is_outermost and (traits.has_gradients or not self._has_gradients)

    def _run_watched(self, function: Function, inputs: Sequence[Tensor]) -> Any:
        number = self._counts["training"]
        self._counts["training"] += 1
        with unlogged():
            if self._session.skips(number):
                return internals.call(function, *inputs)
            if self._watcher is None:
                self._watcher = self._session.watcher(
                    _FunctionAdapter(internals.call, self._session.options)
                )
            return self._watcher.run(Call(internals.call, (function, *inputs)), number)

    def _data_arrives(self) -> None:
        if self._now.is_complete and self._is_outermost:
            self._close()

    def _element_begins(self) -> None:
        if self._now.kind == "training" or self._trains:
            self._data_arrives()
        else:
            self._close()
            self._now.kind = "element"

    def _cuts_batch(self, whole: Tensor, part: Tensor) -> bool:
        now, (old, new) = self._now, (internals.shape_of(each) for each in (whole, part))
        if (now.kind is not None and not now.is_complete) or not self._is_outermost:
            return False
        if not old or len(old) != len(new) or old[1:] != new[1:] or old[0] <= new[0]:
            return False
        is_older = internals.identity_of(whole) < (now.first_tensor or 0)
        return is_older or (not self._counts and now.kind is None and not tensors.is_bad(part))

    def _after_write(self) -> None:
        event: Any = self.step.waiting[-1] if self.step.waiting else None
        if event is None or self.step.guard.failure is not None:
            return
        if any(map(is_optimizer_file, self.step.stacks.files(event.origin.stack))):
            self._has_optimizer = True
            self._now.is_complete |= self._now.gradients > 0
        is_initialisation = any(access.before is None for access in event.variables.values())
        if is_initialisation and self._now.kind is None and not self._counts:
            # What is built before the first step is starting state.
            self._begin_afresh()

    def _raised(self, error: Exception) -> None:
        if isinstance(error, tf.errors.InvalidArgumentError):
            self._now.error = error
        elif isinstance(error, tf.errors.OutOfRangeError) and self._now.kind == "element":
            self._now.kind = None

    def _begin_afresh(self) -> None:
        old, self.step = self.step, Step(RecorderOptions(), self.step.stacks)
        self._now = _Progress()
        # The constants that were made last belong to the op that comes next.
        while old.waiting and isinstance(old.waiting[-1], ConstantEvent):
            self.step.waiting.insert(0, old.waiting.pop())

    def _close(self, is_last: bool = False) -> None:
        step, now, session = self.step, self._now, self._session
        self._begin_afresh()
        if now.kind is None:
            # Work between steps is laid to the last one, and only if it harms the state or raises.
            number = max(self._counts["training"] - 1, 0)
            is_uncaught = is_last and type(getattr(sys, "last_value", None)) is type(now.error)
            now.error = now.error if is_uncaught else None
            if not (step.op_count and (self._counts["training"] or is_last)):
                return
        else:
            number = self._counts[now.kind]
            self._counts[now.kind] += 1
        if session.skips(number) or not session.claim("tensorflow", now.kind == "training"):
            return
        with unlogged(), internals.untaped():
            try:
                self._judge(step, now, number)
            except Exception as problem:
                warn_unchecked(f"nanhunt could not record step {number}: {problem!r}")

    def _judge(self, step: Step, now: _Progress, number: int) -> None:
        step.end(now.error)
        step.failure_ends_training = True
        for handle in step.tap.handles.values():
            self._state.add(handle)
        self._state.describe_strangers()
        now.check.add_results([value for _, value in step.returned])
        now.check.add_state(step.final, self._state.described, step.tap.initial.get)
        reading, recorder = now.check.reading(), TensorFlowRecorder(step)
        is_first = number == 0 and now.kind == "training"
        symptom = recorder.symptom() if reading.symptom or now.error or is_first else None
        notes = []
        if now.kind is not None:
            was_discarded = now.check.bad_gradients and symptom is None
            noted = replace(reading, symptom=symptom, doubtful_gradients=was_discarded)
            if (collapse := self._session.note(number, noted)) and symptom is None:
                step.options = replace(step.options, excuses_gradients=False)
                recorder, notes = TensorFlowRecorder(step), [collapse]
                symptom = recorder.symptom()
        if symptom is not None:
            self._session.fail(recorder, Failure(number, symptom, notes))
        elif now.kind is not None and self._session.options.keeps(number):
            self._session.keep(recorder, number)
