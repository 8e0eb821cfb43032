"""Turns a step's events into ops on SSA values: lowers each op, counts NaN and Inf, and pins."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from nanhunt.step.recorder import RecorderOptions
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import datasets
from nanhunt.tensorflow.capture.containers import Containers
from nanhunt.tensorflow.capture.intermediates import IntermediateCache
from nanhunt.tensorflow.capture.interpreter import Interpreter
from nanhunt.tensorflow.capture.program import function_name
from nanhunt.tensorflow.core import devices, tensors
from nanhunt.tensorflow.core.events import (
    ArgumentsEvent,
    CallEvent,
    ConstantEvent,
    Event,
    FetchEvent,
    NodeInfo,
    OpEvent,
    VariableAccess,
    VariableTracker,
)
from nanhunt.tensorflow.core.graph_annotations import Differentiation
from nanhunt.tensorflow.core.op_context import Execution, OpContext
from nanhunt.tensorflow.core.op_kinds import COMPARISONS, FINITENESS_TESTS, STATEFUL_DRAWS
from nanhunt.tensorflow.core.tensors import TensorType, VariableKey
from nanhunt.tensorflow.core.traits import Traits, traits_of
from nanhunt.tensorflow.core.values import FETCH, OPAQUE, Buffer, RecordedOp, Value
from nanhunt.tensorflow.internals import Tensor
from nanhunt.tensorflow.lowering import Argument, Lowerer, passed_on

# Their result is their first operand, at most in another shape.
_ALIASES = frozenset(
    {
        *("Identity", "StopGradient", "PreventGradient", "Snapshot", "DeepCopy", "EnsureShape"),
        *("Reshape", "Squeeze", "ExpandDims", "PlaceholderWithDefault", "DebugGradientIdentity"),
        *("GuaranteeConst", "IdentityN", "XlaSharding"),
    }
)
_FROM_SHAPES = frozenset({"Shape", "ShapeN", "Size", "Rank", "VariableShape", "VarIsInitializedOp"})
_DRAW_PREFIXES = (
    "StatelessRandom",
    "StatelessTruncated",
    "StatelessMultinomial",
    "Rng",
    "Stateful",
)
_MAX_FOLDED_ELEMENTS = 64
_MAX_READS = 32
_OPTION = "Call nanhunt.tensorflow.repeatable_random() first, or set NANHUNT_REPEATABLE_RANDOM=1."
_UNSEEDED_DRAWS = (
    "The step has stateful random ops (tf.random.*, tf.nn.dropout) inside a tf.function, and the "
    f"trace has other draws than the run had. {_OPTION}"
)
_SESSION_DRAWS = (
    "The graph has random ops inside a branch, a loop or a function, where a session cannot fetch "
    "them. The trace may have other draws than the run had."
)
_SEEDED_DRAWS = (
    "The step has stateful random ops (tf.random.*, tf.nn.dropout) inside a tf.function. Their "
    "draws were rebuilt from the seed and the number of calls, and differ from the run's if those "
    f"calls drew other amounts, came before nanhunt was set up, or ran under XLA. {_OPTION}"
)


@dataclass
class VariableState:
    # None if the step made the variable and has not yet assigned it.
    initial: Value | None
    current: Value | None


@dataclass
class Gradient:
    # A variable, or the identity of a watched tensor.
    source: VariableKey | int
    value: Value
    # The gradient as the tape gave it. For `IndexedSlices` that is their values, and `value` is
    # dense.
    given: Value


class Builder:
    def __init__(
        self, options: RecorderOptions, data: set[int], note: Callable[[str], None]
    ) -> None:
        self.ops: list[RecordedOp] = []
        self.variables: dict[VariableKey, VariableState] = {}
        # The data leaves, by the identities of their tensors, in the order of their first use.
        self.leaves: dict[int, Value] = {}
        self.argument_names: dict[int, str] = {}
        self.captures: set[int] = set()
        self.differentiations: list[tuple[list[Value], list[Gradient]]] = []
        # The values with NaN or Inf that Python read, and those that an op tested or compared.
        self.bad_fetches: list[Value] = []
        self.bad_tests: list[Value] = []
        # Python's latest reads of tensors. One of them may be the test that led to a `raise`.
        self.reads: deque[RecordedOp] = deque(maxlen=_MAX_READS)
        # The latest op that raised.
        self.failed: tuple[RecordedOp, Exception] | None = None
        self.devices: set[str] = set()
        self.unpinned = 0
        self.intermediates = IntermediateCache(options.pin_bytes)
        # By identity: the tensors that a graph took from an iterator.
        self.elements: set[int] = set()
        self.has_other_draws = False
        # Whether an interpreted function may have got other data than its native run did.
        self.may_have_other_data = False
        self.note = note
        self.failure_ends_training = False
        self._data = data
        self._values: dict[int, Any] = {}
        self._lowerer = Lowerer()
        self._containers = Containers(self)
        self._pin_room = options.pin_bytes

    def feed(self, event: Event) -> None:
        if isinstance(event, OpEvent):
            self._op(event)
        elif isinstance(event, ConstantEvent):
            self._constant(event)
        elif isinstance(event, CallEvent):
            self._call(event)
        elif isinstance(event, FetchEvent):
            self._fetch(event)
        elif isinstance(event, ArgumentsEvent):
            for name, tensor in event.named:
                self.value_of(tensor)
                self.argument_names.setdefault(internals.identity_of(tensor), name)
            self.captures.update(map(internals.identity_of, event.captures))
        else:
            self._differentiation(event)

    def lookup(self, tensor: Tensor) -> Any:
        """A value, the contents of a list or an optional, or None."""
        return self._values.get(internals.identity_of(tensor))

    def bind(self, tensor: Tensor, value: Any) -> None:
        self._values[internals.identity_of(tensor)] = value

    def value_of(self, tensor: Tensor) -> Value | None:
        """A tensor that no logged op made is a leaf. None if a trace cannot hold its type."""
        found = self.lookup(tensor)
        if found is None and (found := leaf_of(tensor, "data")) is not None:
            self.bind(tensor, found)
            self.leaves[internals.identity_of(tensor)] = found
        return found if isinstance(found, Value) else None

    def variable(self, access: VariableAccess) -> VariableState:
        if access.key not in self.variables:
            initial = None if access.before is None else leaf_of(access.before, "state")
            self.variables[access.key] = VariableState(initial, initial)
        return self.variables[access.key]

    def note_draws(self, traits: Traits) -> None:
        if traits.has_draws:
            self.has_other_draws = True
            in_function = _UNSEEDED_DRAWS if traits.has_unseeded_draws else _SEEDED_DRAWS
            self.note(_SESSION_DRAWS if traits.is_session else in_function)

    def emit(
        self,
        event: OpEvent,
        operands: Sequence[Value | None],
        results: Sequence[TensorType],
        real_operands: Sequence[Tensor | None] = (),
    ) -> RecordedOp:
        """Lowers an op, and adds it to the step unless it raised."""
        real = list(real_operands) or [None] * len(operands)
        arguments = [
            None if value is None else Argument(value, tensor)
            for value, tensor in zip(operands, real, strict=True)
        ]
        lowered = self._lowerer.lower(event, arguments, results)
        values = {place: value for place, value in enumerate(operands) if value is not None}
        read = [values[position] for position in lowered.read_values]
        if computed := [value for value in read if value.buffer.producer is not None]:
            # The lowering depends on these values, so record that they were read, as for a branch.
            self.ops.append(RecordedOp(event.kind, FETCH, event.context, computed, event.node))
        used = [values[position] for position in lowered.operands]
        for dtype, array in lowered.stored:
            used.append(Value(Buffer(dtype, array.size, None, None, array, "random"), array.shape))
        op = self._link(
            RecordedOp(event.kind, lowered, event.context, used, event.node), event.execution
        )
        if event.error is None:
            self.ops.append(op)
        else:
            self.failed = op, event.error
        return op

    def _link(self, op: RecordedOp, execution: Execution) -> RecordedOp:
        execution.op = op
        _, _, forward, function = op.context.role
        op.forward = forward.op if isinstance(forward, Execution) else None
        reads_floats = any(value.buffer.dtype.is_inexact for value in op.operands)
        if isinstance(function, Execution) and function.op is None and reads_floats:
            function.op = op
        return op

    def _constant(self, event: ConstantEvent) -> None:
        tensor = event.tensor
        if internals.identity_of(tensor) in self._data:
            return
        value = self.lookup(tensor)
        if value is None or not value.buffer.is_constant:
            value = leaf_of(tensor, "constant")
            if value is None:
                return
            if event.literal is not None and value.buffer.size == 1 and value.buffer.dtype.is_float:
                value.buffer.literal = event.literal
        role = event.context.role
        if (
            role.phase == "backward"
            and role.gradient is None
            and value.buffer.literal == 1.0
            and value.buffer.dtype.is_float
        ):
            # Make the initial gradient an op, so that the backward pass has a visible start.
            seed = OpEvent("OnesLike", (), [], event.context, Execution())
            kind = TensorType(value.buffer.dtype, value.shape)
            value = self.emit(seed, [None], [kind]).add_result(*kind, value.buffer.counts)
        self.bind(tensor, value)

    def _op(self, event: OpEvent) -> None:
        kind = event.kind
        if isinstance(event.error, tf.errors.OutOfRangeError) or self._containers.handle(event):
            return
        if kind in _FROM_SHAPES:
            self.bind_constants(event.outputs)
            return
        if kind in _ALIASES and event.error is None:
            for source, result in zip(event.inputs, event.outputs, strict=False):
                self._alias(self.lookup(source) or self.value_of(source), result)
            return
        real = list(event.inputs)
        operands = [self.value_of(tensor) for tensor in real]
        if kind in FINITENESS_TESTS or kind in COMPARISONS or kind == "StringFormat":
            bad = [x for x in operands if x and x.is_bad and not x.buffer.is_constant]
            (self.bad_fetches if kind == "StringFormat" else self.bad_tests).extend(bad)
        for position, access in event.variables.items():
            real[position], operands[position] = access.before, self.variable(access).current
        if event.error is not None and kind == "Assert" and operands[0] is not None:
            self._assertion(event, operands[0], event.error)
        elif event.error is not None:
            op = self.emit(event, operands, [], real)
            self._pin(operands, real)
            self.intermediates.add(op, zip(operands, real, strict=False))
        elif kind == "ReadVariableOp":
            self._alias(operands[0], event.outputs[0])
        elif kind == "AssignVariableOp" and event.variables:
            self._assign(event.variables[0], operands[1], event.written[0])
        elif not self._fold(event, operands):
            self._compute(event, operands, real)

    def _assertion(self, event: OpEvent, condition: Value, error: Exception) -> None:
        """Records a failed `Assert`, in place of the test of the branch that guards it."""
        last = self.ops[-1] if self.ops else None
        if last and last.lowered is FETCH and last.operands[0].buffer is condition.buffer:
            self.ops.pop()
        self.failed = RecordedOp(event.kind, FETCH, event.context, [condition], event.node), error
        self.intermediates.add(self.failed[0], ())

    def _alias(self, source: Any, result: Tensor) -> None:
        if isinstance(source, Value):
            source = source._replace(shape=internals.shape_of(result))
        if source is not None:
            self.bind(result, source)

    def _assign(self, access: VariableAccess, value: Value | None, contents: Tensor) -> None:
        state = self.variable(access)
        if state.initial is None:
            # A variable that the step builds is starting state, however it was initialised.
            value = state.initial = leaf_of(contents, "state")
        state.current = value

    def bind_constants(self, results: Sequence[Tensor]) -> None:
        for result in results:
            self._alias(leaf_of(result, "constant"), result)

    def _fold(self, event: OpEvent, operands: list[Value | None]) -> bool:
        """Folds shape arithmetic and harmless casts of scalars into constants. Returns whether it
        did.
        """
        if not operands or event.written or _is_draw(event.kind):
            return False
        if not all(value is not None and value.buffer.is_constant for value in operands):
            return False
        results = [leaf_of(tensor, "constant") for tensor in event.outputs]
        buffers = [value.buffer for value in results if value is not None]
        first = operands[0].buffer if operands[0] else None
        if event.kind == "Cast" and first and buffers and buffers[0].dtype.is_float:
            before, after = first.literal, buffers[0].literal
            if before is None or isinstance(before, complex) or isinstance(after, complex):
                return False
            if (before == 0) != (after == 0) or math.isfinite(before) != math.isfinite(after or 0):
                return False
            if buffers[0].dtype.itemsize <= first.dtype.itemsize:
                buffers[0].literal = float(before)
        elif any(each.dtype.is_inexact or each.size > _MAX_FOLDED_ELEMENTS for each in buffers):
            return False
        for value, tensor in zip(results, event.outputs, strict=True):
            self._alias(value, tensor)
        return True

    def _compute(self, event: OpEvent, operands: list[Value | None], real: list[Tensor]) -> None:
        made = [*event.outputs, *event.written.values()]
        typed = [(tensor, kind) for tensor in made if (kind := tensors.type_of(tensor))]
        is_draw = _is_draw(event.kind) and not (
            event.kind == "RandomShuffle" and typed and typed[0][1].dtype.is_inexact
        )
        if not typed or not (is_draw or any(operands)):
            # Ops on files, strings and datasets are not recorded. Their results become data leaves.
            for tensor in event.outputs:
                self.value_of(tensor)
            if event.kind == "IteratorGetNext" and event.node.name:
                self.elements.update(map(internals.identity_of, event.outputs))
            return
        if is_draw:
            operands, real = [leaf_of(tensor, "random") for tensor, _ in typed], []
            draws = [value for value in operands if value is not None]
            lowered = passed_on(tuple(kind for _, kind in typed))
            op = self._link(
                RecordedOp(event.kind, lowered, event.context, draws, event.node), event.execution
            )
            self.ops.append(op)
        else:
            op = self.emit(event, operands, [kind for _, kind in typed], real)
        self._finish(op, [tensor for tensor, _ in typed])
        for position, tensor in event.written.items():
            self.variable(event.variables[position]).current = self.value_of(tensor)
        if _is_birth(op, operands):
            op.is_birth = True
            self._pin(operands, real)
        results = zip(op.results, (tensor for tensor, _ in typed), strict=True)
        self.intermediates.add(op, [*zip(operands, real, strict=False), *results])

    def _finish(self, op: RecordedOp, results: Sequence[Tensor]) -> None:
        for position, tensor in enumerate(results):
            kind = tensors.type_of(tensor)
            assert kind is not None
            # The reserve spaces of a batch norm may be uninitialised.
            is_scratch = op.kind.startswith("FusedBatchNorm") and position >= 3
            value = op.add_result(*kind, None if is_scratch else tensors.count(tensor))
            if op.lowered.body is None:
                value.buffer.contents = tensors.array_of(tensor)
            self.bind(tensor, value)
            self.devices.add(tensor.device)

    def _pin(self, operands: Sequence[Value | None], real: Sequence[Tensor | None]) -> None:
        for value, tensor in zip(operands, real, strict=False):
            if value is None or tensor is None or value.buffer.contents is not None:
                continue
            needed = value.buffer.size * value.buffer.dtype.itemsize
            if needed > self._pin_room:
                self.unpinned += 1
            elif needed:
                self._pin_room -= needed
                value.buffer.contents = tensors.array_of(tensor)

    def _call(self, event: CallEvent) -> None:
        """Interprets a call that ran natively, and binds its native results to the interpreted
        ones.
        """
        traits, tracker = traits_of(event.function), VariableTracker(self.feed)
        for access in event.variables.values():
            self.variable(access)
        if traits.has_collectives:
            self._opaque_call(event, "it communicates with other replicas")
            return
        is_stateful = datasets.any_has_state(datasets.datasets_opened(traits, event.inputs))
        has_failed = event.error is not None or any(map(tensors.has_nan, event.outputs))
        if is_stateful and not (has_failed and self.failure_ends_training):
            self._opaque_call(event, "reading its dataset again would change what comes next")
            return
        self.note_draws(traits)
        takes_more = traits.consumes_input and not event.first.elements
        self.may_have_other_data |= takes_more or traits.loops_over_dataset or traits.calls_python
        interpreter = Interpreter(tracker, self.note, event.first)
        try:
            with _variables_for(event, tracker) as inputs:
                results = interpreter.call(event.function, inputs, event.context, event.execution)
        except tf.errors.OpError as error:
            if event.error is None:
                self.failed = None
                self._opaque_call(event, f"op by op it raises {type(error).__name__}")
            return
        pairs = list(zip(results, event.outputs, strict=False))
        is_reordered = is_stateful or traits.shuffles
        if is_reordered and any(tensors.is_bad(x) != tensors.is_bad(y) for x, y in pairs):
            # Binding them would make the NaN seem to be born in the function's last op.
            self._opaque_call(event, "a second reading of its dataset gave other elements")
            return
        for own, native in pairs:
            value = self.lookup(own) or self.value_of(own)
            if isinstance(value, Value) and value.shape != internals.shape_of(native):
                # The shape depends on random draws, which differed from those of the native run.
                continue
            if isinstance(value, Value) and value.buffer.producer is not None:
                value.buffer.native_counts = tensors.count(native)
            self._alias(value, native)

    def _opaque_call(self, event: CallEvent, reason: str) -> None:
        name = function_name(event.function)
        self.note(f"The function {name} could not be interpreted, since {reason}.")
        operands = [self.value_of(tensor) for tensor in event.inputs]
        operands += [self.variable(access).current for access in event.variables.values()]
        op = RecordedOp(
            name, OPAQUE, event.context, [value for value in operands if value is not None]
        )
        self.ops.append(self._link(op, event.execution))
        self._finish(op, [tensor for tensor in event.outputs if tensors.type_of(tensor)])
        op.is_birth = _is_birth(op, operands)

    def _fetch(self, event: FetchEvent) -> None:
        value = self.lookup(event.tensor)
        if not isinstance(value, Value):
            return
        op = RecordedOp(event.tested_by or "numpy", FETCH, event.context, [value])
        if event.tested_by is None:
            self.reads.append(op)
            if value.is_bad and not value.buffer.is_constant:
                self.bad_fetches.append(value)
        if value.buffer.producer is not None:
            self.ops.append(op)

    def _differentiation(self, found: Differentiation) -> None:
        targets = [self.value_of(target) for target in found.targets if target is not None]
        gradients = []
        for source, parts in zip(found.sources, found.gradients, strict=True):
            if source is None or not parts or any(part is None for part in parts):
                continue
            key = source if isinstance(source, VariableKey) else None
            state = self.variables.get(key) if key else None
            start = self.value_of(source) if key is None else state.current if state else None
            given = self.value_of(parts[0])
            dense = given if len(parts) == 1 or start is None else self._dense(parts, start)
            if given is not None and dense is not None:
                gradients.append(Gradient(key or internals.identity_of(source), dense, given))
        self.differentiations.append(([value for value in targets if value], gradients))

    def _dense(self, slices: list[Tensor], source: Value) -> Value | None:
        """Makes a sparse gradient dense. Out-of-range indices are dropped, as the update drops
        them.
        """
        values, indices = slices
        rows = tf.constant(source.shape[0], tf.int64)
        self.bind_constants([rows])
        dense = tf.math.unsorted_segment_sum(
            values, tf.where(indices < tf.cast(rows, indices.dtype), indices, -1), rows
        )
        made_by = getattr(self.lookup(values), "buffer", None)
        made_by = made_by.producer if made_by else None
        context = made_by.context if made_by else OpContext()
        context = context._replace(
            role=context.role._replace(phase="backward", gradient="accumulate", forward=None)
        )
        inputs = [values, indices, rows]
        self._op(
            OpEvent(
                "UnsortedSegmentSum",
                (),
                inputs,
                context,
                Execution(),
                NodeInfo(is_compiled=True),
                [dense],
            )
        )
        return self.value_of(dense)


@contextmanager
def _variables_for(event: CallEvent, tracker: VariableTracker) -> Iterator[list[Tensor]]:
    """Yields the call's inputs, with each variable holding its value from before the call."""
    traits, inputs = traits_of(event.function), list(event.inputs)
    written = set(traits.written_positions) if event.may_borrow_variables else ()
    with ExitStack() as undo:
        for position, (key, before) in event.variables.items():
            handle = inputs[position]
            # Borrow the real variable, since an accelerator may have no room for a copy.
            if position in written and before is not None and devices.type_of(handle) != "CPU":
                present = devices.on_host(tensors.read_variable(handle, key))
                undo.callback(tensors.write_variable, handle, present)
                tensors.write_variable(handle, before)
            else:
                # The copies of a session's variables are on the CPU, wherever their ops ran.
                device = None if traits.is_session else handle.device
                inputs[position] = tracker.scratch_copy(VariableAccess(key, before), device)
        yield inputs


def leaf_of(tensor: Tensor, source: str) -> Value | None:
    kind = tensors.type_of(tensor)
    if kind is None:
        return None
    contents = tensors.array_of(tensor)
    buffer = Buffer(kind.dtype, contents.size, tensors.count(tensor), None, contents, source)
    if source == "constant" and contents.size == 1:
        scalar = contents.astype(np.float64) if kind.dtype.is_float else contents
        buffer.literal = scalar.item()
    return Value(buffer, kind.shape)


def _is_draw(kind: str) -> bool:
    return kind in STATEFUL_DRAWS or kind.startswith(_DRAW_PREFIXES)


def _is_birth(op: RecordedOp, operands: Sequence[Value | None]) -> bool:
    """Whether the op made NaN from operands without NaN, or Inf from finite operands."""
    results = [value.buffer for value in op.results]
    if not any(result.has_nan or result.has_inf for result in results):
        return False
    buffers = [value.buffer for value in operands if value is not None]
    if any(buffer.has_nan for buffer in buffers):
        return False
    # A finite literal that overflowed when it was rounded does not count as an Inf operand.
    had_inf = any(
        buffer.has_inf and (buffer.literal is None or np.isinf(buffer.literal))
        for buffer in buffers
    )
    return any(result.has_nan for result in results) or not had_inf
