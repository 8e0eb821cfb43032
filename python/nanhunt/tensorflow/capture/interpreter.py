"""Runs a traced function op by op with TensorFlow's own kernels, unrolling loops and branches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.compiled_ops import run_as_compiled
from nanhunt.tensorflow.capture.dataset_loops import run_stage
from nanhunt.tensorflow.capture.program import Instruction, NodeSource, Program, programs
from nanhunt.tensorflow.capture.random_streams import RandomStreams
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.events import (
    ConstantEvent,
    FetchEvent,
    NodeInfo,
    OpEvent,
    Region,
    VariableTracker,
)
from nanhunt.tensorflow.core.graph_annotations import NodeOutput
from nanhunt.tensorflow.core.op_context import Execution, GraphPass, OpContext, OpRole
from nanhunt.tensorflow.core.op_kinds import (
    CALLEES,
    DATASET_LOOP_CALLEES,
    OUTPUT_PREFIXES,
    STATEFUL_DRAWS,
)
from nanhunt.tensorflow.core.traits import FirstRun, Subgraph
from nanhunt.tensorflow.internals import Function, Tensor

_NO_LINKS = (
    "A function was traced before nanhunt was set up, and could not be traced again, so its "
    "gradient ops show the line of `tape.gradient`. Call nanhunt.tensorflow.prepare() before its "
    "first call."
)


@dataclass
class CallFrame:
    """The interpreter's state for one pass through one graph."""

    program: NodeSource
    caller: OpContext
    graph_pass: GraphPass
    # In a backward graph, the pass through the forward graph that it differentiates.
    forward_pass: GraphPass | None
    region: Region | None = None

    @property
    def is_compiled(self) -> bool:
        return self.region is not None and self.region.compiler == "xla"


class Interpreter:
    def __init__(
        self, tracker: VariableTracker, note: Callable[[str], None], first: FirstRun
    ) -> None:
        self.tracker = tracker
        self.note = note
        self._streams = RandomStreams(first.earlier_calls)
        self._is_second_run = first.has_run
        self._python_results = {
            token: iter(results) for token, results in first.python_results.items() if first.has_run
        }

    def call(
        self, function: Function, inputs: Sequence[Tensor], context: OpContext, execution: Execution
    ) -> list[Tensor]:
        if isinstance(function, Subgraph):
            return function.interpret(self, inputs, context)
        program = programs.of(function)
        region = Region(program.name, "grappler", context.stack)
        return self._call_once(program, inputs, context, execution, region)

    def _call_once(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        context: OpContext,
        execution: Execution,
        region: Region | None,
    ) -> list[Tensor]:
        forward = _forward_passes(context, is_loop=False)
        execution.passes = [GraphPass(context.iteration)]
        frame = CallFrame(
            program, context, execution.passes[0], forward[0] if forward else None, region
        )
        return self._run(frame, inputs)

    def _run(self, frame: CallFrame, inputs: Sequence[Tensor]) -> list[Tensor]:
        program = frame.program
        assert isinstance(program, Program)
        if program.is_compiled and not frame.is_compiled:
            frame.region = Region(program.name, "xla", frame.caller.stack)
        if program.lacks_annotations:
            self.note(_NO_LINKS)
        values: dict[NodeOutput, Tensor] = dict(zip(program.arguments, inputs, strict=True))
        for instruction in program.instructions:
            if instruction.differentiation is not None:
                parts = instruction.differentiation.parts()
                parts = [values[part] if isinstance(part, NodeOutput) else part for part in parts]
                self.tracker.differentiated(instruction.differentiation.with_parts(parts))
            else:
                operands = [values[name] for name in instruction.inputs]
                for position, result in enumerate(self.step(frame, instruction, operands)):
                    values[NodeOutput(instruction.name, position)] = result
            for name in instruction.released:
                del values[name]
        return [values[name] for name in program.results]

    def step(
        self, frame: CallFrame, instruction: Instruction, inputs: list[Tensor]
    ) -> list[Tensor]:
        kind, name = instruction.kind, instruction.name
        execution = frame.graph_pass.execution_of(name)
        if kind in ("Identity", "IdentityN", "NoOp"):
            return inputs
        for printed in inputs[1:] if kind == "Print" else ():
            self.tracker.emit(FetchEvent(printed, context_of(frame, instruction)))
        if self._is_second_run and kind.startswith(OUTPUT_PREFIXES):
            return inputs[: instruction.output_count]
        if kind == "FakeParam":
            return [tf.zeros([], tf.as_dtype(instruction.attrs["dtype"]))]
        context = context_of(frame, instruction)
        if kind == "Const":
            literal = frame.program.annotations.literals.get(name)
            self.tracker.emit(ConstantEvent(instruction.constant, literal, context))
            return [instruction.constant]
        if kind == "JoinReplicas":
            axis = self.constant(0, "int32")
            attrs = {**instruction.attrs, "Tidx": internals.type_number(axis)}
            instruction = replace(instruction, kind="ConcatV2", attrs=attrs)
            return self.step(frame, instruction, [*inputs, axis])
        if kind.endswith("While"):
            return self._loop(frame, instruction, inputs, context)
        if instruction.is_dataset_loop:
            return self._dataset_loop(frame, instruction, inputs, context)
        if kind in CALLEES:
            return self._choose_and_call(frame, instruction, inputs, context)
        node = NodeInfo(name, instruction.operand_names, frame.is_compiled, frame.region)
        event = OpEvent(kind, instruction.flat_attrs, inputs, context, execution, node)
        self.tracker.before_op(event)
        try:
            event.outputs = self._kernel(instruction, inputs, frame.is_compiled)
        except tf.errors.OpError as error:
            event.error = error
            raise
        finally:
            self.tracker.after_op(event)
        return list(event.outputs)

    def log_with_results(
        self,
        frame: CallFrame,
        instruction: Instruction,
        inputs: list[Tensor],
        results: list[Tensor],
    ) -> list[Tensor]:
        """Logs an op without running it, with the results that it had in the real run."""
        name, context = instruction.name, context_of(frame, instruction)
        node, execution = (
            NodeInfo(name, instruction.operand_names),
            frame.graph_pass.execution_of(name),
        )
        self.tracker.emit(
            OpEvent(
                instruction.kind, instruction.flat_attrs, inputs, context, execution, node, results
            )
        )
        return results

    def constant(self, value: Any, dtype: Any) -> Tensor:
        tensor = tf.constant(value, tf.as_dtype(dtype))
        self.tracker.emit(ConstantEvent(tensor, None, OpContext()))
        return tensor

    def _kernel(self, instruction: Instruction, inputs: list[Tensor], is_compiled: bool) -> Any:
        if instruction.kind in STATEFUL_DRAWS:
            return self._streams.draw(instruction, inputs)
        if "PyFunc" in instruction.kind:
            # Reuse the first run's results, so that the user's Python does not run twice.
            for results in self._python_results.get(instruction.attrs["token"].decode(), ()):
                pairs = zip(results, instruction.attrs["Tout"], strict=False)
                return [tf.convert_to_tensor(x, tf.as_dtype(dtype)) for x, dtype in pairs]
        if is_compiled:
            return run_as_compiled(instruction, inputs)
        attrs = instruction.flat_attrs
        return internals.run_op(instruction.kind, inputs, attrs, instruction.output_count)

    def _choose_and_call(
        self, frame: CallFrame, instruction: Instruction, inputs: list[Tensor], context: OpContext
    ) -> list[Tensor]:
        attribute, position, kind = "f", 0, instruction.kind.removeprefix("Stateless")
        if instruction.kind.endswith("If"):
            chosen = self.test(inputs.pop(0), kind, context)
            attribute = "then_branch" if _is_true(chosen) else "else_branch"
        elif instruction.kind.endswith("Case"):
            attribute, last = "branches", len(instruction.attrs["branches"]) - 1
            position = int(self.test(inputs.pop(0), kind, context))
            position = position if 0 <= position < last else last
        program = frame.program.callee(instruction, attribute, position)
        execution = frame.graph_pass.execution_of(instruction.name)
        return self._call_once(program, inputs, context, execution, frame.region)

    def _loop(
        self, frame: CallFrame, instruction: Instruction, state: list[Tensor], context: OpContext
    ) -> list[Tensor]:
        test, body = (frame.program.callee(instruction, name) for name in ("cond", "body"))
        execution = frame.graph_pass.execution_of(instruction.name)
        execution.passes, execution.is_loop = [], True
        forward = _forward_passes(context, is_loop=True)
        while True:
            # A gradient's loop runs in reverse, and each pass takes the number of its forward pass.
            forward_pass = forward.pop() if forward else None
            iteration = (
                forward_pass.iteration
                if forward_pass
                else (*context.iteration, len(execution.passes))
            )
            inner = context._replace(iteration=iteration)
            (condition,) = self._run(
                CallFrame(test, inner, GraphPass(iteration), None, frame.region), state
            )
            if not _is_true(self.test(condition, "While", inner)):
                return state
            execution.passes.append(GraphPass(iteration))
            state = self._run(
                CallFrame(body, inner, execution.passes[-1], forward_pass, frame.region), state
            )

    def _dataset_loop(
        self, frame: CallFrame, instruction: Instruction, inputs: list[Tensor], context: OpContext
    ) -> list[Tensor]:
        program = frame.program.callee(instruction, *DATASET_LOOP_CALLEES[instruction.kind])

        def body(arguments: list[Tensor], number: int) -> list[Tensor]:
            inner = context._replace(iteration=(*context.iteration, number))
            return self._call_once(program, arguments, inner, Execution(), frame.region)

        return run_stage(instruction, inputs, body, program.argument_types)

    def test(self, tensor: Tensor, kind: str, context: OpContext) -> Any:
        self.tracker.emit(FetchEvent(tensor, context, kind))
        return tensors.array_of(tensor)


def _is_true(value: Any) -> bool:
    return bool(value) if value.ndim == 0 else value.size > 0


def _forward_passes(context: OpContext, is_loop: bool) -> list[GraphPass]:
    forward = context.role.forward
    if (
        context.role.gradient == "rule"
        and isinstance(forward, Execution)
        and forward.is_loop == is_loop
    ):
        return list(forward.passes or ())
    return []


def context_of(frame: CallFrame, instruction: Instruction) -> OpContext:
    program, caller = frame.program, frame.caller
    return OpContext(
        _role(frame, instruction),
        program.stack(instruction.name) or caller.stack,
        program.scope(instruction.name) or caller.scope,
        caller.iteration,
        program.annotations.replicas.get(instruction.name)
        if caller.replica is None
        else caller.replica,
    )


def _role(frame: CallFrame, instruction: Instruction) -> OpRole:
    """The role from the node's annotation, else from its name, else from the calling node."""
    annotated, inherited = frame.program.role(instruction.name), frame.caller.role
    function = inherited.function
    if function is None and isinstance(annotated.function, str):
        function = frame.graph_pass.execution_of(annotated.function)
    if annotated.gradient is not None:
        names = [annotated.forward] if isinstance(annotated.forward, str) else []
        return OpRole(annotated.phase, annotated.gradient, _find_execution(frame, names), function)
    if instruction.forward_names is not None:
        forward = _find_execution(frame, instruction.forward_names)
        if forward is not None:
            return OpRole("backward", "rule", forward, function)
        if frame.forward_pass is not None or inherited.gradient is None:
            return OpRole("backward", None, None, function)
    if annotated.phase == "backward" or frame.forward_pass is not None:
        return OpRole("backward", None, None, function)
    return inherited._replace(function=function)


def _find_execution(frame: CallFrame, names: list[str]) -> Execution | None:
    passes = (
        [frame.graph_pass] if frame.forward_pass is None else [frame.forward_pass, frame.graph_pass]
    )
    return next(
        (each.executions[name] for name in names for each in passes if name in each.executions),
        None,
    )
