"""Interprets a session's run, with the branches, loops and reference variables of TensorFlow 1.

Such a graph has cycles, so it runs as in TensorFlow's executor: a node runs when all its inputs
have arrived, once in each iteration of its loop. For `tf.cond(p, f, g)` with `p` true:

    Switch(x, p)  sends x to f's ops, and a dead value to g's
    g's ops       do not run, and pass the dead value on
    Merge(f, g)   gives the one input that is not dead
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.interpreter import CallFrame, Interpreter, context_of
from nanhunt.tensorflow.capture.program import Instruction, without_gradient_scope
from nanhunt.tensorflow.core.events import VariableTracker
from nanhunt.tensorflow.core.graph_annotations import NodeOutput, output_of
from nanhunt.tensorflow.core.op_context import GraphPass, OpContext
from nanhunt.tensorflow.core.op_kinds import STATEFUL_DRAWS, writes_variable
from nanhunt.tensorflow.core.traits import FirstRun
from nanhunt.tensorflow.internals import Tensor
from nanhunt.tensorflow.sessions import tensor_arrays
from nanhunt.tensorflow.sessions.plan import RunPlan
from nanhunt.tensorflow.sessions.variables import VARIABLES, takes_reference

_DEAD: Any = object()
# The position of the output that control edges leave from.
_DONE = -1
_NO_CONTEXT = OpContext()
_PASSING = frozenset(
    {"Identity", "PlaceholderWithDefault", "Enter", "Exit", "NextIteration", "LoopCond"}
    | {"ControlTrigger"}
)


class Reference(NamedTuple):
    """A reference variable. It is read only when an op uses it, since writes happen in place."""

    handle: Tensor
    type_number: int


@dataclass(eq=False)
class _Loop:
    parent: "_Iteration"
    position: tuple[int, ...]
    passes: list[GraphPass]
    # For a gradient's loop: the passes of its forward loop.
    forward: list[GraphPass]
    iterations: list["_Iteration"] = field(default_factory=list)
    invariants: list[tuple[str, list[Any]]] = field(default_factory=list)


@dataclass(eq=False)
class _Iteration:
    frame: CallFrame
    # The sort key that keeps its nodes in source order.
    position: tuple[int, ...] = ()
    loop: _Loop | None = None
    loops: dict[str, _Loop] = field(default_factory=dict)
    arrived: dict[str, dict[int, Any]] = field(default_factory=dict)
    predicates: dict[NodeOutput, bool] = field(default_factory=dict)


class Schedule:
    """The edges among some of a plan's nodes."""

    def __init__(self, plan: RunPlan, names: Collection[str], differentiates: bool = False) -> None:
        self.plan = plan
        self.instructions: dict[str, Instruction] = {}
        # Gradient markers rank first, so that they run before the update.
        for number, found in enumerate(plan.differentiations if differentiates else ()):
            name = f"gradient {number}"
            self.instructions[name] = Instruction(name, "", found.parts(), 0, differentiation=found)
        self.instructions |= {name: x for name, x in plan.instructions.items() if name in names}
        self.ranks = {name: rank for rank, name in enumerate(self.instructions)}
        self.readers: dict[NodeOutput, list[tuple[str, int]]] = defaultdict(list)
        self.awaited: dict[str, int] = {}
        self.writes = {name for name, x in self.instructions.items() if _is_write(x)}
        for name, instruction in self.instructions.items():
            edges = [
                *instruction.inputs,
                *(NodeOutput(x, _DONE) for x in plan.controls.get(name, ())),
            ]
            for place, edge in enumerate(edges):
                self.readers[edge].append((name, place))
            # The head of a loop gets one of its two inputs in each pass.
            self.awaited[name] = len(edges) - sum(
                self.kind_of(edge) == "NextIteration" for edge in instruction.inputs
            )

    def kind_of(self, output: NodeOutput) -> str:
        instruction = self.instructions.get(output.node)
        return "" if instruction is None else instruction.kind.removeprefix("Ref")


class _NullTracker(VariableTracker):
    def accesses(self, inputs: Sequence[Tensor], written: Container[int] = ()) -> dict[int, Any]:
        return {}


class Dataflow:
    """One run of a schedule.

    `inputs` are the plan's arguments, and `kept` has the real run's results of its external ops.
    Without an interpreter, nothing is logged or printed.
    """

    def __init__(
        self,
        schedule: Schedule,
        inputs: Sequence[Tensor],
        kept: Mapping[NodeOutput, Tensor],
        interpreter: Interpreter | None = None,
    ) -> None:
        plan, self._schedule = schedule.plan, schedule
        self._interpreter = interpreter or Interpreter(
            _NullTracker(lambda event: None), lambda note: None, FirstRun(0, has_run=True)
        )
        self._fed = dict(zip(map(output_of, plan.feeds), inputs, strict=False))
        variables = (op.name for op in plan.variables)
        self._handles = dict(zip(variables, inputs[len(plan.feeds) :], strict=True))
        known = self._fed | dict(kept)
        self._external = {
            name: [known[output_of(tensor)] for tensor in op.outputs]
            for name, op in plan.external_ops.items()
            if all(output_of(tensor) in known for tensor in op.outputs)
        }
        self._ready: list[tuple[bool, tuple[int, ...], int, str, _Iteration]] = []
        self._numbers = itertools.count()
        self._results: dict[NodeOutput, Any] = {}

    def run(
        self, wanted: list[NodeOutput], context: OpContext = _NO_CONTEXT
    ) -> list[Tensor | None]:
        """Computes the wanted outputs. One that cannot be computed is None."""
        schedule = self._schedule
        top = _Iteration(CallFrame(schedule.plan, context, GraphPass(context.iteration), None))
        self._results = dict.fromkeys(wanted)
        for name, count in schedule.awaited.items():
            if count == 0:
                self._make_ready(name, top)
        for output, tensor in self._fed.items():
            self._send(output, tensor, top)
        while self._ready:
            *_, name, current = heapq.heappop(self._ready)
            self._execute(schedule.instructions[name], current.arrived.pop(name, {}), current)
        values = (self._results[output] for output in wanted)
        return [
            None if x is _DEAD else self._read(top, output.node, x)
            for output, x in zip(wanted, values, strict=True)
        ]

    def _make_ready(self, name: str, current: _Iteration) -> None:
        """Writes run last, since no edge orders a write after the reads of its variable."""
        position = (*current.position, self._schedule.ranks[name])
        is_write = name in self._schedule.writes
        heapq.heappush(self._ready, (is_write, position, next(self._numbers), name, current))

    def _send(self, output: NodeOutput, value: Any, current: _Iteration) -> None:
        if output in self._results and current.loop is None:
            self._results[output] = value
        for name, place in self._schedule.readers.get(output, ()):
            arrived = current.arrived.setdefault(name, {})
            arrived[place] = value
            if len(arrived) == self._schedule.awaited[name]:
                self._make_ready(name, current)

    def _send_outputs(self, name: str, values: list[Any], current: _Iteration) -> None:
        """The last of `values` is for the control edges. None is not sent."""
        for position, value in enumerate(values):
            output = NodeOutput(name, position if position < len(values) - 1 else _DONE)
            if value is not None and output not in self._fed:
                self._send(output, value, current)

    def _execute(
        self, instruction: Instruction, arrived: dict[int, Any], current: _Iteration
    ) -> None:
        name, kind = instruction.name, instruction.kind.removeprefix("Ref")
        inputs = [arrived.get(place, _DEAD) for place in range(len(instruction.inputs))]
        is_dead = any(value is _DEAD for value in arrived.values()) and kind != "ControlTrigger"
        if kind == "Merge" and name not in self._external:
            live = [(x, place) for place, x in enumerate(inputs) if x is not _DEAD]
            is_dead, inputs = not live, list(live[0]) if live else []
        if is_dead:
            values = [_DEAD] * (instruction.output_count + 1)
        else:
            values = [*self._results_of(instruction, kind, inputs, current), True]
        if kind == "Enter":
            loop = self._loop(instruction, current)
            if instruction.attrs["is_constant"]:
                loop.invariants.append((name, values))
            for each in (
                loop.iterations if instruction.attrs["is_constant"] else loop.iterations[:1]
            ):
                self._send_outputs(name, values, each)
        elif current.loop is None or kind not in ("Exit", "NextIteration"):
            self._send_outputs(name, values, current)
        elif kind == "Exit":
            self._send_outputs(name, values, current.loop.parent)
        elif not is_dead:
            self._send_outputs(
                name, values, self._iteration(current.loop, current.position[-1] + 1)
            )

    def _results_of(
        self, instruction: Instruction, kind: str, inputs: list[Any], current: _Iteration
    ) -> list[Any]:
        name, frame, interpreter = instruction.name, current.frame, self._interpreter
        if instruction.differentiation is not None:
            parts = [x.handle if isinstance(x, Reference) else x for x in inputs]
            interpreter.tracker.differentiated(instruction.differentiation.with_parts(parts))
            return []
        if name in self._external:
            inputs = [self._read(current, name, x) for x in inputs]
            return interpreter.log_with_results(frame, instruction, inputs, self._external[name])
        if name in self._schedule.plan.external_ops and kind not in STATEFUL_DRAWS:
            # An external op whose result was not kept. Running it again would have side effects.
            return [_DEAD] * instruction.output_count
        if kind in VARIABLES:
            handle = self._handles[name]
            return [
                handle if kind == "VarHandleOp" else Reference(handle, instruction.attrs["dtype"])
            ]
        if kind == "Switch":
            return self._switch(instruction, inputs, current)
        if kind == "Merge":
            is_read = NodeOutput(name, 1) in self._schedule.readers
            return [inputs[0], interpreter.constant(inputs[1], "int32") if is_read else None]
        if kind in _PASSING:
            return inputs
        if inputs and isinstance(inputs[0], Reference) and takes_reference(instruction.kind):
            return self._on_reference(instruction, inputs, current)
        inputs = [self._read(current, name, x) for x in inputs]
        if kind in tensor_arrays.OPS:
            run = partial(self._run, current, name)
            return tensor_arrays.OPS[kind](
                tensor_arrays.OpRunner(instruction.attrs, run, interpreter.constant), *inputs
            )
        return interpreter.step(frame, instruction, inputs)

    def _switch(
        self, instruction: Instruction, inputs: list[Any], current: _Iteration
    ) -> list[Any]:
        test = instruction.inputs[1]
        is_loop = self._schedule.kind_of(test) == "LoopCond"
        if test not in current.predicates:
            tensor = self._read(current, instruction.name, inputs[1])
            context = context_of(current.frame, instruction)
            current.predicates[test] = bool(
                self._interpreter.test(tensor, "While" if is_loop else "If", context)
            )
        # A loop's `Exit` gets no value, not even a dead one, until the last iteration.
        return (
            [None if is_loop else _DEAD, inputs[0]]
            if current.predicates[test]
            else [inputs[0], _DEAD]
        )

    def _loop(self, enter: Instruction, parent: _Iteration) -> _Loop:
        name = enter.attrs["frame_name"].decode()
        if name not in parent.loops:
            frame = parent.frame
            forward = (frame.forward_pass or frame.graph_pass).executions.get(
                without_gradient_scope(name)
            )
            passes = frame.graph_pass.execution_of(name).passes = []
            position = (*parent.position, self._schedule.ranks[enter.name])
            # The forward loop's last pass only evaluated the condition.
            forward_pass = (forward.passes or [])[:-1] if forward else []
            parent.loops[name] = _Loop(parent, position, passes, forward_pass)
            self._iteration(parent.loops[name], 0)
        return parent.loops[name]

    def _iteration(self, loop: _Loop, number: int) -> _Iteration:
        if number == len(loop.iterations):
            outer = loop.parent.frame
            forward_pass = loop.forward.pop() if loop.forward else None
            iteration = (
                forward_pass.iteration if forward_pass else (*outer.graph_pass.iteration, number)
            )
            loop.passes.append(GraphPass(iteration))
            context = outer.caller._replace(iteration=iteration)
            frame = CallFrame(outer.program, context, loop.passes[-1], forward_pass)
            loop.iterations.append(_Iteration(frame, (*loop.position, number), loop))
            for name, values in loop.invariants:
                self._send_outputs(name, values, loop.iterations[-1])
        return loop.iterations[number]

    def _run(
        self,
        current: _Iteration,
        name: str,
        kind: str,
        inputs: list[Tensor],
        count: int = 1,
        **attrs: Any,
    ) -> list[Tensor]:
        """Runs an op of another type under the node's name."""
        return self._interpreter.step(
            current.frame, Instruction(name, kind, [], count, None, attrs), inputs
        )

    def _read(self, current: _Iteration, name: str, value: Any) -> Any:
        if not isinstance(value, Reference):
            return value
        return self._run(current, name, "ReadVariableOp", [value.handle], dtype=value.type_number)[
            0
        ]

    def _on_reference(
        self, instruction: Instruction, inputs: list[Any], current: _Iteration
    ) -> list[Any]:
        """Runs the op's counterpart for resource variables."""
        kind, given = instruction.kind, {"dtype": inputs[0].type_number, **instruction.attrs}
        kind = f"{kind}VariableOp" if kind.startswith("Assign") else f"Resource{kind}"
        kind = "VarIsInitializedOp" if instruction.kind == "IsVariableInitialized" else kind
        definition = internals.op_definition(kind)
        attrs = {each.name: given[each.name] for each in definition.attr if each.name in given}
        declared = internals.op_definition(instruction.kind).input_arg
        operands = [
            value.handle if parameter.is_ref else self._read(current, instruction.name, value)
            for parameter, value in zip(declared, inputs, strict=True)
        ]
        other = replace(
            instruction, kind=kind, attrs=attrs, output_count=len(definition.output_arg)
        )
        return self._interpreter.step(current.frame, other, operands) or inputs[:1]


def _is_write(instruction: Instruction) -> bool:
    kind = instruction.kind
    return bool(kind) and (writes_variable(kind) or takes_reference(kind))
