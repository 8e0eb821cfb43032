"""Interprets a session's run, with the branches, loops and reference variables of TensorFlow 1.

Such a graph has cycles, so a node runs when its inputs have arrived, once in each pass of its
loop. A branch that is not taken passes on a dead value.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.interpreter import Frame, Interpreter, origin_of
from nanhunt.tensorflow.core.log import Tap
from nanhunt.tensorflow.core.notes import Output, output_of
from nanhunt.tensorflow.core.origin import Origin, Pass
from nanhunt.tensorflow.core.program import Instruction, without_gradient_scope
from nanhunt.tensorflow.core.traits import STATEFUL_DRAWS, FirstRun, writes_variable
from nanhunt.tensorflow.internals import Tensor
from nanhunt.tensorflow.sessions import tensor_arrays
from nanhunt.tensorflow.sessions.plan import Plan
from nanhunt.tensorflow.sessions.variables import VARIABLES, takes_reference

_DEAD: Any = object()
# The position of the output that control edges leave from.
_DONE = -1
_NOWHERE = Origin()
_PASSING = frozenset(
    {"Identity", "PlaceholderWithDefault", "Enter", "Exit", "NextIteration", "LoopCond"}
    | {"ControlTrigger"}
)


class Reference(NamedTuple):
    """It is read when an op uses it, since TensorFlow updates such a variable in place."""

    handle: Tensor
    type_number: int


@dataclass(eq=False)
class _Loop:
    parent: "_Pass"
    position: tuple[int, ...]
    passes: list[Pass]
    # For a gradient's loop: those of its forward loop.
    forward: list[Pass]
    own: list["_Pass"] = field(default_factory=list)
    invariants: list[tuple[str, list[Any]]] = field(default_factory=list)


@dataclass(eq=False)
class _Pass:
    frame: Frame
    # Where its nodes stand in the order of the source code.
    position: tuple[int, ...] = ()
    loop: _Loop | None = None
    loops: dict[str, _Loop] = field(default_factory=dict)
    arrived: dict[str, dict[int, Any]] = field(default_factory=dict)
    answers: dict[Output, bool] = field(default_factory=dict)


class Schedule:
    """The edges among some of a plan's nodes."""

    def __init__(self, plan: Plan, names: Collection[str], differentiates: bool = False) -> None:
        self.plan = plan
        self.instructions: dict[str, Instruction] = {}
        # A note on gradients comes as soon as they exist, and so before their update.
        for number, found in enumerate(plan.differentiations if differentiates else ()):
            name = f"gradient {number}"
            self.instructions[name] = Instruction(name, "", found.parts(), 0, differentiation=found)
        self.instructions |= {name: x for name, x in plan.instructions.items() if name in names}
        self.ranks = {name: rank for rank, name in enumerate(self.instructions)}
        self.readers: dict[Output, list[tuple[str, int]]] = defaultdict(list)
        self.awaited: dict[str, int] = {}
        self.writes = {name for name, x in self.instructions.items() if _is_write(x)}
        for name, instruction in self.instructions.items():
            edges = [*instruction.inputs, *(Output(x, _DONE) for x in plan.controls.get(name, ()))]
            for place, edge in enumerate(edges):
                self.readers[edge].append((name, place))
            # The head of a loop gets one of its two inputs in each pass.
            self.awaited[name] = len(edges) - sum(
                self.kind_of(edge) == "NextIteration" for edge in instruction.inputs
            )

    def kind_of(self, output: Output) -> str:
        instruction = self.instructions.get(output.node)
        return "" if instruction is None else instruction.kind.removeprefix("Ref")


class _Unheard(Tap):
    def accesses(self, inputs: Sequence[Tensor], written: Container[int] = ()) -> dict[int, Any]:
        return {}


class Dataflow:
    """`inputs` are the plan's arguments, and `kept` is what its taken nodes gave. Without an
    interpreter, nothing is logged or printed.
    """

    def __init__(
        self,
        schedule: Schedule,
        inputs: Sequence[Tensor],
        kept: Mapping[Output, Tensor],
        interpreter: Interpreter | None = None,
    ) -> None:
        plan, self._schedule = schedule.plan, schedule
        self._interpreter = interpreter or Interpreter(
            _Unheard(lambda event: None), lambda note: None, FirstRun(0, is_over=True)
        )
        self._fed = dict(zip(map(output_of, plan.feeds), inputs, strict=False))
        variables = (op.name for op in plan.variables)
        self._handles = dict(zip(variables, inputs[len(plan.feeds) :], strict=True))
        known = self._fed | dict(kept)
        self._taken = {
            name: [known[output_of(tensor)] for tensor in op.outputs]
            for name, op in plan.taken.items()
            if all(output_of(tensor) in known for tensor in op.outputs)
        }
        self._ready: list[tuple[bool, tuple[int, ...], int, str, _Pass]] = []
        self._numbers = itertools.count()
        self._results: dict[Output, Any] = {}

    def run(self, wanted: list[Output], origin: Origin = _NOWHERE) -> list[Tensor | None]:
        """None stands for a result that cannot be computed."""
        schedule = self._schedule
        top = _Pass(Frame(schedule.plan, origin, Pass(origin.iteration), None))
        self._results = dict.fromkeys(wanted)
        for name, count in schedule.awaited.items():
            if count == 0:
                self._make_ready(name, top)
        for output, tensor in self._fed.items():
            self._send(output, tensor, top)
        while self._ready:
            *_, name, now = heapq.heappop(self._ready)
            self._fire(schedule.instructions[name], now.arrived.pop(name, {}), now)
        values = (self._results[output] for output in wanted)
        return [
            None if x is _DEAD else self._read(top, output.node, x)
            for output, x in zip(wanted, values, strict=True)
        ]

    def _make_ready(self, name: str, now: _Pass) -> None:
        """Nothing orders a write after the reads of its variable, but they are ready first."""
        position = (*now.position, self._schedule.ranks[name])
        is_write = name in self._schedule.writes
        heapq.heappush(self._ready, (is_write, position, next(self._numbers), name, now))

    def _send(self, output: Output, value: Any, now: _Pass) -> None:
        if output in self._results and now.loop is None:
            self._results[output] = value
        for name, place in self._schedule.readers.get(output, ()):
            arrived = now.arrived.setdefault(name, {})
            arrived[place] = value
            if len(arrived) == self._schedule.awaited[name]:
                self._make_ready(name, now)

    def _give(self, name: str, values: list[Any], now: _Pass) -> None:
        """The last of `values` is for the control edges. None is not sent."""
        for position, value in enumerate(values):
            output = Output(name, position if position < len(values) - 1 else _DONE)
            if value is not None and output not in self._fed:
                self._send(output, value, now)

    def _fire(self, instruction: Instruction, arrived: dict[int, Any], now: _Pass) -> None:
        name, kind = instruction.name, instruction.kind.removeprefix("Ref")
        inputs = [arrived.get(place, _DEAD) for place in range(len(instruction.inputs))]
        is_dead = any(value is _DEAD for value in arrived.values()) and kind != "ControlTrigger"
        if kind == "Merge" and name not in self._taken:
            live = [(x, place) for place, x in enumerate(inputs) if x is not _DEAD]
            is_dead, inputs = not live, list(live[0]) if live else []
        if is_dead:
            values = [_DEAD] * (instruction.output_count + 1)
        else:
            values = [*self._results_of(instruction, kind, inputs, now), True]
        if kind == "Enter":
            loop = self._loop(instruction, now)
            if instruction.attrs["is_constant"]:
                loop.invariants.append((name, values))
            for each in loop.own if instruction.attrs["is_constant"] else loop.own[:1]:
                self._give(name, values, each)
        elif now.loop is None or kind not in ("Exit", "NextIteration"):
            self._give(name, values, now)
        elif kind == "Exit":
            self._give(name, values, now.loop.parent)
        elif not is_dead:
            self._give(name, values, self._pass(now.loop, now.position[-1] + 1))

    def _results_of(
        self, instruction: Instruction, kind: str, inputs: list[Any], now: _Pass
    ) -> list[Any]:
        name, frame, interpreter = instruction.name, now.frame, self._interpreter
        if instruction.differentiation is not None:
            parts = [x.handle if isinstance(x, Reference) else x for x in inputs]
            interpreter.tap.differentiated(instruction.differentiation.with_parts(parts))
            return []
        if name in self._taken:
            inputs = [self._read(now, name, x) for x in inputs]
            return interpreter.restate(frame, instruction, inputs, self._taken[name])
        if name in self._schedule.plan.taken and kind not in STATEFUL_DRAWS:
            # What it gave is lost, and it must not run again.
            return [_DEAD] * instruction.output_count
        if kind in VARIABLES:
            handle = self._handles[name]
            return [
                handle if kind == "VarHandleOp" else Reference(handle, instruction.attrs["dtype"])
            ]
        if kind == "Switch":
            return self._switch(instruction, inputs, now)
        if kind == "Merge":
            is_read = Output(name, 1) in self._schedule.readers
            return [inputs[0], interpreter.constant(inputs[1], "int32") if is_read else None]
        if kind in _PASSING:
            return inputs
        if inputs and isinstance(inputs[0], Reference) and takes_reference(instruction.kind):
            return self._on_reference(instruction, inputs, now)
        inputs = [self._read(now, name, x) for x in inputs]
        if kind in tensor_arrays.OPS:
            run = partial(self._run, now, name)
            return tensor_arrays.OPS[kind](
                tensor_arrays.Node(instruction.attrs, run, interpreter.constant), *inputs
            )
        return interpreter.step(frame, instruction, inputs)

    def _switch(self, instruction: Instruction, inputs: list[Any], now: _Pass) -> list[Any]:
        test = instruction.inputs[1]
        is_loop = self._schedule.kind_of(test) == "LoopCond"
        if test not in now.answers:
            tensor = self._read(now, instruction.name, inputs[1])
            origin = origin_of(now.frame, instruction)
            now.answers[test] = bool(
                self._interpreter.test(tensor, "While" if is_loop else "If", origin)
            )
        # A loop's exit hears nothing until the last pass.
        return [None if is_loop else _DEAD, inputs[0]] if now.answers[test] else [inputs[0], _DEAD]

    def _loop(self, enter: Instruction, parent: _Pass) -> _Loop:
        name = enter.attrs["frame_name"].decode()
        if name not in parent.loops:
            frame = parent.frame
            forward = (frame.mirrored or frame.own).runs.get(without_gradient_scope(name))
            passes = frame.own.run_of(name).passes = []
            position = (*parent.position, self._schedule.ranks[enter.name])
            # The forward loop's last pass only made the test.
            mirrored = (forward.passes or [])[:-1] if forward else []
            parent.loops[name] = _Loop(parent, position, passes, mirrored)
            self._pass(parent.loops[name], 0)
        return parent.loops[name]

    def _pass(self, loop: _Loop, number: int) -> _Pass:
        if number == len(loop.own):
            outer = loop.parent.frame
            mirrored = loop.forward.pop() if loop.forward else None
            iteration = mirrored.iteration if mirrored else (*outer.own.iteration, number)
            loop.passes.append(Pass(iteration))
            origin = outer.caller._replace(iteration=iteration)
            frame = Frame(outer.program, origin, loop.passes[-1], mirrored)
            loop.own.append(_Pass(frame, (*loop.position, number), loop))
            for name, values in loop.invariants:
                self._give(name, values, loop.own[-1])
        return loop.own[number]

    def _run(
        self, now: _Pass, name: str, kind: str, inputs: list[Tensor], count: int = 1, **attrs: Any
    ) -> list[Tensor]:
        """Another op in the node's place."""
        return self._interpreter.step(
            now.frame, Instruction(name, kind, [], count, None, attrs), inputs
        )

    def _read(self, now: _Pass, name: str, value: Any) -> Any:
        if not isinstance(value, Reference):
            return value
        return self._run(now, name, "ReadVariableOp", [value.handle], dtype=value.type_number)[0]

    def _on_reference(self, instruction: Instruction, inputs: list[Any], now: _Pass) -> list[Any]:
        """Runs the op's counterpart for resource variables."""
        kind, given = instruction.kind, {"dtype": inputs[0].type_number, **instruction.attrs}
        kind = f"{kind}VariableOp" if kind.startswith("Assign") else f"Resource{kind}"
        kind = "VarIsInitializedOp" if instruction.kind == "IsVariableInitialized" else kind
        definition = internals.op_definition(kind)
        attrs = {each.name: given[each.name] for each in definition.attr if each.name in given}
        declared = internals.op_definition(instruction.kind).input_arg
        operands = [
            value.handle if parameter.is_ref else self._read(now, instruction.name, value)
            for parameter, value in zip(declared, inputs, strict=True)
        ]
        other = replace(
            instruction, kind=kind, attrs=attrs, output_count=len(definition.output_arg)
        )
        return self._interpreter.step(now.frame, other, operands) or inputs[:1]


def _is_write(instruction: Instruction) -> bool:
    kind = instruction.kind
    return bool(kind) and (writes_variable(kind) or takes_reference(kind))
