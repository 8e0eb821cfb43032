"""A call's data flow as one graph, with callees inlined and variables replaced by their values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.checks.expressions import (
    ARITHMETIC,
    CallValue,
    Conditional,
    Expression,
    function_of,
)
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.graph_annotations import (
    Differentiation,
    NodeOutput,
    complete_annotations,
    output_of,
)
from nanhunt.tensorflow.core.op_kinds import CALLEES, writes_variable
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.core.traits import Subgraph, callee_names
from nanhunt.tensorflow.internals import Function, Graph, Operation, Tensor
from nanhunt.tensorflow.sessions.variables import takes_reference

# The writes that are plain arithmetic, and the op that each amounts to.
_ASSIGNMENTS = {"AssignAdd": "AddV2", "AssignSub": "Sub"}
_MAX_TABLE = 1 << 16


@dataclass(eq=False, slots=True)
class ValueNode:
    """A tensor, or the contents of a variable. A handle's node is the contents before the call."""

    kind: str = ""
    operands: Sequence["ValueNode"] = ()
    is_scalar: bool = False
    # `function` computes it from its operands; `expression` from what is known before the call.
    function: Callable[..., Any] | None = None
    expression: Expression | None = None
    op: Operation | None = None
    tensor: Tensor | None = None
    # For a handle or a write: the variable's position among the call's inputs.
    variable: int | None = None
    # Whether it depends on more than variables, constants and scalar arguments.
    has_data: bool = True


class ValueGraph:
    """Only the first iteration of a loop is followed, and the loop's results are unknown."""

    def __init__(self, function: Function, inputs: Sequence[Tensor]) -> None:
        # In topological order.
        self.nodes: list[ValueNode] = []
        # The targets and gradients of those `tape.gradient` calls that differentiate by variables.
        self.targets: list[ValueNode] = []
        self.gradients: list[ValueNode] = []
        self.keys: dict[int, VariableKey] = {}
        self.arguments = [self._argument(*entry) for entry in enumerate(inputs)]
        # By input position: each variable's contents after the call.
        self.variables = {position: self.arguments[position] for position in self.keys}
        if isinstance(function, Subgraph):
            self.results = self._follow(*function.structure(), [], self.arguments)
        else:
            self._add_tables(inputs, len(internals.named_arguments(function, inputs)))
            self.results = self._call(internals.graph_of(function), self.arguments)

    def _argument(self, position: int, tensor: Tensor) -> ValueNode:
        key = tensors.variable_key(tensor)
        value = tensor if key is None else tensors.read_variable(tensor, key)
        is_scalar = value is not None and (kind := tensors.type_of(value)) and kind.shape == ()
        node = ValueNode(is_scalar=bool(is_scalar), has_data=not (key or is_scalar))
        node.expression = (
            CallValue("before" if key else "argument", position) if is_scalar else None
        )
        if key is not None:
            self.keys[position], node.variable = key, position
        return node

    def _add_tables(self, inputs: Sequence[Tensor], first_capture: int) -> None:
        """A schedule may look its rate up in a vector that it has captured."""
        for position in range(first_capture, len(inputs)):
            kind = tensors.type_of(inputs[position])
            if kind and len(kind.shape) == 1 and kind.shape[0] <= _MAX_TABLE:
                self.arguments[position].expression = CallValue("argument", position)

    def _call(self, graph: Graph, arguments: Sequence[ValueNode]) -> list[ValueNode]:
        annotations = complete_annotations(graph)
        found = [
            each for each in (annotations.differentiations if annotations else ()) if each.trains
        ]
        inputs, outputs = (list(map(output_of, each)) for each in (graph.inputs, graph.outputs))
        return self._follow(_in_order(graph), inputs, found, outputs, arguments)

    def _follow(
        self,
        ops: Iterable[Operation],
        inputs: Sequence[NodeOutput],
        differentiations: Sequence[Differentiation],
        outputs: Sequence[NodeOutput],
        arguments: Sequence[ValueNode],
    ) -> list[ValueNode]:
        nodes = dict(zip(inputs, arguments, strict=False))

        def node_of(output: Any) -> ValueNode:
            return (isinstance(output, NodeOutput) and nodes.get(output)) or ValueNode()

        for op in ops:
            if NodeOutput(op.name, 0) not in nodes:
                results = self._op(op, [node_of(output_of(each)) for each in op.inputs])
                nodes.update((NodeOutput(op.name, at), node) for at, node in enumerate(results))
        for found in differentiations:
            self.targets += map(node_of, found.targets)
            self.gradients += (node_of(parts[0]) for parts in found.gradients if parts)
        return list(map(node_of, outputs))

    def _op(self, op: Operation, operands: list[ValueNode]) -> list[ValueNode]:
        kind, variable = op.type, operands[0].variable if operands else None
        if kind in CALLEES:
            return list(map(self._copy, op.outputs, self._callees(op, operands)))
        if variable is not None and (writes_variable(kind) or takes_reference(kind)):
            return [self._write(op, variable, operands)] * len(op.outputs)
        if variable is not None and kind == "ReadVariableOp":
            return [self._copy(op.outputs[0], self.variables[variable])]
        if kind in ("Identity", "IdentityN"):
            return list(map(self._copy, op.outputs, operands))
        has_data = not operands and kind != "Const"
        return [
            self._add(
                ValueNode(kind, operands, tensor.shape.rank == 0, op=op, tensor=tensor),
                function_of(op, position),
                has_data,
            )
            for position, tensor in enumerate(op.outputs)
        ]

    def _add(
        self, node: ValueNode, function: Callable[..., Any] | None, has_data: bool = False
    ) -> ValueNode:
        node.function = function
        node.has_data = has_data or any(each.has_data for each in node.operands)
        expressions = [each.expression for each in node.operands if each.expression is not None]
        if function is not None and len(expressions) == len(node.operands):
            node.expression = Expression(function, *expressions)
        self.nodes.append(node)
        return node

    def _copy(self, tensor: Tensor, source: ValueNode) -> ValueNode:
        if tensor.dtype == tf.resource:
            return source
        node = ValueNode("Identity", [source], source.is_scalar, op=tensor.op, tensor=tensor)
        self._add(node, lambda value: value).expression = source.expression
        return node

    def _write(self, op: Operation, variable: int, operands: list[ValueNode]) -> ValueNode:
        old, kind = self.variables[variable], op.type.removesuffix("VariableOp")
        node = ValueNode(op.type, operands, old.is_scalar, op=op, variable=variable)
        if kind == "Assign":
            node.kind, node.operands = "AddN", operands[1:]
        elif kind in _ASSIGNMENTS:
            node.kind, node.operands = _ASSIGNMENTS[kind], [old, operands[1]]
        self.variables[variable] = self._add(node, ARITHMETIC.get(node.kind))
        return node

    def _callees(self, op: Operation, operands: list[ValueNode]) -> list[ValueNode]:
        graphs = callee_graphs(op)
        if None in graphs or op.type.endswith("While"):
            return self._loop(op, graphs[1] if op.type.endswith("While") else None, operands)
        if op.type.endswith("Call"):
            return self._call(graphs[0], operands)
        (selector, *arguments), before, outcomes = operands, self.variables, []
        # Put the else branch first, so that a false condition selects index 0.
        for graph in reversed(graphs) if op.type.endswith("If") else graphs:
            self.variables = dict(before)
            outcomes.append([*self._call(graph, arguments), *self.variables.values()])
        chosen = [self._choice(selector, options) for options in zip(*outcomes, strict=True)]
        self.variables = dict(zip(before, chosen[len(op.outputs) :], strict=True))
        return chosen

    def _loop(
        self, op: Operation, body: Graph | None, operands: list[ValueNode]
    ) -> list[ValueNode]:
        """Follows a loop, or a call without a graph. What it returns or writes is unknown."""
        before = dict(self.variables)
        if body is not None:
            self._call(body, operands)
        for variable in (each.variable for each in operands if each.variable is not None):
            if body is None or self.variables[variable] is not before[variable]:
                self.variables[variable] = ValueNode()
        results = (ValueNode(op.type, operands, op=op, tensor=tensor) for tensor in op.outputs)
        return [self._add(node, None, has_data=True) for node in results]

    def _choice(self, selector: ValueNode, options: Sequence[ValueNode]) -> ValueNode:
        if all(each is options[0] for each in options):
            return options[0]
        node = self._add(ValueNode("Choice", [*options, selector], options[0].is_scalar), None)
        expressions = [
            each.expression for each in (selector, *options) if each.expression is not None
        ]
        node.expression = (
            Conditional(int, *expressions) if len(expressions) > len(options) else None
        )
        return node


def callee_graphs(op: Operation) -> list[Graph | None]:
    return [
        internals.callee_graph(op.graph, op, attribute, position)
        for attribute in CALLEES[op.type]
        for position, _ in enumerate(callee_names(op.node_def, attribute))
    ]


def _in_order(graph: Graph) -> Iterable[Operation]:
    """In source order, except that taking a loop's gradient gives the loop later ops as inputs."""
    ordered: dict[Operation, None] = {}

    def add(op: Operation) -> None:
        if op not in ordered:
            for tensor in op.inputs:
                add(tensor.op)
            ordered[op] = None

    for op in graph.get_operations():
        add(op)
    return ordered


def is_made_in(op: Operation | None, matches_frame: Callable[[str, str], bool]) -> bool:
    """Whether the file and function of any frame of the op's stack match."""
    frames = () if op is None else op.traceback or ()
    return any(matches_frame(frame.filename, frame.name) for frame in frames)


def is_returned_by(node: ValueNode, matches_frame: Callable[[str, str], bool]) -> bool:
    """Whether the node is made inside a matching function, and used outside it."""
    if node.tensor is None or not is_made_in(node.op, matches_frame):
        return False
    return not all(is_made_in(reader, matches_frame) for reader in node.tensor.consumers())
