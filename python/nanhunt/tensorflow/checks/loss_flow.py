"""Finds the losses that a graph prints or logs, and whose NaN would show nowhere else."""

from collections.abc import Iterator, Sequence

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.checks.value_graph import ValueGraph, ValueNode
from nanhunt.tensorflow.core.op_kinds import OUTPUT_PREFIXES
from nanhunt.tensorflow.internals import Function, Graph, Operation, Tensor

_ARITHMETIC = frozenset(
    {
        *("Identity", "Cast", "Neg", "Add", "AddV2", "AddN", "Sub", "Mul", "RealDiv", "DivNoNan"),
        *("Sum", "Mean", "Reshape", "Squeeze", "ExpandDims", "Pack", "ConcatV2"),
        *("TensorListSetItem", "TensorListPushBack", "TensorListStack", "CollectiveReduceV2"),
    }
)
_PROPAGATES_NAN = _ARITHMETIC | {"Exp", "Sqrt"}


class LossFlow(ValueGraph):
    """Unrolls each loop twice, which tells a sum of the losses from the last loss."""

    def __init__(self, function: Function, inputs: Sequence[Tensor]) -> None:
        self._shown: set[ValueNode] = set()
        self._targets_in_loops: set[ValueNode] = set()
        self._elements: dict[ValueNode, list[ValueNode]] = {}
        # For each result of a conditional: the position of the first node of its branches.
        self._branch_starts: dict[ValueNode, int] = {}
        super().__init__(function, inputs)
        hidden = {x for x in self.targets if any(map(self._is_hidden, _terms(x)))}
        self.has_hidden_loss = bool(hidden)
        self.has_hidden_loss_in_loop = not hidden.isdisjoint(self._targets_in_loops)

    def _is_hidden(self, term: ValueNode) -> bool:
        start, gradients = self.nodes.index(term), set(self.gradients)
        # The nodes that may be NaN if the term is, and those that must be.
        may, must = {term}, {term}
        for node in self.nodes[start + 1 :]:
            if may.isdisjoint(node.operands) or node in gradients or _is_integral(node):
                continue
            may.add(node)
            if node.kind == "Choice":
                is_from_branch = start >= self._branch_starts[node]
                is_nan = (any if is_from_branch else all)(x in must for x in node.operands[:-1])
            else:
                is_nan = node.kind in _PROPAGATES_NAN and not must.isdisjoint(node.operands)
            must.update([node] if is_nan else ())
        is_checked = not must.isdisjoint([*self.results, *self.variables.values()])
        return not (is_checked or may.isdisjoint(self._shown))

    def _op(self, op: Operation, operands: list[ValueNode]) -> list[ValueNode]:
        if op.type.startswith(OUTPUT_PREFIXES) or "PyFunc" in op.type:
            self._shown.update(operands)
        if op.type in ("ScanDataset", "ReduceDataset"):
            return self._dataset_loop(op, *operands)
        if op.type == "TakeWhileDataset":
            return operands[:1]
        start = len(self.nodes)
        results = super()._op(op, operands)
        for node in self.nodes[start:]:
            if node.kind == "Choice":
                self._branch_starts.setdefault(node, start)
        return results

    def _loop(
        self, op: Operation, body: Graph | None, operands: list[ValueNode]
    ) -> list[ValueNode]:
        if body is None:
            return super()._loop(op, body, operands)
        return self._iterate(body, operands, [])

    def _dataset_loop(
        self, op: Operation, dataset: ValueNode, *operands: ValueNode
    ) -> list[ValueNode]:
        """AutoGraph puts a loop's body in a scan, and reduces that to its last element."""
        body, size = internals.callee_graph(op.graph, op, "f", 0), len(op.get_attr("Tstate"))
        if body is None:
            return super()._loop(op, None, list(operands))
        unknown = [ValueNode() for _ in body.inputs[len(operands) :]]
        element = self._elements.get(dataset, unknown)
        results = self._iterate(body, operands[:size], [*element, *operands[size:]])
        if op.type == "ReduceDataset":
            return results
        scan = ValueNode()
        self._elements[scan] = results[size:]
        return [scan]

    def _iterate(
        self, body: Graph, state: Sequence[ValueNode], others: list[ValueNode]
    ) -> list[ValueNode]:
        earlier = len(self.targets)
        first = self._call(body, [*state, *others])
        second = self._call(body, [*first[: len(state)], *others])
        self._targets_in_loops.update(self.targets[earlier:])
        return second


def _is_integral(node: ValueNode) -> bool:
    return node.tensor is not None and (node.tensor.dtype.is_integer or node.tensor.dtype.is_bool)


def _terms(target: ValueNode) -> Iterator[ValueNode]:
    """Where NaN can enter a loss. A program may print or keep another sum or scaling of these."""
    found = [target] if target.kind else []
    for node in found:
        operands = [x for x in node.operands if x.kind != "Const" and not _is_integral(x)]
        reads_argument = any(not x.kind and x.variable is None for x in operands)
        divides = node.kind == "RealDiv" and node.operands[1].kind not in ("Const", "Cast")
        if node.kind not in _ARITHMETIC or reads_argument or divides:
            yield node
        if node.kind in _PROPAGATES_NAN:
            found += (x for x in operands if x.kind and x not in found)
