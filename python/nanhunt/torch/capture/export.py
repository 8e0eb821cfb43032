"""Builds the trace's graph from the log of a finished step."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from nanhunt.torch.capture.collective_log import describe_collectives
from nanhunt.torch.capture.compiled_runs import CompiledRun, ForwardCall
from nanhunt.torch.capture.memory import UNINITIALISED
from nanhunt.torch.capture.outcome import Outcome
from nanhunt.torch.capture.read_masks import ReadMasks
from nanhunt.torch.capture.reexecution import compute_again
from nanhunt.torch.capture.step_log import StepLog
from nanhunt.torch.compiled.sources import function_name
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import Lowered, OpCall, Ref, Value
from nanhunt.torch.core.measure import number_in
from nanhunt.trace.crop import Piece, bytes_at, plan_pieces
from nanhunt.trace.graph import Graph, Intermediates, ReadBytes, Result, ValueId, View
from nanhunt.trace.layout import Layout
from nanhunt.trace.names import UniqueNames
from nanhunt.trace.source import Stack


def build_graph(step: StepLog, outcome: Outcome) -> Graph:
    return _Exporter(step, outcome).graph


def _without_unread_allocations(calls: list[OpCall], outcome: Outcome) -> list[OpCall]:
    """Drops uninitialised memory that no op reads, as when an in-place op overwrites it."""
    if not any(call.lowered is UNINITIALISED for call in calls):
        return calls
    read: set[Value | None] = {ref.value for call in calls for ref in call.operands}
    read.update(result.base for call in calls for result in call.results)
    read.update(output.observed.ref.value for output in outcome.outputs)
    return [
        call for call in calls if call.lowered is not UNINITIALISED or call.results[0].value in read
    ]


def _result_name(kind: str, position: int, input_name: str) -> str:
    if kind == "output":
        return f"result.{position}"
    if input_name:
        return f"grad.{input_name}" if kind == "gradient" else f"new.{input_name}"
    return f"grad.argument.{position}" if kind == "gradient" else f"argument.{position}"


def _all_of(value: Value) -> Piece:
    return Piece(0, 1, value.size, value.size)


def _reader(value: Value, contents: Any, piece: Piece, reads: ReadMasks) -> ReadBytes:
    dtype = value.dtype

    def read() -> Any:
        data, mask = tensors.read_piece(contents, dtype, piece), reads.mask(value)
        if mask is None:
            return data
        rows = Layout(dtype, (piece.rows, piece.width), (piece.pitch, 1), piece.start)
        return data * bytes_at(mask, rows).ravel()

    return read


def _fetch(
    step: StepLog,
    results: list[Value],
    reads: ReadMasks,
    numbers: Collection[ValueId],
    take: Callable[[ValueId, ReadBytes], None],
) -> None:
    wanted = {results[number]: number for number in numbers}
    for value, storage in compute_again(step.memory.calls, wanted, step.collectives.unpinned):
        take(wanted[value], _reader(value, storage, _all_of(value), reads))


class _Exporter:
    def __init__(self, step: StepLog, outcome: Outcome) -> None:
        self.graph = Graph()
        self._step = step
        self._outcome = outcome
        self._leaf_views: dict[Ref, View] = {}
        self._results: dict[Value, ValueId] = {}
        self._ops: dict[OpCall, int] = {}
        self._bodies: dict[Lowered, int] = {}
        self._sites: dict[tuple[Any, ...], int] = {}
        self._regions: dict[ForwardCall, int] = {}
        self._frames: dict[tuple[int, int], int] = {}

        # If the program raised after a test, that test is in the log already.
        calls = list(dict.fromkeys([*step.memory.calls, *(outcome.raised or ())[:1]]))
        calls = _without_unread_allocations(calls, outcome)
        state = (entry.ref for entry in outcome.inputs if entry.role != "batch")
        self._reads = ReadMasks(state, calls, (entry.observed.ref for entry in outcome.outputs))
        self._add_leaves(calls)
        for call in calls:
            self._add_op(call)
        self.graph.intermediates = Intermediates(
            partial(_fetch, step, list(self._results), self._reads)
        )
        if outcome.raised:
            self.graph.set_raised(self._ops[outcome.raised[0]], outcome.raised[1])
        for name, role, ref, axis, is_guess, samples in outcome.inputs:
            view = self._view(ref)
            self.graph.add_input(name, role, view, axis, guessed=is_guess, samples=samples)
        for name, role, (ref, counts), _, excused in outcome.outputs:
            self.graph.add_output(name, role, self._view(ref), counts, excused)
        self._add_compiled_results()
        for settings in step.state.settings.values():
            numbers = ((name, number_in(value)) for name, value in settings)
            self.graph.settings += [(name, value) for name, value in numbers if value is not None]
        if step.collectives.all:
            numbered = [
                (self._ops[collective.call], collective) for collective in step.collectives.all
            ]
            self.graph.summary.update(describe_collectives(numbered))

    def _region(self, run: CompiledRun | None) -> int | None:
        if run is None or run.forward is None or not run.can_run_again:
            return None
        forward = run.forward
        if forward not in self._regions:
            compiler = "inductor" if forward.region.is_inductor else "AOTAutograd"
            self._regions[forward] = self.graph.add_region(
                forward.name, compiler, self._stack(run.site.stack), redrawn=forward.is_redrawn
            )
        return self._regions[forward]

    def _add_compiled_results(self) -> None:
        """Adds the counts that the compiled code gave: each run's, and then the step's outputs."""
        regions = []
        for run in self._step.runs.all:
            if (region := self._region(run)) is not None and run.forward is not None:
                regions.append((not any(x.counts and x.counts.bad for x in run.results), region))
                for (kind, at), _, ref, counts in run.results:
                    name = _result_name(kind, at, self._outcome.names.of(run.forward.state.get(at)))
                    if counts is not None:
                        self.graph.add_compiled_result(region, name, self._view(ref), counts)
        for name, _, (ref, counts), *_ in self._outcome.outputs if regions else ():
            if counts is not None and ref.value.producer is not None:
                self.graph.add_compiled_result(min(regions)[1], name, self._view(ref), counts)

    def _add_leaves(self, calls: list[OpCall]) -> None:
        refs = [ref for call in calls for ref in call.operands]
        bases = (result.base for call in calls for result in call.results)
        refs += [Ref.whole(base) for base in bases if base is not None]
        refs += [entry.ref for entry in self._outcome.inputs]
        refs += [entry.observed.ref for entry in self._outcome.outputs]
        layouts: dict[Value, dict[Layout, None]] = defaultdict(dict)
        for value, layout in refs:
            if value.producer is None:
                layouts[value][layout] = None

        draw_names = UniqueNames()
        for number, (leaf, read) in enumerate(layouts.items()):
            ids: dict[Piece, ValueId] = {}
            for layout, piece in plan_pieces(read, leaf.size).items():
                if piece not in ids:
                    reader = _reader(leaf, leaf.contents, piece, self._reads)
                    written = None if leaf.contents is None else reader
                    ids[piece] = self.graph.add_leaf(leaf.dtype, piece.size, written)
                view = self._leaf_views[Ref(leaf, layout)] = View(
                    ids[piece], piece.relocate(layout)
                )
                if leaf.is_random:
                    self.graph.add_input(draw_names.take(f"random.{number}"), "random", view)

    def _view(self, ref: Ref) -> View:
        if ref.value.producer is None:
            return self._leaf_views[ref]
        return View(self._results[ref.value], ref.layout)

    def _add_op(self, call: OpCall) -> None:
        results = []
        for _, layout, base, counts in call.results:
            if base is not None and base.producer is call:
                raise ValueError(f"{call.lowered.name} writes twice to one storage")
            base_id = None if base is None else self._view(Ref.whole(base)).value
            results.append(Result(layout, base_id, counts))
        forward = call.site.forward
        self._ops[call], ids = self.graph.add_op(
            self._site(call),
            self._body(call.lowered),
            [self._view(ref) for ref in call.operands],
            results,
            forward=None if forward is None else self._ops[forward],
        )
        for (value, *_), value_id in zip(call.results, ids, strict=True):
            self._results[value] = value_id
            if value.contents is not None:
                read = _reader(value, value.contents, _all_of(value), self._reads)
                self.graph.store(value_id, value.dtype, value.size, read)

    def _body(self, lowered: Lowered) -> int | None:
        if lowered.body is None:
            return None
        if lowered not in self._bodies:
            self._bodies[lowered] = self.graph.bodies.add(lowered.body)
        return self._bodies[lowered]

    def _site(self, call: OpCall) -> int:
        lowered, site = call.lowered, call.site
        key = (lowered, site.stack, id(site.scope), site.phase, site.gradient, site.run)
        if key not in self._sites:
            entry: dict[str, Any] = {
                "name": lowered.name,
                "phase": site.phase,
                "stack": self._stack(site.stack),
            }
            optional = {
                "scope": self._outcome.names.of(site.scope),
                "kind": None if lowered.kind == "compute" else lowered.kind,
                "gradient": site.gradient,
                "arguments": lowered.arguments,
                "operand_names": lowered.operand_names,
            }
            entry.update((name, value) for name, value in optional.items() if value)
            if (region := self._region(site.run)) is not None:
                entry["region"] = region
            self._sites[key] = self.graph.sites.add(entry)
        return self._sites[key]

    def _stack(self, stack: Stack) -> int:
        numbers = []
        for position in zip(stack[::2], stack[1::2], strict=True):
            if position not in self._frames:
                frame = self._step.attribution.stacks.describe(*position)
                frame["function"] = function_name(frame["function"])
                self._frames[position] = self.graph.frames.add(frame)
            numbers.append(self._frames[position])
        return self.graph.stacks.add(numbers, tuple(numbers))
