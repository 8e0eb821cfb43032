"""What a run with certain feeds and fetches does, as far as the graph can tell."""

import sys
from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.program import Instruction, NodeSource, in_order, instruction_of
from nanhunt.tensorflow.core.graph_annotations import (
    Differentiation,
    NodeOutput,
    annotations_for,
    output_of,
)
from nanhunt.tensorflow.core.op_kinds import CALLEES, STATEFUL_DRAWS, writes_variable
from nanhunt.tensorflow.core.traits import Traits, callee_names, nodes_under
from nanhunt.tensorflow.internals import Function, Graph, Operation, Tensor
from nanhunt.tensorflow.sessions.gradients import differentiations_in
from nanhunt.tensorflow.sessions.variables import VARIABLES, takes_reference, variable_behind
from nanhunt.trace.source import user_variables

# A run with one of these starts, saves or restores a training, and is no part of a step.
_SETUP = frozenset(
    {"IsVariableInitialized", "VarIsInitializedOp", "MakeIterator", "SaveV2", "RestoreV2"}
)
# Stateful ops that depend on nothing outside the run.
_SELF_CONTAINED = ("TensorArray", "Stack", "Assert", "CheckNumerics", "Print", "Debug")
# Ops that can turn a bad gradient into a finite update.
_SWALLOWING = frozenset({"Minimum", "Maximum", "ClipByValue", "Select", "SelectV2"})
_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_HANDLES = (tf.resource, tf.variant)


class RunPlan(NodeSource):
    """A run seen as a function.

    Its arguments are the feeds and then the variables. Its results are the fetches, and then the
    losses and gradients that the check needs but the program did not fetch.
    """

    def __init__(
        self, graph: Graph, feeds: list[Tensor], fetches: list[Tensor], targets: list[Operation]
    ) -> None:
        super().__init__(graph, annotations_for(graph))
        self.graph, self.feeds, self.fetches = graph, feeds, fetches
        self._fed = set(map(output_of, feeds))
        ops = self._needed([*targets, *(fetch.op for fetch in fetches)])
        found = differentiations_in(graph, ops, self._fed, fetches)
        self.written = list(dict.fromkeys(x for op in ops.values() for x in self._writes(op)))
        self.is_checkable = not any(op.type in _PLACEHOLDERS for op in ops.values()) and (
            bool(found) or not any(map(_sets_up, ops.values()))
        )
        self.uses_iterators = any("Iterator" in op.type for op in ops.values())
        # By name: the nodes that can be interpreted, and the control inputs of each.
        self.instructions: dict[str, Instruction] = {}
        self.controls: dict[str, list[str]] = {}
        # Ops that cannot run again, such as random draws and iterator reads. Their results are
        # fetched along with the real run.
        self.external_ops: dict[str, Operation] = {}
        self.variables: list[Operation] = []
        self.differentiations: list[Differentiation] = []
        self.unfetched: list[NodeOutput] = []
        self.names: dict[str, str] = {}
        self.traits = Traits([], [], None, is_session=True, has_gradients=bool(found))
        if self.is_checkable:
            self._add_nodes(ops | self._only_for_losses(found, ops))
            self._add_results(found)

    def scope(self, name: str) -> str:
        return "" if self.role(name).phase == "backward" else name.rpartition("/")[0]

    def name_of(self, tensor: NodeOutput) -> str:
        """The user's Python name for a tensor if there is one, in place of `Placeholder_1`."""
        return self.names.get(f"{tensor.node}:{tensor.position}", tensor.node)

    def upstream(self, outputs: Iterable[NodeOutput]) -> set[str]:
        found: set[str] = set()
        waiting = [output.node for output in outputs if output not in self._fed]
        while waiting:
            if (name := waiting.pop()) not in found and name in self.instructions:
                found.add(name)
                inputs = self.instructions[name].inputs
                waiting += [*(x.node for x in inputs if x not in self._fed), *self.controls[name]]
        return found

    def _function_named(self, name: str) -> Function:
        return internals.function_in(self.graph, name)

    def _predecessors(self, op: Operation) -> list[Operation]:
        return [x.op for x in op.inputs if output_of(x) not in self._fed] + self._controls(op)

    def _controls(self, op: Operation) -> list[Operation]:
        return [each for each in op.control_inputs if not self._is_fed(each)]

    def _is_fed(self, op: Operation) -> bool:
        return op.type in _PLACEHOLDERS and NodeOutput(op.name, 0) in self._fed

    def _needed(self, roots: list[Operation], known: Collection[str] = ()) -> dict[str, Operation]:
        found: dict[str, Operation] = {}
        while roots:
            op = roots.pop()
            if not (op.name in found or op.name in known or self._is_fed(op)):
                found[op.name] = op
                roots += self._predecessors(op)
        return found

    def _only_for_losses(
        self, found: Sequence[Differentiation], ops: dict[str, Operation]
    ) -> dict[str, Operation]:
        """The pure ops that finish the loss. Its gradient does not need them, so the run may skip
        them.
        """
        extra: dict[str, Operation] = {}
        for target in (x for each in found for x in each.targets if x not in self._fed):
            needed = self._needed([self.graph.get_operation_by_name(target.node)], ops)
            if all(map(_is_pure, needed.values())):
                extra |= needed
        return extra

    def _callee_nodes(self, op: Operation) -> list[Operation]:
        names = (
            name for key in CALLEES.get(op.type, ()) for name in callee_names(op.node_def, key)
        )
        return [node for name in names for node in nodes_under(self._function_named(name))]

    def _writes(self, op: Operation) -> list[Operation]:
        kinds = [op.type, *(node.op for node in self._callee_nodes(op))]
        if not (takes_reference(op.type) or any(map(writes_variable, kinds))) or op.type in _SETUP:
            return []
        variables = (variable_behind(x) for x in op.inputs if not _is_plain(x))
        return [variable for variable in variables if variable is not None]

    def _add_nodes(self, ops: dict[str, Operation]) -> None:
        waits = {
            op.name: {x.name for x in self._predecessors(op) if "NextIteration" not in x.type}
            for op in self.graph.get_operations()
            if op.name in ops
        }
        # How many branches and loops lie around each node's results.
        depths: dict[str, int] = {}
        unavailable: set[str] = set()
        for name in in_order(waits, list(waits)):
            op = ops[name]
            depth = max((depths[earlier] for earlier in waits[name]), default=0)
            depths[name] = depth = max(depth + _change_of_depth(op), 0)
            inputs = list(map(output_of, op.inputs))
            lacks_input = any(x.node in unavailable and x not in self._fed for x in inputs)
            lacks_input |= depth > 0 and not unavailable.isdisjoint(waits[name])
            is_external = lacks_input or self._is_external(op)
            can_fetch = depth == 0 and self.graph.is_fetchable(op)
            if is_external and can_fetch and all(map(_is_plain, op.outputs)):
                self.external_ops[name] = op
            elif lacks_input or (
                is_external and op.type not in STATEFUL_DRAWS and "PyFunc" not in op.type
            ):
                unavailable.add(name)
                continue
            instruction = self.instructions[name] = instruction_of(op.node_def)
            instruction.inputs, instruction.output_count = (
                [] if lacks_input else inputs,
                len(op.outputs),
            )
            self.variables += [op] if op.type in VARIABLES else []
            for node in () if name in self.external_ops else (op.node_def, *self._callee_nodes(op)):
                self.traits.add(node)
        for name in self.instructions:
            self.controls[name] = [
                x.name for x in self._controls(ops[name]) if x.name not in unavailable
            ]
        self.variables += [op for op in self.written if op not in self.variables]

    def _is_external(self, op: Operation) -> bool:
        if op.type in CALLEES:
            return any("Iterator" in node.op for node in self._callee_nodes(op))
        if op.type in VARIABLES or op.type.startswith(_SELF_CONTAINED):
            return False
        uses_variable = any(variable_behind(x) is not None for x in op.inputs if not _is_plain(x))
        return op.op_def.is_stateful and not uses_variable

    def _add_results(self, found: Sequence[Differentiation]) -> None:
        def exists(part: NodeOutput) -> bool:
            return part in self._fed or part.node in self.instructions

        results = list(map(output_of, self.fetches))
        shown = [output_of(_before_copies(fetch)) for fetch in self.fetches]
        traits, variables = self.traits, {op.name for op in self.variables}
        for targets, sources, gradients in found:
            pairs = [
                x for x in zip(sources, gradients, strict=True) if all(map(exists, [x[0], *x[1]]))
            ]
            targets = list(filter(exists, targets))
            self.differentiations.append(
                Differentiation(targets, [pair[0] for pair in pairs], [pair[1] for pair in pairs])
            )
            trains = not variables.isdisjoint(source.node for source, _ in pairs)
            swallowed = [parts[0] for _, parts in pairs if self._is_swallowed(parts[0])]
            for part in (*targets, *swallowed) if trains else ():
                own = output_of(_before_copies(self._tensor(part)))
                # With other random draws, computing it separately might fail where the run did not.
                if own not in shown and not (traits.has_draws or traits.calls_python):
                    shown.append(own)
                    self.unfetched.append(part)
                if own in shown and part in targets and traits.loss_position is None:
                    traits.loss_position = shown.index(own)
        for name, value in reversed(user_variables(sys._getframe())):
            is_node = issubclass(type(value), tf.Variable) or tf.is_symbolic_tensor(value)
            if is_node and getattr(value, "graph", None) is self.graph:
                self.names.update({value.name: name} if _has_default_name(value.op) else {})
        traits.result_names = [self.name_of(each) for each in results + self.unfetched]
        traits.has_gradients, traits.writes_variables = bool(found), bool(self.written)
        positions = {op: place for place, op in enumerate(self.variables, len(self.feeds))}
        traits.handle_positions = list(positions.values())
        traits.written_positions = [positions[op] for op in self.written]

    def _tensor(self, output: NodeOutput) -> Tensor:
        return self.graph.get_operation_by_name(output.node).outputs[output.position]

    def _is_swallowed(self, gradient: NodeOutput) -> bool:
        readers = self._tensor(gradient).consumers()
        return any(op.type in _SWALLOWING and op.name in self.instructions for op in readers)


def _has_default_name(op: Operation) -> bool:
    own = op.name.rpartition("/")[2]
    return op.type not in (*VARIABLES, *_PLACEHOLDERS) or own.startswith(
        ("Variable", "Placeholder")
    )


def _sets_up(op: Operation) -> bool:
    if op.type not in ("Assign", "AssignVariableOp"):
        return op.type in _SETUP
    return op.name == f"{op.inputs[0].op.name}/Assign"


def _is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is neither a handle nor a reference."""
    return tensor.dtype not in _HANDLES and tensor.dtype == tensor.dtype.base_dtype


def _is_pure(op: Operation) -> bool:
    reads = op.type in (*VARIABLES, "ReadVariableOp", "ResourceGather")
    is_assignment = op.type.startswith(("Assign", "Scatter", "Apply"))
    return reads or not (op.op_def.is_stateful or is_assignment or op.type in _PLACEHOLDERS)


def _before_copies(tensor: Tensor) -> Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _change_of_depth(op: Operation) -> int:
    kind, sources = op.type.removeprefix("Ref"), [x.op.type for x in op.inputs]
    if kind == "Enter" or (kind == "Switch" and "LoopCond" not in sources):
        return 1
    return -(kind == "Exit" or (kind == "Merge" and not any("NextIter" in x for x in sources)))
