"""Checks the loss of a graph that shows it only in a print, a summary or a Python function.

Adding a result to the graph could change the training's last bits. So the ops that lead to the loss
are copied into a function of their own, which runs before each call and changes nothing.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import tensorflow as tf

from nanhunt.messages import warn_unchecked
from nanhunt.step.guard import attempt
from nanhunt.tensorflow.capture.thread_state import internal_ops, thread
from nanhunt.tensorflow.checks.loss_flow import LossFlow
from nanhunt.tensorflow.checks.norms import has_nonfinite
from nanhunt.tensorflow.checks.value_graph import ValueGraph, ValueNode, callee_graphs
from nanhunt.tensorflow.core.op_kinds import CALLEES, STATEFUL_DRAWS
from nanhunt.tensorflow.core.traits import Traits
from nanhunt.tensorflow.internals import Function, Operation, Tensor

# Stateful ops that may run once more. The copy of a draw has a random stream of its own.
_REPEATABLE = STATEFUL_DRAWS | {
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"),
    *("Assert", "CheckNumerics", "LookupTableFindV2"),
}
_UNCHECKED = (
    "nanhunt cannot check the loss of a tf.function that only prints or logs it. Return the loss, "
    "or its sum over a loop, or add it to a metric."
)


class HiddenLoss:
    def __init__(self, function: Function, traits: Traits, inputs: Sequence[Tensor]) -> None:
        self._iterators = list(traits.iterator_reads)
        self._exists, self._losses = False, None
        if traits.has_output or traits.calls_python:
            flow = attempt(LossFlow, function, inputs)
            self._exists = flow is None or flow.has_hidden_loss
            # A later iteration reads what the earlier ones wrote, so it cannot run ahead.
            if flow and flow.has_hidden_loss and not flow.has_hidden_loss_in_loop:
                self._losses = attempt(_copy_losses, function, traits, inputs)

    def is_bad(self, inputs: Sequence[Tensor], elements: Mapping[int, list[Tensor]]) -> bool:
        """`elements` has what was prefetched for the call, by the position of the iterator."""
        if not self._exists:
            return False
        if self._losses is None or not elements.keys() >= set(self._iterators):
            warn_unchecked(_UNCHECKED, "tensorflow")
            return False
        observer, thread.observer = thread.observer, None
        try:
            # An error is left to the call itself.
            with internal_ops(), suppress(tf.errors.OpError):
                taken = [elements[position] for position in self._iterators]
                return has_nonfinite(self._losses(list(inputs), taken))
        finally:
            thread.observer = observer
        return False


def _copy_losses(function: Function, traits: Traits, inputs: Sequence[Tensor]) -> Any:
    """Raises if the losses cannot be computed without a side effect."""
    arguments = [tf.TensorSpec(None, each.dtype) for each in inputs]
    elements = [
        [tf.TensorSpec(None, dtype) for dtype in attrs[1]]
        for attrs in traits.iterator_reads.values()
    ]
    graph = ValueGraph(function, inputs)

    def losses(arguments: list[Tensor], elements: list[list[Tensor]]) -> list[Tensor]:
        by_position = dict(zip(traits.iterator_reads, elements, strict=True))
        return _GraphCopy(graph, arguments, by_position).targets()

    with internal_ops():
        return tf.function(losses, autograph=False).get_concrete_function(arguments, elements)


class _GraphCopy:
    """Adds the nodes of a `ValueGraph` to the graph that is being traced."""

    def __init__(
        self, graph: ValueGraph, arguments: list[Tensor], elements: dict[int, list[Tensor]]
    ) -> None:
        self._graph = graph
        self._tensors = dict(zip(graph.arguments, arguments, strict=True))
        # The results of each op, by its operands too, since a callee may be inlined several times.
        self._results: dict[tuple[object, ...], Sequence[Tensor]] = {}
        self._elements = {graph.arguments[at]: element for at, element in elements.items()}

    def targets(self) -> list[Tensor]:
        needed = set(self._graph.targets)
        for node in reversed(self._graph.nodes):
            needed.update(node.operands if node in needed else ())
        for node in filter(needed.__contains__, self._graph.nodes):
            self._tensors[node] = self._copy(node)
        return [self._tensors[node] for node in self._graph.targets]

    def _copy(self, node: ValueNode) -> Tensor:
        if node.kind == "Choice":
            *options, selector = map(self._contents, node.operands)
            branches = [partial(tf.identity, option) for option in options]
            return tf.switch_case(tf.cast(selector, tf.int32), branches)
        if node.kind == "Identity":
            return self._contents(node.operands[0])
        if node.variable is not None and node.function is not None:
            return node.function(*map(self._contents, node.operands))
        assert node.op is not None and node.tensor is not None
        key = node.op, *node.operands
        if key not in self._results:
            self._results[key] = self._run(node.op, node.operands)
        return self._results[key][node.tensor.value_index]

    def _contents(self, node: ValueNode) -> Tensor:
        tensor = self._tensors[node]
        if tensor.dtype != tf.resource or node.variable is None:
            return tensor
        dtype = self._graph.keys[node.variable].type_number
        return tf.raw_ops.ReadVariableOp(resource=tensor, dtype=tf.as_dtype(dtype))

    def _run(self, op: Operation, operands: Sequence[ValueNode]) -> Sequence[Tensor]:
        if op.type == "IteratorGetNext":
            return self._elements[operands[0]]
        if not _is_repeatable(op):
            raise NotImplementedError(f"{op.type} has a side effect")
        # `_class` names other nodes of the original graph.
        attrs = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
        inputs, types = [self._tensors[x] for x in operands], [x.dtype for x in op.outputs]
        with tf.device(op.device):
            graph = tf.compat.v1.get_default_graph()
            return graph.create_op(op.type, inputs, types, attrs=attrs).outputs


def _is_repeatable(op: Operation) -> bool:
    if op.type not in CALLEES:
        return op.type in _REPEATABLE or not (op.op_def.is_stateful or "PyFunc" in op.type)
    return all(x and all(map(_is_repeatable, x.get_operations())) for x in callee_graphs(op))
