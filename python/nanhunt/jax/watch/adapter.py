"""What `nanhunt.watch` needs from JAX.

A step is a function from flat inputs (arguments and mutable state) to flat outputs (result and
mutable state). An input that is an output of the previous step is state. A re-run gets that from
its own previous step, so only the other inputs have to be saved.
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
import numpy as np

from nanhunt.catch.adapter import Adapter, PendingReading, SavedInputs, StepCall
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.python_state import PythonState
from nanhunt.catch.reachable import ReachableObjects
from nanhunt.catch.sandbox import replaying
from nanhunt.jax import internals
from nanhunt.jax.capture.analysis.interface import Declarations
from nanhunt.jax.capture.calls import value_errors
from nanhunt.jax.capture.calls.call_log import CallLog
from nanhunt.jax.capture.recorder import JaxRecorder, Recording
from nanhunt.jax.checks import caller_variables
from nanhunt.jax.checks.check import StepChecker, TentativeReading
from nanhunt.jax.core import annotations, arrays, trees
from nanhunt.jax.core.array_stats import AsyncStats, is_counter, is_inexact
from nanhunt.jax.core.devices import has_accelerator
from nanhunt.jax.core.offload import OffloadedResults, Ref, SavedLeaves, SnapshotOffloader, weak
from nanhunt.jax.core.trees import Flat
from nanhunt.jax.watch.mutable_state import MutableState
from nanhunt.jax.watch.signature import arguments_of
from nanhunt.jax.watch.variants import FinishedStep, StepVariant, StepVariants, nonfinite_pattern
from nanhunt.step.recorder import Recorder, RecorderOptions, Writable
from nanhunt.step.rule import Reading


@dataclass
class _Inputs:
    function: Callable[..., Any]
    structure: Any
    mutable: MutableState
    # {position of an input that is state: its position among the previous step's outputs}
    sources: dict[int, int]
    others: SavedLeaves


class _Check(PendingReading):
    def __init__(self, stats: AsyncStats, read: Callable[[], Reading], may_lag: bool) -> None:
        self._stats, self._read, self._may_lag = stats, read, may_lag

    def ready(self) -> bool:
        return not self._may_lag or self._stats.ready()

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
        self._mutable = MutableState()
        self._variants = StepVariants(JaxAdapter.invoke.__code__, self.reported_loss)
        self._graphs = self._variants.graphs
        self._clear()
        self._offloader, self._offloaded = SnapshotOffloader(), OffloadedResults()
        # The host copies in the last snapshot, so that frozen weights are copied only once.
        self._copies: list[tuple[Ref, arrays.HostCopy]] = []
        # Of the last step: its variant, its outputs, and the stats of its arrays by `id`.
        self._variant: StepVariant | None = None
        self._outputs: list[Ref] = []
        self._measured: dict[int, tuple[Ref, AsyncStats, int]] = {}
        self._is_chained = False
        self._returned_errors: list[Any] = []
        # The last step's new state, until it is returned to the program.
        self._unreleased: list[Any] = []
        # The outputs of the last re-run.
        self._flat: list[Any] = []
        # The state that a step has spoiled: the faults, the positions, the old and new arrays.
        self._spoiled = Reading()
        self._spoiled_inputs: list[int] = []
        self._versions: tuple[list[Ref], list[Ref]] | None = None
        # Of the last step too: its exception, whether that was about a value, and its log.
        self._error: Exception | None = None
        self._raised_on_value = False
        # Whether to wait for each step, so that a callback's error is raised by its own step.
        self._waits = False
        self._log: Callable[[], JaxRecorder | None] = lambda: None

    def _clear(self) -> None:
        """Drops what only a running step needs."""
        self._given: tuple[StepCall, Flat, dict[int, int], Hashable] | None = None
        self._kept: list[SavedLeaves] = []
        self._before: dict[int, tuple[Ref, AsyncStats, int]] = {}
        self._recorder: JaxRecorder | None = None

    def accepts(self, call: StepCall) -> bool:
        return internals.is_top_level() and not internals.is_watching()

    def is_graph(self, call: StepCall) -> bool:
        return self._inspect(call)[3] in self._graphs

    def needs_recording(self, call: StepCall) -> bool:
        """With a log of its calls, a step of Python never has to run again."""
        return not self.is_graph(call)

    def discover(self, reachable: ReachableObjects, python_state: PythonState) -> None:
        self._mutable, self._given = MutableState(reachable), None

    def declare_inputs(self, call: StepCall) -> Declarations:
        """Names what a recorded step is given."""
        return Declarations(_entries(self._mutable.named(arguments_of(call))), is_call=True)

    def declare_outputs(self, declared: Declarations, call: StepCall, result: Any) -> None:
        arguments = arguments_of(call)
        after = _entries(self._mutable.named(arguments))
        earlier = {(path, id(array)) for path, array in declared.before}
        changed = {path[0] for path, array in after if (path, id(array)) not in earlier}
        # What the step only closes over is a constant.
        named = changed.union(arguments)
        declared.before = [entry for entry in declared.before if entry.path[0] in named]
        declared.after = trees.entries(("result",), result)
        declared.after += [entry for entry in after if entry.path[0] in changed]

    def bytes_to_copy(self, call: StepCall) -> int:
        variant = self._graphs[self._inspect(call)[3]]
        return variant.nbytes if variant.donated and self._options.may_copy_parameters else 0

    def snapshot(self, call: StepCall, is_full: bool) -> SavedLeaves:
        _, (leaves, _), sources, key = self._inspect(call)
        state = {output: leaves[at] for at, output in sources.items()}
        if not (key in self._graphs and self._graphs[key].donated):
            return self._keep(state, ())
        # The snapshot may outlive many steps, so even arrays that are not donated go to the host.
        known = {id(ref()): saved for ref, saved in self._copies if not _is_gone(ref())}
        self._copies = []
        kept = self._keep({at: known.get(id(leaf), leaf) for at, leaf in state.items()}, state)
        copies = ((state[at], x) for at, x in kept.items() if isinstance(x, arrays.HostCopy))
        self._copies = [(weak(leaf), saved) for leaf, saved in copies]
        return kept

    def save_inputs(self, call: StepCall) -> SavedInputs:
        _, (leaves, structure), sources, key = self._inspect(call)
        others = {at: leaf for at, leaf in enumerate(leaves) if at not in sources}
        if key in self._graphs:
            # A loader may fill the same NumPy buffer again.
            others |= {at: x.copy() for at, x in others.items() if isinstance(x, np.ndarray)}
            others = self._keep(others, self._graphs[key].donated)
        else:
            others = self._keep(others, ())
        self._measure_inputs(leaves, structure, sources)
        if self.can_rerun and has_accelerator():
            self._offloader.offload()
        nbytes = sum([getattr(leaf, "nbytes", 0) for leaf in others.values()])
        return SavedInputs(
            _Inputs(call.function, structure, self._mutable, sources, others), nbytes
        )

    def begin(self, call: StepCall) -> None:
        self._inspect(call)

    def invoke(self, call: StepCall) -> Any:
        if replaying():
            return self._invoke_again(call)
        self._error = None
        try:
            result = call.function(*call.args, **call.kwargs)
            if self._waits:
                jax.block_until_ready((result, self._mutable.read()))
        except Exception as error:
            self._error = error
            raise
        return result

    def _invoke_again(self, call: StepCall) -> Any:
        if self._recorder is None or self._error is None:
            # A logged call takes JAX's slow path, where `jax_debug_nans` checks more.
            with internals.without_prints(), jax.debug_nans(False), jax.debug_infs(False):
                return jax.block_until_ready(call.function(*call.args, **call.kwargs))
        # Prints stay on, since the callback that raised may be one. The sandbox mutes them.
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
            self._keep_donated(recorder.call_log)
        self._clear()
        # A function may also have put its results into a dict that it was given.
        outputs = jax.tree.flatten(
            [result, *self._mutable.read(), *call.args], self._mutable.is_leaf
        )
        leaves = outputs[0]
        if replaying():
            self._flat = leaves
            return PendingReading()
        self._outputs, self._is_chained = list(map(weak, leaves)), False
        self._raised_on_value = recorder is not None and recorder.recording().raised_on_value()
        self._log = weakref.ref(recorder) if recorder else self._log
        was_graph = key in self._graphs
        if recorder is None and value_errors.may_be_about_value(self._error):
            self._graphs.pop(key, None)
            return PendingReading(TentativeReading(self._raised().faults, is_tentative=True))
        variant = self._variant = self._variant_of(
            FinishedStep(call, key, self._mutable, flat, outputs), recorder
        )
        checker = variant.checker
        inner = (
            nonfinite_pattern(recorder, checker.is_whole_training)
            if recorder and not was_graph
            else None
        )
        read_scalars = self._variants.start_scalars(key, flat[0], recorder)
        wanted = variant.measured_outputs
        checked = {at: leaves[at] for at in wanted if not arrays.is_deleted(leaves[at])}
        after = AsyncStats(checked)
        self._measured = {id(x[0]()): x for x in before.values() if isinstance(x[0], weakref.ref)}
        self._measured.update({id(x): (self._outputs[at], after, at) for at, x in checked.items()})
        self._returned_errors = value_errors.errors_in(result) if variant.is_checkified else []
        self._is_chained = bool(variant.donated) and key in self._graphs
        if self._is_chained and recorder is None and has_accelerator():
            given = set(map(id, flat[0]))
            self._unreleased = [leaves[at] for at in variant.state if id(leaves[at]) not in given]
        # Python that trained on such inputs before has returned before its backward pass.
        stopped = key in self._variants.trained and not checker.trains
        conclude = partial(
            self._conclude, checker, list(map(weak, flat[0])), self._outputs, stopped
        )

        def read() -> Reading:
            earlier = {at: own.values[place] for at, (_, own, place) in before.items()}
            scalars = read_scalars(earlier, after.values)
            return conclude(checker.read(earlier, after.values, scalars, inner))

        # Without donation, a late check would keep one more version of the state on the device.
        return _Check(after, read, may_lag=bool(variant.donated))

    def state_bytes(self) -> int:
        return 0 if self._variant is None else self._variant.nbytes

    def needs_last_step(self) -> bool:
        return self._is_chained or bool(self._returned_errors)

    def release_result(self, result: Any) -> Any:
        self._unreleased, self._flat = [], []
        if self._offloaded:
            # Nothing of the re-run may be left on the device.
            gc.collect()
            trees = self._offloaded.put_back([result, *self._mutable.read()], self._mutable.is_leaf)
            result, *values = trees
            self._mutable.write(values)
            made = jax.tree.leaves(trees, self._mutable.is_leaf) if result is not None else []
            self._outputs = [*map(weak, made), *self._outputs[len(made) :]] if made else []
        return result

    def read_state(self, call: StepCall | None) -> Reading:
        if call is None and self._throws_at_exit():
            return self._raised()
        if call is None:
            is_taken = self._versions is None or caller_variables.has_taken(
                *map(_alive, self._versions)
            )
            return self._spoiled if is_taken else Reading()
        leaves = self._flatten(call)[0]
        state = {at: leaves[at] for at in self._spoiled_inputs if at < len(leaves)}
        stats = AsyncStats({at: leaf for at, leaf in state.items() if is_inexact(leaf)}).values
        return self._spoiled if any(x.counts.bad for x in stats.values()) else Reading()

    def is_failure(self, error: Exception) -> bool:
        return self._raised_on_value

    def resolve_tentative(self, reading: Reading, recorder: Recorder, is_later: bool) -> Reading:
        assert isinstance(reading, TentativeReading) and isinstance(recorder, JaxRecorder)
        if not self.can_rerun:
            return replace(reading, is_tentative=False)
        if reading.resolve is not None:
            return reading.resolve(recorder.reading())
        return (
            recorder.reading() if recorder.recording().raised_on_value() else Reading(is_empty=True)
        )

    @contextlib.contextmanager
    def preserving_state(self, snapshot: Any) -> Iterator[None]:
        values = self._mutable.read()
        try:
            yield
        finally:
            self._flat = []
            self._mutable.write(values)

    def restore(self, snapshot: Mapping[int, Any]) -> None:
        if self._unreleased:
            # A step that donates may have no room for a second state.
            self._offloaded.add(self._unreleased)
            gc.collect()
        self._flat = [snapshot.get(at) for at in range(max(snapshot, default=-1) + 1)]

    def load_inputs(self, content: _Inputs) -> StepCall:
        kept = {at: self._flat[source] for at, source in content.sources.items()} | content.others
        leaves = [kept[at] for at in sorted(kept)]
        leaves = [x.restored() if isinstance(x, arrays.HostCopy) else x for x in leaves]
        if any(map(arrays.is_deleted, leaves)):
            raise RuntimeError("its arguments were donated, and there is no copy of them")
        args, kwargs, values = content.structure.unflatten(leaves)
        content.mutable.write(values)
        return StepCall(content.function, args, kwargs)

    def skipped_result(self, call: StepCall, result: Any) -> Any:
        assert self._variant is not None
        inputs, self._spoiled = self._flatten(call)[0], Reading()
        self._flat, self._outputs = [], []
        if result is None:
            return None
        next_inputs = self._variant.checker.earlier | self._variant.signature.next_inputs
        leaves, structure = jax.tree.flatten(result, self._mutable.is_leaf)
        leaves = [
            inputs[next_inputs[at]] if at in next_inputs else leaf for at, leaf in enumerate(leaves)
        ]
        changed = jax.tree.leaves(self._mutable.read(), self._mutable.is_leaf)
        self._outputs = list(map(weak, leaves + changed))
        return structure.unflatten(leaves)

    def start_recording(self, call: StepCall, options: RecorderOptions) -> Recorder:
        self._recorder = JaxRecorder(CallLog(self._options.may_copy_parameters, holds_weakly=True))
        self._recorder.declared = self.declare_inputs(call)
        self._recorder.start()
        return self._recorder

    def stop_recording(self, recorder: Any, result: Any, error: BaseException | None) -> None:
        is_thrown = error is None and replaying() and value_errors.is_from_checkify(self._error)
        recorder.stop(value_errors.thrown_error(result) if is_thrown else error)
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
        if self._error is not None or not value_errors.is_from_checkify(error):
            return False
        # The throw is added to the step's log. A graph has none, and is run again with the throw.
        recorder = self._log() or JaxRecorder()
        recorder.start()
        self._error = value_errors.thrown_error(self._returned_errors)
        recorder.stop(self._error)
        return self._error is not None

    def _flatten(self, call: StepCall) -> Flat:
        tree = call.args, dict(call.kwargs), self._mutable.read()
        return jax.tree.flatten(tree, self._mutable.is_leaf)

    def _inspect(self, call: StepCall) -> tuple[StepCall, Flat, dict[int, int], Hashable]:
        """Gives the call, its flat inputs, their sources in the last step, and its graph's key."""
        if self._given is None or self._given[0] is not call:
            leaves, structure = flat = self._flatten(call)
            # An array may be in two positions. The first wins, since the result comes first.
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
        variant = self._variant
        known = {identity: x for identity, x in self._measured.items() if id(x[0]()) == identity}
        if variant is not None and variant.signature.inputs == structure and variant.checker.inputs:
            wanted = variant.measured_inputs
        else:
            wanted = [at for at, x in enumerate(leaves) if is_inexact(x) or is_counter(x)]
        if variant is not None and variant.signature.inputs == structure:
            variant.signature.learn(sources)
        new = {at: leaves[at] for at in wanted if id(leaves[at]) not in known}
        self._before = {at: known[id(leaves[at])] for at in wanted if at not in new}
        new = {at: leaf for at, leaf in new.items() if not arrays.is_deleted(leaf)}
        fresh = AsyncStats(new)
        self._before |= {at: (weak(x), fresh, at) for at, x in new.items()}
        self._measured, self._outputs, self._versions = {}, [], None
        caller_variables.before_saving(None)

    def _keep(self, leaves: dict[int, Any], at_risk: Container[int]) -> SavedLeaves:
        kept = SavedLeaves(leaves)
        if self._options.may_copy_parameters and self.can_rerun:
            chosen = (at for at in leaves if at in at_risk and isinstance(leaves[at], jax.Array))
            kept.update({at: arrays.HostCopy(leaves[at]) for at in chosen})
        if self.can_rerun and has_accelerator():
            self._offloader.add(kept)
        self._kept.append(kept)
        return kept

    def _keep_donated(self, capture: CallLog) -> None:
        for kept in self._kept:
            for at, leaf in kept.items():
                if (held := capture.find(leaf)) is not None and held.saved is not None:
                    kept[at] = held.saved

    def _variant_of(self, step: FinishedStep, recorder: JaxRecorder | None) -> StepVariant:
        variant = self._graphs.get(step.key)
        if variant is None and recorder is not None:
            variant, is_new = self._variants.learn(step, recorder)
            calls = recorder.call_log.calls
            if is_new:
                donates = any(each.donated for each in calls)
                if donates and self.can_rerun and not self._options.may_copy_parameters:
                    self.can_rerun = False
                    self.why_no_rerun = "it donates its state, and snapshot_every=0 keeps no copy"
                self._mutable = self._mutable.without_logs()
            if step.key in self._graphs and not has_accelerator():
                self._waits |= any(each.has_callbacks for each in calls)
        elif variant is None or variant.signature.outputs != step.outputs[1]:
            # It raised, or a static argument has made it another graph.
            variant = self._variants.make(step, Recording([], Declarations()))
            self._graphs.pop(step.key, None)
        return variant

    def _conclude(
        self, checker: StepChecker, old: list[Ref], new: list[Ref], stopped: bool, reading: Reading
    ) -> Reading:
        """Corrects a reading by what the caller does with the update."""
        if isinstance(reading, TentativeReading) and (resolve := reading.resolve) is not None:
            conclude = partial(self._conclude, checker, old, new, stopped)
            return replace(reading, resolve=lambda recorded: conclude(resolve(recorded)))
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
        if not (is_open and reading.trains and caller_variables.may_drop(_alive(versions[0]))):
            return reading
        self._versions = versions
        caller_variables.before_saving(self.listener.check)
        return caller_variables.as_skipped(reading)


def _is_gone(leaf: Any) -> bool:
    return leaf is None or arrays.is_deleted(leaf)


def _alive(references: Iterable[Ref]) -> list[Any]:
    return [leaf for ref in references if not _is_gone(leaf := ref())]


def _entries(roots: Mapping[str, Any]) -> list[trees.NamedArray]:
    return [entry for name, tree in roots.items() for entry in trees.entries((name,), tree)]
