"""Builds the trace's graph from the ops of a finished step."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.batch import shares_of
from nanhunt.tensorflow.capture.outcome import Outcome, StepInput
from nanhunt.tensorflow.core.events import Region
from nanhunt.tensorflow.core.op_context import SourceLine, Stack
from nanhunt.tensorflow.core.values import Buffer, Lowered, RecordedOp, Value
from nanhunt.trace.graph import Graph, Intermediates, ReadBytes, Result, ValueId, View
from nanhunt.trace.layout import Layout
from nanhunt.trace.source import StackTable, describe_line


def build_graph(outcome: Outcome, stacks: StackTable) -> Graph:
    return _Exporter(outcome, stacks).graph


def _reader(contents: NDArray[Any]) -> ReadBytes:
    return lambda: np.ascontiguousarray(contents).reshape(-1).view(np.uint8)


def _fetch(
    readers: Mapping[ValueId, ReadBytes],
    values: Collection[ValueId],
    take: Callable[[ValueId, ReadBytes], None],
) -> None:
    for value in values:
        take(value, readers[value])


class _Exporter:
    def __init__(self, outcome: Outcome, stacks: StackTable) -> None:
        self.graph = Graph()
        self._outcome = outcome
        self._eager_stacks = stacks
        self._ids: dict[Buffer, ValueId] = {}
        self._op_numbers: dict[RecordedOp, int] = {}
        self._bodies: dict[Lowered, int] = {}
        self._sites: dict[tuple[Any, ...], int] = {}
        self._stacks: dict[Stack, int] = {}
        self._regions: dict[Region, int] = {}
        self._frames: dict[Any, int] = {}
        # Where each replica's share lies in the whole batch.
        self._shares: dict[Buffer, tuple[Buffer, int]] = {}
        self._draws = 0
        self.graph.settings = outcome.settings

        for name, role, value, batch_axis, is_guess in self._with_whole_batch(outcome.inputs):
            self.graph.add_input(name, role, self._view(value), batch_axis, guessed=is_guess)
        for op in outcome.builder.ops:
            self._add_op(op)
        if outcome.raised is not None:
            op, error = outcome.raised
            self._add_op(op)
            self.graph.set_raised(self._op_numbers[op], error)
        for name, role, value, counts, _, excused in outcome.outputs:
            self.graph.add_output(name, role, self._view(value), counts, excused)
        for name, value, real in outcome.compiled_results() if self._regions else ():
            self.graph.add_compiled_result(len(self._regions) - 1, name, self._view(value), real)
        kept = outcome.builder.intermediates.kept
        readers = {self._ids[x]: _reader(kept[x]) for x in kept if x in self._ids}
        self.graph.intermediates = Intermediates(partial(_fetch, readers), readers.__contains__)

    def _with_whole_batch(self, inputs: list[StepInput]) -> list[StepInput]:
        """Joins the replicas' shares of the batch, so that a report numbers rows as the dataset
        did.
        """
        batch = {each.value.buffer: each for each in inputs if each.role == "batch"}
        wholes = []
        for shares in shares_of([x.value for x in batch.values()], self._outcome.builder.ops):
            first, arrays = (
                shares[0],
                [np.asarray(x.buffer.contents).reshape(x.shape) for x in shares],
            )
            contents, offset = np.concatenate(arrays), 0
            whole = Buffer(first.buffer.dtype, contents.size, contents=contents)
            for share in shares:
                self._shares[share.buffer] = whole, offset
                offset += share.buffer.size
            entry = batch[first.buffer]
            name = entry.name.removesuffix(".0")
            wholes.append(entry._replace(name=name, value=Value(whole, contents.shape)))
        return [each for each in inputs if each.value.buffer not in self._shares] + wholes

    def _view(self, value: Value) -> View:
        if value.buffer in self._shares:
            whole, offset = self._shares[value.buffer]
            value = Value(whole, value.shape, offset)
        buffer = value.buffer
        if buffer not in self._ids:
            assert buffer.producer is None and buffer.contents is not None
            leaf = self.graph.add_leaf(buffer.dtype, buffer.size, _reader(buffer.contents))
            self._ids[buffer] = leaf
            if buffer.source == "random":
                name = self._outcome.input_names.take(f"random.{self._draws}")
                self.graph.add_input(name, "random", View(leaf, value.layout))
                self._draws += 1
        return View(self._ids[buffer], value.layout)

    def _add_op(self, op: RecordedOp) -> None:
        buffers = [value.buffer for value in op.results]
        results = [
            Result(Layout.row_major(value.buffer.dtype, value.shape), None, value.buffer.counts)
            for value in op.results
        ]
        self._op_numbers[op], ids = self.graph.add_op(
            self._site(op),
            self._body(op.lowered),
            [self._view(value) for value in op.operands],
            results,
            forward=None if op.forward is None else self._op_numbers.get(op.forward),
            iteration=op.context.iteration,
        )
        for buffer, value_id in zip(buffers, ids, strict=True):
            self._ids[buffer] = value_id
            if buffer.contents is not None:
                self.graph.store(value_id, buffer.dtype, buffer.size, _reader(buffer.contents))

    def _body(self, lowered: Lowered) -> int | None:
        if lowered.body is None:
            return None
        if lowered not in self._bodies:
            self._bodies[lowered] = self.graph.bodies.add(lowered.body)
        return self._bodies[lowered]

    def _site(self, op: RecordedOp) -> int:
        (phase, gradient, _, _), stack, scope, _, replica = op.context
        if gradient == "rule" and op.forward is not None:
            stack, scope = op.forward.context.stack, op.forward.context.scope
        elif gradient == "custom" and op.forward is not None:
            scope = op.forward.context.scope
        elif phase == "backward" and gradient is None and op.kind == "AddN":
            gradient = "accumulate"
        if op in self._outcome.updates.scopes:
            phase, scope = "optimizer", self._outcome.updates.scopes[op] or scope
        lowered = op.lowered
        key = (op.kind, lowered, op.node, stack, scope, phase, gradient, replica)
        if key not in self._sites:
            site = {"name": op.kind, "phase": phase, "stack": self._stack(stack)}
            names = op.node.operand_names or lowered.parameter_names
            optional = {
                "scope": scope,
                "kind": None if lowered.kind == "compute" else lowered.kind,
                "gradient": gradient,
                "arguments": lowered.arguments(names),
                "label": op.node.name,
                "operand_names": lowered.operand_names(names),
                "maps": replica is not None and [{"kind": "replica", "index": replica}],
            }
            site.update((name, value) for name, value in optional.items() if value)
            if op.node.region is not None:
                site["region"] = self._region(op.node.region)
            self._sites[key] = self.graph.sites.add(site)
        return self._sites[key]

    def _region(self, region: Region) -> int:
        if region not in self._regions:
            builder = self._outcome.builder
            self._regions[region] = self.graph.add_region(
                region.name,
                region.compiler,
                self._stack(region.stack),
                redrawn=builder.has_other_draws or builder.may_have_other_data,
            )
        return self._regions[region]

    def _stack(self, stack: Stack) -> int:
        if stack not in self._stacks:
            entries: Any = stack
            if entries and not isinstance(entries[0], SourceLine):
                entries = zip(entries[::2], entries[1::2], strict=True)
            numbers = [self._frame(entry) for entry in entries]
            self._stacks[stack] = self.graph.stacks.add(numbers, tuple(numbers))
        return self._stacks[stack]

    def _frame(self, entry: Any) -> int:
        if entry not in self._frames:
            if isinstance(entry, SourceLine):
                frame = describe_line(*entry, internals.FOLDER)
            else:
                frame = self._eager_stacks.describe(*entry)
            self._frames[entry] = self.graph.frames.add(frame)
        return self._frames[entry]
