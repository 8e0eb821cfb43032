"""What `watch` learns from the first step of each form, so that later ones need only measures."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

import jax

from nanhunt.catch.adapter import StepCall
from nanhunt.jax import internals
from nanhunt.jax.capture import refusals
from nanhunt.jax.capture.recorder import JaxRecorder, Recording
from nanhunt.jax.capture.signature import Flat, Signature, arguments_of
from nanhunt.jax.checks.check import Checker
from nanhunt.jax.checks.models import Models
from nanhunt.jax.numbers.reader import GraphReader, LogReader, Numbers, ReadNumbers
from nanhunt.jax.watch.slots import Slots
from nanhunt.trace.source import is_user_file

_MAX_FORMS = 64
# What these put around a compiled call may run again.
_WRAPPERS = re.compile(
    r".*[/\\](jax|flax|equinox|keras|nanhunt)[/\\]|<frozen|.*(contextlib|functools)"
)


class Finished(NamedTuple):
    """A step that has just run. `key` is that of its graph."""

    call: StepCall
    key: Hashable
    slots: Slots
    inputs: Flat
    outputs: Flat


@dataclass
class Form:
    """That of the steps with such inputs and outputs."""

    signature: Signature
    checker: Checker
    nbytes: int
    is_checkified: bool
    donated: set[int] = field(default_factory=set)
    # Only of a graph.
    numbers: GraphReader | None = None

    @property
    def state(self) -> Iterable[int]:
        """Its positions among the outputs."""
        return self.checker.earlier | self.signature.feeds

    @property
    def measured_inputs(self) -> Sequence[int]:
        return [*{*self.checker.inputs, *(self.numbers.inputs if self.numbers else ())}]

    @property
    def measured_outputs(self) -> Iterable[int]:
        """With the counters of a schedule, so that the next step need not measure them."""
        if self.numbers is None:
            return self.checker.roles
        counters = (at for at, old in self.checker.earlier.items() if old in self.numbers.inputs)
        return [*self.checker.roles, *self.numbers.outputs, *counters]


class Forms:
    def __init__(self, invoke: CodeType, reported_loss: str | None) -> None:
        """`invoke` is the code that calls the step."""
        self._invoke, self._reported_loss = invoke, reported_loss
        self._models = Models()
        self._forms: dict[Hashable, Form] = {}
        # The forms of the calls that are graphs, and the calls that have trained, by their inputs.
        self.graphs: dict[Hashable, Form] = {}
        self.trained: set[Hashable] = set()
        # By the calls of a step of Python, which may differ within one form.
        self._readers: dict[Hashable, LogReader] = {}

    def learn(self, step: Finished, recorder: JaxRecorder) -> tuple[Form, bool]:
        """Also says whether the form is new."""
        given, calls = set(map(id, step.inputs[0])), recorder.capture.calls
        path = step.key, step.outputs[1], *(id(leaf) in given for leaf in step.outputs[0])
        if is_new := path not in self._forms:
            if len(self._forms) >= _MAX_FORMS:
                self._forms.clear()
            form = self._forms[path] = self.make(step, recorder.recording())
            donated = {id(held.array) for each in calls for held in each.donated}
            form.donated.update(at for at, x in enumerate(step.inputs[0]) if id(x) in donated)
            self.trained.update([step.key] * form.checker.trains)
        form = self._forms[path]
        if self._is_graph(step, recorder):
            self.graphs[step.key] = form
            equations = recorder.recording().equations()
            form.numbers = GraphReader(equations, step.inputs, step.outputs[0])
        else:
            form.checker.is_guarded = True
        return form, is_new

    def make(self, step: Finished, recording: Recording) -> Form:
        inputs, (outputs, structure) = step.inputs[0], step.outputs
        names = [*arguments_of(step.call)], step.slots.names()
        signature = Signature(step.inputs, step.outputs, *names)
        checker = Checker(
            recording, inputs, outputs, self._models, signature.names, signature.feeds
        )
        for at in checker.roles:
            if checker.names[at] == self._reported_loss and checker.trains:
                checker.loss, checker.roles[at] = at, "loss"
        nbytes = sum(getattr(outputs[at], "nbytes", 0) for at in checker.earlier | signature.feeds)
        is_checkified = bool(refusals.errors_in(structure.unflatten(outputs)))
        return Form(signature, checker, nbytes, is_checkified)

    def start_numbers(
        self, key: Hashable, inputs: Sequence[Any], recorder: JaxRecorder | None
    ) -> ReadNumbers:
        if key in self.graphs and (reader := self.graphs[key].numbers) is not None:
            return reader.start(inputs)
        numbers = Numbers() if recorder is None else self._read_log(recorder)
        return lambda before, after: numbers

    def _read_log(self, recorder: JaxRecorder) -> Numbers:
        """There is a limit, since a program may trace its functions anew at each step."""
        calls = recorder.capture.calls
        key = tuple([call.form for call in calls if call.kind != "fetch"])
        if key not in self._readers and len(self._readers) < _MAX_FORMS:
            self._readers[key] = LogReader(recorder.recording().equations())
        return self._readers[key].read(calls) if key in self._readers else Numbers()

    def _is_graph(self, step: Finished, recorder: JaxRecorder) -> bool:
        calls, outputs = recorder.capture.calls, set(map(id, step.outputs[0]))
        # Keras' `train_on_batch` changes variables that a re-run would not put back.
        if any(id(entry.array) not in outputs for entry in recorder.declared.after):
            return False
        return any(each.is_users_function for each in calls) and all(map(self._can_repeat, calls))

    def _can_repeat(self, logged: Any) -> bool:
        """Whether a logged call was made by no Python of the user's, and has no lasting effect."""
        frames = internals.raw_frames(logged.source_info.traceback)
        inner = takewhile(lambda frame: frame[0] is not self._invoke, frames)
        files = {code.co_filename for code, _ in inner}
        is_wrapped = all(_WRAPPERS.match(file) and not is_user_file(file) for file in files)
        is_whole = logged.results is not None and logged.kind != "compiled"
        # What a step without gradients prints is its result, which only a log shows.
        is_whole = is_whole and not logged.shows_results
        return is_wrapped and is_whole and internals.can_repeat(logged.params.get("jaxpr"))


def bad_numbers(recorder: JaxRecorder, is_whole: bool) -> Hashable:
    """The kinds of NaN and Inf among the scalars of a step, and in what it has read or printed."""
    calls = recorder.capture.calls
    seen = [held for each in calls for held in each.made if not held.shape]
    # A whole training may keep its parameters to itself.
    seen += [held for each in calls if is_whole and each.part == "whole" for held in each.made]
    seen += [each.read[0] for each in calls if each.kind == "fetch"]
    if any(each.kind == "fetch" for each in calls) and not any(each.part for each in calls):
        tests = (each for each in calls if any(held.dtype == bool for held in each.made))
        seen += [held for each in tests for held in each.read]
    with jax.transfer_guard("allow"):
        kinds = [tuple(map(bool, x.counts()[:3])) for x in seen if x.counts().bad]
    return *kinds, *(each.kind for each in calls if each.has_shown_bad)
