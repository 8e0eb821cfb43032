"""What `nanhunt.watch` needs from JAX.

A step is a function from a flat list of inputs (its arguments and slots) to one of outputs (its
result and the slots again). An input that is an output of the step before is state. A re-run gets
that from its own previous step, so only the other inputs have to be kept.
"""

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from nanhunt.catch.adapter import Adapter, PendingReading, SavedInputs, StepCall
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.python_state import PythonState
from nanhunt.catch.reachable import ReachableObjects
from nanhunt.catch.sandbox import replaying
from nanhunt.jax import internals
from nanhunt.jax.capture import refusals
from nanhunt.jax.capture.call_log import Capture
from nanhunt.jax.capture.measures import Measures, is_counter, is_inexact
from nanhunt.jax.capture.offload import Kept, Leaves, Parked, Ref, weak
from nanhunt.jax.capture.outline import Declarations
from nanhunt.jax.capture.recorder import JaxRecorder, Recording
from nanhunt.jax.capture.signature import Flat, arguments_of
from nanhunt.jax.checks import caller
from nanhunt.jax.checks.check import Checker, Question
from nanhunt.jax.core import annotations, arrays, trees
from nanhunt.jax.core.devices import has_accelerator
from nanhunt.jax.watch.batches import Batches
from nanhunt.jax.watch.forms import Finished, Form, Forms, bad_numbers
from nanhunt.jax.watch.slots import Slots
from nanhunt.step.recorder import Recorder, RecorderOptions, Writable
from nanhunt.step.rule import Reading


@dataclass
class _Inputs:
    function: Callable[..., Any]
    structure: Any
    slots: Slots
    # Where each input that is state lay among the outputs of the step before.
    sources: dict[int, int]
    others: Leaves


class _Check(PendingReading):
    def __init__(self, measures: Measures, read: Callable[[], Reading], may_lag: bool) -> None:
        self._measures, self._read, self._may_lag = measures, read, may_lag

    def ready(self) -> bool:
        return not self._may_lag or self._measures.ready()

    def read(self) -> Reading:
        return self._read()


class JaxAdapter(Adapter):
    framework = "jax"
    # The name of the result that a library reports as its loss.
    reported_loss: str | None = None

    def __init__(self, options: WatchOptions) -> None:
        internals.names.require("watch")
        annotations.install()
        self.can_rerun = jax.process_count() == 1
        self._options = options
        self._slots = Slots()
        self._batches = Batches()
        self._forms = Forms(JaxAdapter.invoke.__code__, self.reported_loss)
        self._graphs = self._forms.graphs
        self._clear()
        self._on_device, self._parked = Kept(), Parked()
        # Those of the last snapshot, so that frozen weights are copied only once.
        self._copies: list[tuple[Ref, arrays.Saved]] = []
        # Of the last step: its form, its outputs, and the arrays that it has measured.
        self._form: Form | None = None
        self._outputs: list[Ref] = []
        self._measured: dict[int, tuple[Ref, Measures, int]] = {}
        self._is_chained = False
        self._returned_errors: list[Any] = []
        # The state that it made, until the program gets that.
        self._undelivered: list[Any] = []
        # The outputs of the last re-run.
        self._flat: list[Any] = []
        # The state that a step has spoiled: its faults, its positions, and its two versions.
        self._spoiled = Reading()
        self._spoiled_inputs: list[int] = []
        self._versions: tuple[list[Ref], list[Ref]] | None = None
        # Of the last step too: its exception, whether that was about a value, and its log.
        self._error: Exception | None = None
        self._is_refused = False
        # Whether a graph has callbacks, whose errors are then raised by their own step.
        self._waits = False
        self._log: Callable[[], JaxRecorder | None] = lambda: None

    def _clear(self) -> None:
        """Lets go of what only a running step needs."""
        self._given: tuple[StepCall, Flat, dict[int, int], Hashable] | None = None
        self._kept: list[Leaves] = []
        self._before: dict[int, tuple[Ref, Measures, int]] = {}
        self._recorder: JaxRecorder | None = None

    def accepts(self, call: StepCall) -> bool:
        return internals.is_top_level() and not internals.is_watching()

    def is_graph(self, call: StepCall) -> bool:
        return self._look_at(call)[3] in self._graphs

    def needs_recording(self, call: StepCall) -> bool:
        """With a log of its calls, a step of Python never has to run again."""
        return not self.is_graph(call)

    def discover(self, reachable: ReachableObjects, python_state: PythonState) -> None:
        self._slots, self._given = Slots(reachable), None

    def declare_inputs(self, call: StepCall) -> Declarations:
        """Names what a recorded step is given."""
        return Declarations(_entries(self._slots.named(arguments_of(call))), is_call=True)

    def declare_outputs(self, declared: Declarations, call: StepCall, result: Any) -> None:
        arguments = arguments_of(call)
        after = _entries(self._slots.named(arguments))
        earlier = {(path, id(array)) for path, array in declared.before}
        changed = {path[0] for path, array in after if (path, id(array)) not in earlier}
        # What the step only closes over is a constant.
        named = changed.union(arguments)
        declared.before = [entry for entry in declared.before if entry.path[0] in named]
        declared.after = trees.entries(("result",), result)
        declared.after += [entry for entry in after if entry.path[0] in changed]

    def bytes_to_copy(self, call: StepCall) -> int:
        form = self._graphs[self._look_at(call)[3]]
        return form.nbytes if form.donated and self._options.may_copy_parameters else 0

    def snapshot(self, call: StepCall, is_full: bool) -> Leaves:
        _, (leaves, _), sources, key = self._look_at(call)
        state = {output: leaves[at] for at, output in sources.items()}
        if not (key in self._graphs and self._graphs[key].donated):
            return self._keep(state, ())
        # It may outlive many steps, so what is not donated has to leave the device too.
        known = {id(ref()): saved for ref, saved in self._copies if not _is_gone(ref())}
        self._copies = []
        kept = self._keep({at: known.get(id(leaf), leaf) for at, leaf in state.items()}, state)
        copies = ((state[at], x) for at, x in kept.items() if isinstance(x, arrays.Saved))
        self._copies = [(weak(leaf), saved) for leaf, saved in copies]
        return kept

    def save_inputs(self, call: StepCall) -> SavedInputs:
        _, (leaves, structure), sources, key = self._look_at(call)
        others = {at: leaf for at, leaf in enumerate(leaves) if at not in sources}
        if key in self._graphs:
            others = self._keep(self._batches.kept(others), self._graphs[key].donated)
        else:
            others = self._keep(others, ())
        self._measure_inputs(leaves, structure, sources)
        if self.can_rerun and has_accelerator():
            self._on_device.offload()
        nbytes = sum([getattr(leaf, "nbytes", 0) for leaf in others.values()])
        return SavedInputs(_Inputs(call.function, structure, self._slots, sources, others), nbytes)

    def begin(self, call: StepCall) -> None:
        self._look_at(call)

    def invoke(self, call: StepCall) -> Any:
        if replaying():
            return self._invoke_again(call)
        self._error = None
        try:
            result = call.function(*call.args, **call.kwargs)
            if self._waits:
                jax.block_until_ready((result, self._slots.read()))
        except Exception as error:
            self._error = error
            raise
        return result

    def _invoke_again(self, call: StepCall) -> Any:
        if self._recorder is None or self._error is None:
            # A recorded call takes the slow path, where JAX may refuse what it had let pass.
            with internals.without_prints(), jax.debug_nans(False), jax.debug_infs(False):
                return jax.block_until_ready(call.function(*call.args, **call.kwargs))
        # The callback that raised may be one of `jax.debug`'s, and the sandbox keeps them quiet.
        try:
            return call.function(*call.args, **call.kwargs)
        except jax.errors.JaxRuntimeError as error:
            # JAX's fast path, which a recorded call does not take, raises another type.
            if type(self._error) is ValueError:
                raise ValueError(*error.args) from error
            raise

    def end(self, result: Any) -> PendingReading:
        assert self._given is not None
        (call, flat, _, key), recorder, before = self._given, self._recorder, self._before
        if recorder is not None:
            self._keep_donated(recorder.capture)
        self._clear()
        # A function may also have put its results into a dict that it was given.
        outputs = jax.tree.flatten([result, *self._slots.read(), *call.args], self._slots.is_leaf)
        leaves = outputs[0]
        if replaying():
            self._flat = leaves
            return PendingReading()
        self._outputs, self._is_chained = list(map(weak, leaves)), False
        self._is_refused = recorder is not None and recorder.recording().is_refused()
        self._log = weakref.ref(recorder) if recorder else self._log
        was_graph = key in self._graphs
        if recorder is None and refusals.may_refuse(self._error):
            self._graphs.pop(key, None)
            return PendingReading(Question(self._raised().faults, is_tentative=True))
        form = self._form = self._form_of(Finished(call, key, self._slots, flat, outputs), recorder)
        checker = form.checker
        inner = bad_numbers(recorder, checker.is_whole) if recorder and not was_graph else None
        read_numbers = self._forms.start_numbers(key, flat[0], recorder)
        wanted = form.measured_outputs
        checked = {at: leaves[at] for at in wanted if not arrays.is_deleted(leaves[at])}
        after = Measures(checked)
        self._measured = {id(x[0]()): x for x in before.values() if isinstance(x[0], weakref.ref)}
        self._measured.update({id(x): (self._outputs[at], after, at) for at, x in checked.items()})
        self._returned_errors = refusals.errors_in(result) if form.is_checkified else []
        self._is_chained = bool(form.donated) and key in self._graphs
        if self._is_chained and recorder is None and has_accelerator():
            given = set(map(id, flat[0]))
            self._undelivered = [leaves[at] for at in form.state if id(leaves[at]) not in given]
        # Python that had trained on such inputs has turned back before its backward pass.
        stopped = key in self._forms.trained and not checker.trains
        conclude = partial(
            self._conclude, checker, list(map(weak, flat[0])), self._outputs, stopped
        )

        def read() -> Reading:
            earlier = {at: own.values[place] for at, (_, own, place) in before.items()}
            numbers = read_numbers(earlier, after.values)
            return conclude(checker.read(earlier, after.values, numbers, inner))

        # Otherwise a late check would keep one more version of the state on the device.
        return _Check(after, read, may_lag=bool(form.donated))

    def state_bytes(self) -> int:
        return 0 if self._form is None else self._form.nbytes

    def needs_last_step(self) -> bool:
        return self._is_chained or bool(self._returned_errors)

    def release_result(self, result: Any) -> Any:
        self._undelivered, self._flat = [], []
        if self._parked:
            # Nothing of the re-run may be left on the device.
            gc.collect()
            trees = self._parked.put_back([result, *self._slots.read()], self._slots.is_leaf)
            result, *values = trees
            self._slots.write(values)
            made = jax.tree.leaves(trees, self._slots.is_leaf) if result is not None else []
            self._outputs = [*map(weak, made), *self._outputs[len(made) :]] if made else []
        return result

    def read_state(self, call: StepCall | None) -> Reading:
        if call is None and self._throws_at_exit():
            return self._raised()
        if call is None:
            is_taken = self._versions is None or caller.has_taken(*map(_alive, self._versions))
            return self._spoiled if is_taken else Reading()
        leaves = self._flatten(call)[0]
        state = {at: leaves[at] for at in self._spoiled_inputs if at < len(leaves)}
        measures = Measures({at: leaf for at, leaf in state.items() if is_inexact(leaf)}).values
        return self._spoiled if any(x.counts.bad for x in measures.values()) else Reading()

    def is_failure(self, error: Exception) -> bool:
        return self._is_refused

    def resolve_tentative(self, reading: Reading, recorder: Recorder, is_later: bool) -> Reading:
        assert isinstance(reading, Question) and isinstance(recorder, JaxRecorder)
        if not self.can_rerun:
            return replace(reading, is_tentative=False)
        if reading.answer is not None:
            return reading.answer(recorder.reading())
        return recorder.reading() if recorder.recording().is_refused() else Reading(is_empty=True)

    @contextlib.contextmanager
    def preserving_state(self, snapshot: Any) -> Iterator[None]:
        values = self._slots.read()
        try:
            yield
        finally:
            self._flat = []
            self._slots.write(values)

    def restore(self, snapshot: Mapping[int, Any]) -> None:
        if self._undelivered:
            # A step that donates may have no room for a second state.
            self._parked.add(self._undelivered)
            gc.collect()
        self._flat = [snapshot.get(at) for at in range(max(snapshot, default=-1) + 1)]

    def load_inputs(self, content: _Inputs) -> StepCall:
        kept = {at: self._flat[source] for at, source in content.sources.items()} | content.others
        leaves = [kept[at] for at in sorted(kept)]
        leaves = [x.restored() if isinstance(x, arrays.Saved) else x for x in leaves]
        if any(map(arrays.is_deleted, leaves)):
            raise RuntimeError("its arguments were donated, and there is no copy of them")
        args, kwargs, values = content.structure.unflatten(leaves)
        content.slots.write(values)
        return StepCall(content.function, args, kwargs)

    def skipped_result(self, call: StepCall, result: Any) -> Any:
        assert self._form is not None
        inputs, self._spoiled = self._flatten(call)[0], Reading()
        self._flat, self._outputs = [], []
        if result is None:
            return None
        feeds = self._form.checker.earlier | self._form.signature.feeds
        leaves, structure = jax.tree.flatten(result, self._slots.is_leaf)
        leaves = [inputs[feeds[at]] if at in feeds else leaf for at, leaf in enumerate(leaves)]
        changed = jax.tree.leaves(self._slots.read(), self._slots.is_leaf)
        self._outputs = list(map(weak, leaves + changed))
        return structure.unflatten(leaves)

    def start_recording(self, call: StepCall, options: RecorderOptions) -> Recorder:
        self._recorder = JaxRecorder(Capture(self._options.may_copy_parameters, is_frugal=True))
        self._recorder.declared = self.declare_inputs(call)
        self._recorder.start()
        return self._recorder

    def stop_recording(self, recorder: Any, result: Any, error: BaseException | None) -> None:
        is_thrown = error is None and replaying() and refusals.is_from_checkify(self._error)
        recorder.stop(refusals.thrown_error(result) if is_thrown else error)
        assert self._given is not None
        self.declare_outputs(recorder.declared, self._given[0], result)

    def batch_only_trace(self, snapshot: Any, content: _Inputs) -> Writable | None:
        leaves = [content.others.get(at) for at in range(content.structure.num_leaves)]
        args, kwargs, _ = content.structure.unflatten(leaves)
        batch = _entries(arguments_of(StepCall(content.function, args, kwargs)))
        return Recording([], Declarations(batch=[(entry, 0) for entry in batch]))

    def _raised(self) -> Reading:
        return Reading().adding("raised", type(self._error).__name__)

    def _throws_at_exit(self) -> bool:
        """Whether the program has ended on an error that its last, checkified step returned."""
        error = getattr(sys, "last_value", None)
        if self._error is not None or not refusals.is_from_checkify(error):
            return False
        # A step that was logged gets the throw added to its log. A graph runs again, with it.
        recorder = self._log() or JaxRecorder()
        recorder.start()
        self._error = refusals.thrown_error(self._returned_errors)
        recorder.stop(self._error)
        return self._error is not None

    def _flatten(self, call: StepCall) -> Flat:
        tree = call.args, dict(call.kwargs), self._slots.read()
        return jax.tree.flatten(tree, self._slots.is_leaf)

    def _look_at(self, call: StepCall) -> tuple[StepCall, Flat, dict[int, int], Hashable]:
        """Its inputs, which output of the last step each one is, and the key of its graph."""
        if self._given is None or self._given[0] is not call:
            leaves, structure = flat = self._flatten(call)
            # Of two places with one array, the first: the result comes before the arguments.
            outputs = [ref() for ref in reversed(self._outputs)]
            places = dict(zip(map(id, outputs), range(len(outputs) - 1, -1, -1), strict=True))
            sources = {
                at: places[id(leaf)]
                for at, leaf in enumerate(leaves)
                if id(leaf) in places and arrays.is_jax_type(type(leaf))
            }
            flags = [leaf for leaf in leaves if type(leaf) in (bool, str)]
            self._given = call, flat, sources, (structure, *flags)
        return self._given

    def _measure_inputs(self, leaves: list[Any], structure: Any, sources: dict[int, int]) -> None:
        form = self._form
        known = {identity: x for identity, x in self._measured.items() if id(x[0]()) == identity}
        if form is not None and form.signature.inputs == structure and form.checker.inputs:
            wanted = form.measured_inputs
        else:
            wanted = [at for at, x in enumerate(leaves) if is_inexact(x) or is_counter(x)]
        if form is not None and form.signature.inputs == structure:
            form.signature.learn(sources)
        new = {at: leaves[at] for at in wanted if id(leaves[at]) not in known}
        self._before = {at: known[id(leaves[at])] for at in wanted if at not in new}
        new = {at: leaf for at, leaf in new.items() if not arrays.is_deleted(leaf)}
        fresh = Measures(new)
        self._before |= {at: (weak(x), fresh, at) for at, x in new.items()}
        self._measured, self._outputs, self._versions = {}, [], None
        caller.before_saving(None)

    def _keep(self, leaves: dict[int, Any], at_risk: Container[int]) -> Leaves:
        kept = Leaves(leaves)
        if self._options.may_copy_parameters and self.can_rerun:
            chosen = (at for at in leaves if at in at_risk and isinstance(leaves[at], jax.Array))
            kept.update({at: arrays.Saved(leaves[at]) for at in chosen})
        if self.can_rerun and has_accelerator():
            self._on_device.add(kept)
        self._kept.append(kept)
        return kept

    def _keep_donated(self, capture: Capture) -> None:
        for kept in self._kept:
            for at, leaf in kept.items():
                if (held := capture.find(leaf)) is not None and held.saved is not None:
                    kept[at] = held.saved

    def _form_of(self, step: Finished, recorder: JaxRecorder | None) -> Form:
        form = self._graphs.get(step.key)
        if form is None and recorder is not None:
            form, is_new = self._forms.learn(step, recorder)
            calls = recorder.capture.calls
            if is_new:
                donates = any(each.donated for each in calls)
                self.can_rerun &= self._options.may_copy_parameters or not donates
                self._slots = self._slots.without_logs()
            if step.key in self._graphs and not has_accelerator():
                self._waits |= any(each.has_callbacks for each in calls)
        elif form is None or form.signature.outputs != step.outputs[1]:
            # It raised, or a static argument has made it another graph.
            form = self._forms.make(step, Recording([], Declarations()))
            self._graphs.pop(step.key, None)
        return form

    def _conclude(
        self, checker: Checker, old: list[Ref], new: list[Ref], stopped: bool, reading: Reading
    ) -> Reading:
        """Adds what is known of the code around the step."""
        if isinstance(reading, Question) and (answer := reading.answer) is not None:
            conclude = partial(self._conclude, checker, old, new, stopped)
            return replace(reading, answer=lambda recorded: conclude(answer(recorded)))
        if stopped and reading.symptom is not None and not reading.has("state"):
            return replace(reading.adding("loss", reading.symptom["name"]), trains=True)
        faults = [fault for fault in reading.faults if fault["kind"] == "state"]
        self._spoiled = Reading(faults, is_inherited=True)
        if not faults:
            return reading
        pairs = checker.spoiled(reading)
        self._spoiled_inputs = [*pairs.values(), *(checker.state if reading.is_inherited else ())]
        versions = [old[at] for at in pairs.values()], [new[at] for at in pairs]
        is_open = self._options.on_failure != "skip" and not reading.is_inherited
        if not (is_open and reading.trains and caller.may_drop(_alive(versions[0]))):
            return reading
        self._versions = versions
        caller.before_saving(self.listener.check)
        return caller.as_skipped(reading)


def _is_gone(leaf: Any) -> bool:
    return leaf is None or arrays.is_deleted(leaf)


def _alive(references: Iterable[Ref]) -> list[Any]:
    return [leaf for ref in references if not _is_gone(leaf := ref())]


def _entries(roots: Mapping[str, Any]) -> list[trees.Entry]:
    return [entry for name, tree in roots.items() for entry in trees.entries((name,), tree)]
