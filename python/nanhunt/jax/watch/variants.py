"""What `watch` learns from the first step of each variant, so that later ones need only stats."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

import jax

from nanhunt.catch.adapter import StepCall
from nanhunt.jax import internals
from nanhunt.jax.capture.calls import value_errors
from nanhunt.jax.capture.recorder import JaxRecorder, Recording
from nanhunt.jax.capture.scalars.reader import (
    CallLogReader,
    CompiledStepReader,
    ReadScalars,
    StepScalars,
)
from nanhunt.jax.checks.check import StepChecker
from nanhunt.jax.checks.new_model import NewModelDetector
from nanhunt.jax.core.trees import Flat
from nanhunt.jax.watch.mutable_state import MutableState
from nanhunt.jax.watch.signature import FlatSignature, arguments_of
from nanhunt.trace.source import is_user_file

_MAX_VARIANTS = 64
# The Python that these libraries wrap around a compiled call is safe to run again.
_WRAPPERS = re.compile(
    r".*[/\\](jax|flax|equinox|keras|nanhunt)[/\\]|<frozen|.*(contextlib|functools)"
)


class FinishedStep(NamedTuple):
    """A step that has just run. `key` is that of its graph."""

    call: StepCall
    key: Hashable
    mutable: MutableState
    inputs: Flat
    outputs: Flat


@dataclass
class StepVariant:
    """What the steps with the same structure of inputs and outputs have in common."""

    signature: FlatSignature
    checker: StepChecker
    nbytes: int
    is_checkified: bool
    donated: set[int] = field(default_factory=set)
    # None unless the step is a graph.
    scalars: CompiledStepReader | None = None

    @property
    def state(self) -> Iterable[int]:
        """The positions of the outputs that are state."""
        return self.checker.earlier | self.signature.next_inputs

    @property
    def measured_inputs(self) -> Sequence[int]:
        return [*{*self.checker.inputs, *(self.scalars.inputs if self.scalars else ())}]

    @property
    def measured_outputs(self) -> Iterable[int]:
        """Includes a schedule's counters, so that the next step need not measure them as inputs."""
        if self.scalars is None:
            return self.checker.roles
        counters = (at for at, old in self.checker.earlier.items() if old in self.scalars.inputs)
        return [*self.checker.roles, *self.scalars.outputs, *counters]


class StepVariants:
    def __init__(self, invoke: CodeType, reported_loss: str | None) -> None:
        """`invoke` is the code that calls the step."""
        self._invoke, self._reported_loss = invoke, reported_loss
        self._new_model = NewModelDetector()
        self._variants: dict[Hashable, StepVariant] = {}
        # By the key of a call's inputs: the variants that are graphs, and the keys that trained.
        self.graphs: dict[Hashable, StepVariant] = {}
        self.trained: set[Hashable] = set()
        # For steps of Python, by their logged calls, which may differ within one variant.
        self._readers: dict[Hashable, CallLogReader] = {}

    def learn(self, step: FinishedStep, recorder: JaxRecorder) -> tuple[StepVariant, bool]:
        """Gives the step's variant, and whether that is new."""
        given, calls = set(map(id, step.inputs[0])), recorder.call_log.calls
        path = step.key, step.outputs[1], *(id(leaf) in given for leaf in step.outputs[0])
        if is_new := path not in self._variants:
            if len(self._variants) >= _MAX_VARIANTS:
                self._variants.clear()
            variant = self._variants[path] = self.make(step, recorder.recording())
            donated = {id(held.array) for each in calls for held in each.donated}
            variant.donated.update(at for at, x in enumerate(step.inputs[0]) if id(x) in donated)
            self.trained.update([step.key] * variant.checker.trains)
        variant = self._variants[path]
        # Only a log shows what is printed, which may be all that shows of a loss or a result.
        is_shown = variant.checker.loss is not None
        hides = any(each.prints and not (is_shown and each.gradient_part) for each in calls)
        if not hides and self._is_graph(step, recorder):
            self.graphs[step.key] = variant
            equations = recorder.recording().equations()
            variant.scalars = CompiledStepReader(equations, step.inputs, step.outputs[0])
        else:
            variant.checker.is_guarded = True
        return variant, is_new

    def make(self, step: FinishedStep, recording: Recording) -> StepVariant:
        inputs, (outputs, structure) = step.inputs[0], step.outputs
        names = [*arguments_of(step.call)], step.mutable.names()
        signature = FlatSignature(step.inputs, step.outputs, *names)
        checker = StepChecker(
            recording, inputs, outputs, self._new_model, signature.names, signature.next_inputs
        )
        for at in checker.roles:
            if checker.names[at] == self._reported_loss and checker.trains:
                checker.loss, checker.roles[at] = at, "loss"
        nbytes = sum(
            getattr(outputs[at], "nbytes", 0) for at in checker.earlier | signature.next_inputs
        )
        is_checkified = bool(value_errors.errors_in(structure.unflatten(outputs)))
        return StepVariant(signature, checker, nbytes, is_checkified)

    def start_scalars(
        self, key: Hashable, inputs: Sequence[Any], recorder: JaxRecorder | None
    ) -> ReadScalars:
        if key in self.graphs and (reader := self.graphs[key].scalars) is not None:
            return reader.start(inputs)
        scalars = StepScalars() if recorder is None else self._read_log(recorder)
        return lambda before, after: scalars

    def _read_log(self, recorder: JaxRecorder) -> StepScalars:
        """The cache of readers is limited, since a program may trace anew at each step."""
        calls = recorder.call_log.calls
        key = tuple([call.cache_key for call in calls if call.kind != "fetch"])
        if key not in self._readers and len(self._readers) < _MAX_VARIANTS:
            self._readers[key] = CallLogReader(recorder.recording().equations())
        return self._readers[key].read(calls) if key in self._readers else StepScalars()

    def _is_graph(self, step: FinishedStep, recorder: JaxRecorder) -> bool:
        calls, outputs = recorder.call_log.calls, set(map(id, step.outputs[0]))
        # Keras' `train_on_batch` changes variables that a re-run would not put back.
        if any(id(entry.array) not in outputs for entry in recorder.declared.after):
            return False
        return any(each.is_users_function for each in calls) and all(map(self._can_repeat, calls))

    def _can_repeat(self, logged: Any) -> bool:
        """Whether a logged call may run again: no user code made it, and it has no effects."""
        frames = internals.raw_frames(logged.source_info.traceback)
        inner = takewhile(lambda frame: frame[0] is not self._invoke, frames)
        files = {code.co_filename for code, _ in inner}
        is_wrapped = all(_WRAPPERS.match(file) and not is_user_file(file) for file in files)
        is_whole = logged.results is not None and logged.kind != "compiled"
        return is_wrapped and is_whole and internals.can_repeat(logged.params.get("jaxpr"))


def nonfinite_pattern(recorder: JaxRecorder, is_whole: bool) -> Hashable:
    """The kinds of NaN and Inf among the scalars of a step, and in what it has read or printed."""
    calls = recorder.call_log.calls
    seen = [held for each in calls for held in each.made if not held.shape]
    # A call that holds a whole training may be the only one to show the parameters.
    seen += [
        held for each in calls if is_whole and each.gradient_part == "whole" for held in each.made
    ]
    seen += [each.read[0] for each in calls if each.kind == "fetch"]
    if any(each.kind == "fetch" for each in calls) and not any(
        each.gradient_part for each in calls
    ):
        tests = (each for each in calls if any(held.dtype == bool for held in each.made))
        seen += [held for each in tests for held in each.read]
    with jax.transfer_guard("allow"):
        kinds = [tuple(map(bool, x.counts()[:3])) for x in seen if x.counts().bad]
    return *kinds, *filter(None, (each.bad_print_count for each in calls))
