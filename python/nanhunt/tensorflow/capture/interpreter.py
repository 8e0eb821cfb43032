"""Runs a traced function op by op with TensorFlow's own kernels, unrolling loops and branches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.compiled_ops import run_as_compiled
from nanhunt.tensorflow.capture.dataset_loops import run_stage
from nanhunt.tensorflow.capture.draws import Streams
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.log import ConstantEvent, FetchEvent, Node, OpEvent, Region, Tap
from nanhunt.tensorflow.core.notes import Output
from nanhunt.tensorflow.core.origin import Origin, Pass, Role, Run
from nanhunt.tensorflow.core.program import Instruction, Nodes, Program, programs
from nanhunt.tensorflow.core.traits import (
    CALLEES,
    DATASET_LOOP_CALLEES,
    OUTPUT_PREFIXES,
    STATEFUL_DRAWS,
    FirstRun,
    Subgraph,
)
from nanhunt.tensorflow.internals import Function, Tensor

_NO_LINKS = (
    "A function was traced before nanhunt was set up, and could not be traced again, so its "
    "gradient ops show the line of `tape.gradient`. Call nanhunt.tensorflow.prepare() before its "
    "first call."
)


@dataclass
class Frame:
    """One pass through one graph."""

    program: Nodes
    caller: Origin
    own: Pass
    # In a backward graph, the pass through the forward graph that it differentiates.
    mirrored: Pass | None
    region: Region | None = None

    @property
    def is_compiled(self) -> bool:
        return self.region is not None and self.region.compiler == "xla"


class Interpreter:
    def __init__(self, tap: Tap, note: Callable[[str], None], first: FirstRun) -> None:
        self.tap = tap
        self.note = note
        self._streams = Streams(first.earlier_calls)
        self._is_second_run = first.is_over
        self._python_results = {
            token: iter(results) for token, results in first.python_results.items() if first.is_over
        }

    def call(
        self, function: Function, inputs: Sequence[Tensor], origin: Origin, run: Run
    ) -> list[Tensor]:
        if isinstance(function, Subgraph):
            return function.interpret(self, inputs, origin)
        program = programs.of(function)
        region = Region(program.name, "grappler", origin.stack)
        return self._call_once(program, inputs, origin, run, region)

    def _call_once(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        origin: Origin,
        run: Run,
        region: Region | None,
    ) -> list[Tensor]:
        forward = _forward_passes(origin, is_loop=False)
        run.passes = [Pass(origin.iteration)]
        frame = Frame(program, origin, run.passes[0], forward[0] if forward else None, region)
        return self._run(frame, inputs)

    def _run(self, frame: Frame, inputs: Sequence[Tensor]) -> list[Tensor]:
        program = frame.program
        assert isinstance(program, Program)
        if program.is_compiled and not frame.is_compiled:
            frame.region = Region(program.name, "xla", frame.caller.stack)
        if program.lacks_notes:
            self.note(_NO_LINKS)
        values: dict[Output, Tensor] = dict(zip(program.arguments, inputs, strict=True))
        for instruction in program.instructions:
            if instruction.differentiation is not None:
                parts = instruction.differentiation.parts()
                parts = [values[part] if isinstance(part, Output) else part for part in parts]
                self.tap.differentiated(instruction.differentiation.with_parts(parts))
            else:
                operands = [values[name] for name in instruction.inputs]
                for position, result in enumerate(self.step(frame, instruction, operands)):
                    values[Output(instruction.name, position)] = result
            for name in instruction.released:
                del values[name]
        return [values[name] for name in program.results]

    def step(self, frame: Frame, instruction: Instruction, inputs: list[Tensor]) -> list[Tensor]:
        kind, name = instruction.kind, instruction.name
        run = frame.own.run_of(name)
        if kind in ("Identity", "IdentityN", "NoOp"):
            return inputs
        for printed in inputs[1:] if kind == "Print" else ():
            self.tap.sink(FetchEvent(printed, origin_of(frame, instruction)))
        if self._is_second_run and kind.startswith(OUTPUT_PREFIXES):
            return inputs[: instruction.output_count]
        if kind == "FakeParam":
            return [tf.zeros([], tf.as_dtype(instruction.attrs["dtype"]))]
        origin = origin_of(frame, instruction)
        if kind == "Const":
            literal = frame.program.notes.literals.get(name)
            self.tap.sink(ConstantEvent(instruction.constant, literal, origin))
            return [instruction.constant]
        if kind == "JoinReplicas":
            axis = self.constant(0, "int32")
            attrs = {**instruction.attrs, "Tidx": internals.type_number(axis)}
            instruction = replace(instruction, kind="ConcatV2", attrs=attrs)
            return self.step(frame, instruction, [*inputs, axis])
        if kind.endswith("While"):
            return self._loop(frame, instruction, inputs, origin)
        if instruction.is_dataset_loop:
            return self._dataset_loop(frame, instruction, inputs, origin)
        if kind in CALLEES:
            return self._choose_and_call(frame, instruction, inputs, origin)
        node = Node(name, instruction.operand_names, frame.is_compiled, frame.region)
        event = OpEvent(kind, instruction.flat_attrs, inputs, origin, run, node)
        self.tap.before_op(event)
        try:
            event.outputs = self._kernel(instruction, inputs, frame.is_compiled)
        except tf.errors.OpError as error:
            event.error = error
            raise
        finally:
            self.tap.after_op(event)
        return list(event.outputs)

    def restate(
        self, frame: Frame, instruction: Instruction, inputs: list[Tensor], results: list[Tensor]
    ) -> list[Tensor]:
        """Logs an op with the results that it had in the real run."""
        name, origin = instruction.name, origin_of(frame, instruction)
        node, run = Node(name, instruction.operand_names), frame.own.run_of(name)
        self.tap.sink(
            OpEvent(instruction.kind, instruction.flat_attrs, inputs, origin, run, node, results)
        )
        return results

    def constant(self, value: Any, dtype: Any) -> Tensor:
        tensor = tf.constant(value, tf.as_dtype(dtype))
        self.tap.sink(ConstantEvent(tensor, None, Origin()))
        return tensor

    def _kernel(self, instruction: Instruction, inputs: list[Tensor], is_compiled: bool) -> Any:
        if instruction.kind in STATEFUL_DRAWS:
            return self._streams.draw(instruction, inputs)
        if "PyFunc" in instruction.kind:
            # The user's Python is not run again.
            for results in self._python_results.get(instruction.attrs["token"].decode(), ()):
                pairs = zip(results, instruction.attrs["Tout"], strict=False)
                return [tf.convert_to_tensor(x, tf.as_dtype(dtype)) for x, dtype in pairs]
        if is_compiled:
            return run_as_compiled(instruction, inputs)
        attrs = instruction.flat_attrs
        return internals.run_op(instruction.kind, inputs, attrs, instruction.output_count)

    def _choose_and_call(
        self, frame: Frame, instruction: Instruction, inputs: list[Tensor], origin: Origin
    ) -> list[Tensor]:
        attribute, position, kind = "f", 0, instruction.kind.removeprefix("Stateless")
        if instruction.kind.endswith("If"):
            chosen = self.test(inputs.pop(0), kind, origin)
            attribute = "then_branch" if _is_true(chosen) else "else_branch"
        elif instruction.kind.endswith("Case"):
            attribute, last = "branches", len(instruction.attrs["branches"]) - 1
            position = int(self.test(inputs.pop(0), kind, origin))
            position = position if 0 <= position < last else last
        program = frame.program.callee(instruction, attribute, position)
        run = frame.own.run_of(instruction.name)
        return self._call_once(program, inputs, origin, run, frame.region)

    def _loop(
        self, frame: Frame, instruction: Instruction, state: list[Tensor], origin: Origin
    ) -> list[Tensor]:
        test, body = (frame.program.callee(instruction, name) for name in ("cond", "body"))
        run = frame.own.run_of(instruction.name)
        run.passes, run.is_loop = [], True
        forward = _forward_passes(origin, is_loop=True)
        while True:
            # A gradient's loop runs backwards, and its passes bear the forward passes' numbers.
            mirrored = forward.pop() if forward else None
            iteration = mirrored.iteration if mirrored else (*origin.iteration, len(run.passes))
            inner = origin._replace(iteration=iteration)
            (goes_on,) = self._run(Frame(test, inner, Pass(iteration), None, frame.region), state)
            if not _is_true(self.test(goes_on, "While", inner)):
                return state
            run.passes.append(Pass(iteration))
            state = self._run(Frame(body, inner, run.passes[-1], mirrored, frame.region), state)

    def _dataset_loop(
        self, frame: Frame, instruction: Instruction, inputs: list[Tensor], origin: Origin
    ) -> list[Tensor]:
        program = frame.program.callee(instruction, *DATASET_LOOP_CALLEES[instruction.kind])

        def body(arguments: list[Tensor], number: int) -> list[Tensor]:
            inner = origin._replace(iteration=(*origin.iteration, number))
            return self._call_once(program, arguments, inner, Run(), frame.region)

        return run_stage(instruction, inputs, body, program.argument_types)

    def test(self, tensor: Tensor, kind: str, origin: Origin) -> Any:
        self.tap.sink(FetchEvent(tensor, origin, kind))
        return tensors.array_of(tensor)


def _is_true(value: Any) -> bool:
    return bool(value) if value.ndim == 0 else value.size > 0


def _forward_passes(origin: Origin, is_loop: bool) -> list[Pass]:
    forward = origin.role.forward
    if origin.role.gradient == "rule" and isinstance(forward, Run) and forward.is_loop == is_loop:
        return list(forward.passes or ())
    return []


def origin_of(frame: Frame, instruction: Instruction) -> Origin:
    program, caller = frame.program, frame.caller
    return Origin(
        _role(frame, instruction),
        program.stack(instruction.name) or caller.stack,
        program.scope(instruction.name) or caller.scope,
        caller.iteration,
        program.notes.replicas.get(instruction.name) if caller.replica is None else caller.replica,
    )


def _role(frame: Frame, instruction: Instruction) -> Role:
    """From the notes on the node, else from its name, else from the node that called its graph."""
    noted, inherited = frame.program.role(instruction.name), frame.caller.role
    function = inherited.function
    if function is None and isinstance(noted.function, str):
        function = frame.own.run_of(noted.function)
    if noted.gradient is not None:
        names = [noted.forward] if isinstance(noted.forward, str) else []
        return Role(noted.phase, noted.gradient, _find_run(frame, names), function)
    if instruction.forward_names is not None:
        forward = _find_run(frame, instruction.forward_names)
        if forward is not None:
            return Role("backward", "rule", forward, function)
        if frame.mirrored is not None or inherited.gradient is None:
            return Role("backward", None, None, function)
    if noted.phase == "backward" or frame.mirrored is not None:
        return Role("backward", None, None, function)
    return inherited._replace(function=function)


def _find_run(frame: Frame, names: list[str]) -> Run | None:
    passes = [frame.own] if frame.mirrored is None else [frame.mirrored, frame.own]
    return next((each.runs[name] for name in names for each in passes if name in each.runs), None)
