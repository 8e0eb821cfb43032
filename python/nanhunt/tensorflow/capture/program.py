"""A traced function's graph as a list of instructions in topological order."""

from __future__ import annotations

import heapq
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.retracing import Retrace, find_retrace
from nanhunt.tensorflow.core.collectives import local_collectives
from nanhunt.tensorflow.core.graph_annotations import (
    Differentiation,
    GraphAnnotations,
    NodeOutput,
    complete_annotations,
)
from nanhunt.tensorflow.core.op_context import OpRole, SourceLine, is_internal_file
from nanhunt.tensorflow.core.op_kinds import DATASET_LOOP_CALLEES
from nanhunt.tensorflow.core.traits import callee_names
from nanhunt.tensorflow.internals import Function, Graph, Tensor

# `tf.gradients` builds the backward graphs of calls, branches and loops, and names each op after
# its forward op: gradients/dense/MatMul_grad/MatMul.
_GRADIENTS = re.compile(r"(?:^|/)gradients(?:_\d+)?/")
_DECORATION = re.compile(r"^(?:__(?:inference|forward|backward)_)+|(?:_\d+){1,2}$")
_GRADIENT_OF = re.compile(r"_grad(?:_\d+)?/")
_MAX_FRAMES = 96


@dataclass(eq=False)
class Instruction:
    name: str
    kind: str
    inputs: list[NodeOutput]
    output_count: int
    definition: Any = None
    attrs: dict[str, Any] = field(default_factory=dict)
    # Set only on the pseudo-instruction that marks a call of `tape.gradient`.
    differentiation: Differentiation | None = None
    # Whether it is a stage of a `for` loop over a dataset.
    is_dataset_loop: bool = False
    # The tensors that no later instruction reads.
    released: list[NodeOutput] = field(default_factory=list)

    @cached_property
    def flat_attrs(self) -> tuple[Any, ...]:
        return tuple(item for pair in self.attrs.items() for item in pair)

    @cached_property
    def operand_names(self) -> tuple[str, ...]:
        return tuple(f"{node}:{position}" for node, position in self.inputs)

    @cached_property
    def constant(self) -> Tensor:
        proto = self.attrs["value"]
        return tf.constant(tf.make_ndarray(proto), tf.as_dtype(proto.dtype))

    @cached_property
    def forward_names(self) -> list[str] | None:
        return forward_names(self.name)


def forward_names(name: str) -> list[str] | None:
    """The possible names of a gradient op's forward op, or None for any other op.

    For `gradients/dense/MatMul_grad/MatMul` that is `["dense/MatMul"]`.
    """
    starts = [match.end() for match in _GRADIENTS.finditer(name)]
    if not starts:
        return None
    ends = [match.start() for match in _GRADIENT_OF.finditer(name)]
    return [name[start:end] for start in starts for end in reversed(ends) if start < end]


def without_gradient_scope(name: str) -> str:
    """The part of a name after `gradients/`, or empty if there is none."""
    match = _GRADIENTS.search(name)
    return "" if match is None else name[match.end() :]


def function_name(function: Function) -> str:
    """The name of the Python function that it was traced from."""
    return _DECORATION.sub("", function.name.decode())


class NodeSource(ABC):
    """Looks up the stack, role, scope and callees of a graph's nodes."""

    is_compiled = lacks_annotations = False

    def __init__(
        self, graph: Graph | None, annotations: GraphAnnotations, retrace: Retrace | None = None
    ) -> None:
        self.annotations = annotations
        self._graph, self._retrace = graph, retrace
        self._callees: dict[tuple[str, str, int], Program] = {}
        self._stacks: dict[str, tuple[SourceLine, ...]] = {}

    def callee(self, instruction: Instruction, attribute: str, position: int = 0) -> Program:
        key = (instruction.name, attribute, position)
        if key not in self._callees:
            name = callee_names(instruction.definition, attribute)[position]
            retrace = self._retrace and self._retrace.callee_graph(*key)
            self._callees[key] = Program(self._function_named(name), retrace)
        return self._callees[key]

    def stack(self, name: str) -> tuple[SourceLine, ...]:
        if name not in self._stacks:
            try:
                frames = self._graph.get_operation_by_name(name).traceback if self._graph else ()
            except KeyError:
                frames = ()
            lines = [SourceLine(frame.filename, frame.lineno, frame.name) for frame in frames or ()]
            shown = [line for line in reversed(lines) if not is_internal_file(line.file)]
            self._stacks[name] = tuple(shown[:_MAX_FRAMES])
        return self._stacks[name]

    def role(self, name: str) -> OpRole:
        if self.lacks_annotations and name.startswith("gradient_tape/"):
            return OpRole("backward", "rule")
        return self.annotations.roles.get(name, OpRole())

    def scope(self, name: str) -> str:
        if self.annotations.complete or name.startswith("gradient"):
            return self.annotations.scopes.get(name, "")
        return name.rpartition("/")[0]

    @abstractmethod
    def _function_named(self, name: str) -> Function: ...


class Program(NodeSource):
    def __init__(self, function: Function, retrace: Graph | None = None) -> None:
        """`retrace` is a second tracing of the function, for a graph that has no annotations."""
        graph, found = internals.graph_of(function), find_retrace(function, retrace)
        annotations = found.annotations() if found else complete_annotations(graph)
        super().__init__(graph, annotations or GraphAnnotations(complete=False), found)
        self._function = function
        definition = internals.definition_of(function)
        self.name = function_name(function)
        self.is_compiled = internals.must_compile(definition)
        self.arguments = self._argument_outputs(definition)
        self.argument_types = [argument.type for argument in definition.signature.input_arg]
        self.lacks_annotations = annotations is None and any(
            node.name.startswith("gradient_tape/") for node in definition.node_def
        )
        self.instructions, self.results = self._schedule(definition)

    def _function_named(self, name: str) -> Function:
        return internals.callee(self._function, name)

    def _argument_outputs(self, definition: Any) -> list[NodeOutput]:
        """The arguments under their names in the graph, which are the user's."""
        arguments = definition.signature.input_arg
        if self._graph is not None and len(self._graph.inputs) >= len(arguments):
            return [
                NodeOutput(tensor.op.name, 0) for tensor in self._graph.inputs[: len(arguments)]
            ]
        return [NodeOutput(argument.name, 0) for argument in arguments]

    def _schedule(self, definition: Any) -> tuple[list[Instruction], list[NodeOutput]]:
        names = [argument.name for argument in definition.signature.input_arg]
        known = dict(zip(names, self.arguments, strict=True))
        instructions = {}
        for node in definition.node_def:
            instruction = instructions[node.name] = instruction_of(node)
            for position, spelling in enumerate(_output_spellings(instruction)):
                known[spelling] = NodeOutput(node.name, position)
                instruction.output_count += 1
        waits: dict[str, set[str]] = {}
        for node in definition.node_def:
            inputs = [known[name] for name in node.input if not name.startswith("^")]
            instructions[node.name].inputs = inputs
            waits[node.name] = {name[1:] for name in node.input if name.startswith("^")}
        for group in local_collectives(definition.node_def) or ():
            _join([instructions[node.name] for node in group])
        results = [known[definition.ret[output.name]] for output in definition.signature.output_arg]
        roots = [result.node for result in results] + list(definition.control_ret.values())
        for instruction in self._differentiations(set(known.values())):
            instructions[instruction.name], waits[instruction.name] = instruction, set()
            roots.append(instruction.name)
        for name, instruction in instructions.items():
            waits[name].update(output.node for output in instruction.inputs)
            waits[name].intersection_update(instructions)
        ordered = [instructions[name] for name in in_order(waits, roots)]
        _mark_dataset_loops(instructions)
        read_later = set(results)
        for instruction in reversed(ordered):
            instruction.released = list(set(instruction.inputs) - read_later)
            read_later.update(instruction.inputs)
        return ordered, results

    def _differentiations(self, known: set[NodeOutput]) -> Iterator[Instruction]:
        for number, found in enumerate(self.annotations.differentiations):
            inputs = [part for part in found.parts() if isinstance(part, NodeOutput)]
            if known.issuperset(inputs):
                yield Instruction(f"gradient {number}", "", inputs, 0, differentiation=found)


def _join(members: list[Instruction]) -> None:
    """Rewrites a collective: its first member combines all operands, and the others copy that."""
    first, *others = members
    first.inputs = [member.inputs[0] for member in members]
    first.kind = "JoinReplicas" if "Gather" in first.kind else "AddN"
    first.attrs = {"N": len(members), "T": first.attrs["T"]}
    for other in others:
        other.kind, other.inputs = "Identity", [NodeOutput(first.name, 0)]


def _mark_dataset_loops(instructions: dict[str, Instruction]) -> None:
    readers = Counter(output.node for each in instructions.values() for output in each.inputs)
    for last in instructions.values():
        stage = last if last.kind == "ReduceDataset" else None
        while stage is not None and stage.kind in DATASET_LOOP_CALLEES:
            stage.is_dataset_loop = True
            source = stage.inputs[0].node
            stage = instructions.get(source) if readers[source] == 1 else None


def in_order(waits: dict[str, set[str]], roots: list[str]) -> list[str]:
    """Sorts the nodes that the roots need topologically, keeping close to source order.

    `waits` maps each node, in source order, to the nodes that must run before it.
    """
    needed: set[str] = set()
    waiting = [root for root in roots if root in waits]
    while waiting:
        name = waiting.pop()
        if name not in needed:
            needed.add(name)
            waiting += waits[name]
    # Gradient markers, whose names have a space, run as early as possible: before the update.
    ranks = {name: -1 if " " in name else rank for rank, name in enumerate(waits)}
    missing = {name: len(waits[name]) for name in needed}
    readers = defaultdict(list)
    for name in needed:
        for earlier in waits[name]:
            readers[earlier].append(name)
    ready = sorted((ranks[name], name) for name in needed if not missing[name])
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for reader in readers[order[-1]]:
            missing[reader] -= 1
            if not missing[reader]:
                heapq.heappush(ready, (ranks[reader], reader))
    return order


def instruction_of(node: Any) -> Instruction:
    attrs = {}
    for declared in internals.op_definition(node.op).attr:
        value = node.attr.get(declared.name, declared.default_value)
        attrs[declared.name] = _attribute(value, declared.type)
    return Instruction(node.name, node.op, [], 0, node, attrs)


def _output_spellings(instruction: Instruction) -> Iterator[str]:
    for output in internals.op_definition(instruction.kind).output_arg:
        count = 1
        if output.number_attr:
            count = instruction.attrs[output.number_attr]
        elif output.type_list_attr:
            count = len(instruction.attrs[output.type_list_attr])
        yield from (f"{instruction.name}:{output.name}:{position}" for position in range(count))


def _attribute(value: Any, declared: str) -> Any:
    """Converts an `AttrValue` to the form that an eager op takes."""
    kind = declared.removeprefix("list(").removesuffix(")")
    member = {"int": "i", "float": "f", "bool": "b", "string": "s"}.get(kind, kind)
    if kind == declared:
        return _plain(getattr(value, member), kind)
    return [_plain(item, kind) for item in getattr(value.list, member)]


def _plain(value: Any, kind: str) -> Any:
    if kind == "shape":
        return None if value.unknown_rank else [axis.size for axis in value.dim]
    if kind == "float":
        # The shortest decimal that gives this float32 is what the user wrote.
        return float(str(np.float32(value)))
    return value.name if kind == "func" else value


programs = internals.FunctionCache(Program)
