"""A step's events: which ops ran on which tensors. Tensors are immutable, so none is copied."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.core import devices, tensors
from nanhunt.tensorflow.core.graph_annotations import Differentiation
from nanhunt.tensorflow.core.op_context import Execution, OpContext, Stack
from nanhunt.tensorflow.core.op_kinds import writes_variable
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.core.traits import FirstRun
from nanhunt.tensorflow.internals import Function, Tensor

_READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd"})


class VariableAccess(NamedTuple):
    """A variable that an op or a function was given."""

    key: VariableKey
    # Its contents before the op. None if it had not been assigned yet.
    before: Tensor | None


class Region(NamedTuple):
    """A call of a traced function, whose graph XLA or Grappler rewrites as a whole."""

    name: str
    compiler: str
    stack: Stack


class NodeInfo(NamedTuple):
    """The names that an op and its operands have in a graph. Empty for an eager op."""

    name: str = ""
    operand_names: tuple[str, ...] = ()
    is_compiled: bool = False
    region: Region | None = None


@dataclass(slots=True)
class OpEvent:
    kind: str
    # Names and values, alternating.
    attrs: tuple[Any, ...]
    inputs: Sequence[Tensor]
    context: OpContext
    execution: Execution
    node: NodeInfo = NodeInfo()
    outputs: Sequence[Tensor] = ()
    error: Exception | None = None
    # By input position: the variables that the op used, and the new contents of those it wrote.
    variables: dict[int, VariableAccess] = field(default_factory=dict)
    written: dict[int, Tensor] = field(default_factory=dict)


class ConstantEvent(NamedTuple):
    """A tensor made from a literal in the program."""

    tensor: Tensor
    # A scalar's Python value, before it was rounded to the tensor's dtype.
    literal: float | None
    context: OpContext


@dataclass(slots=True)
class CallEvent:
    """A traced function that ran natively. It is interpreted only if the trace is wanted."""

    function: Function
    inputs: Sequence[Tensor]
    context: OpContext
    execution: Execution
    variables: dict[int, VariableAccess]
    first: FirstRun
    # Whether the interpreter may use the real variables and then restore them, in place of copies.
    may_borrow_variables: bool = False
    outputs: Sequence[Tensor] = ()
    error: Exception | None = None


class FetchEvent(NamedTuple):
    """A tensor's value was read, by Python or as the condition of a branch or a loop."""

    tensor: Tensor
    context: OpContext
    # The type of the control-flow op that tested it, or None if Python read it.
    tested_by: str | None = None


class ArgumentsEvent(NamedTuple):
    """The arguments of a traced function, which may be the batch."""

    named: list[tuple[str, Tensor]]
    captures: Sequence[Tensor]


Event = OpEvent | ConstantEvent | CallEvent | FetchEvent | ArgumentsEvent | Differentiation


class VariableTracker:
    """Emits events, after adding the contents of the variables that their ops use."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self.emit = emit
        # The first handle seen of each variable.
        self.handles: dict[VariableKey, Tensor] = {}
        self.initial: dict[VariableKey, Tensor | None] = {}
        self._contents: dict[VariableKey, Tensor | None] = {}
        self._scratch_keys: dict[int, VariableKey] = {}
        self._overwritten_bytes = 0

    def scratch_copy(self, access: VariableAccess, device: str | None) -> Tensor:
        """The handle of a copy of a variable. Ops on the copy are logged as ops on the variable."""
        if access.key not in self.handles:
            handle = self.handles[access.key] = tensors.scratch_variable(*access, device)
            self._scratch_keys[internals.identity_of(handle)] = access.key
        return self.handles[access.key]

    def accesses(
        self, inputs: Sequence[Tensor], written: Container[int] = ()
    ) -> dict[int, VariableAccess]:
        """The variables among `inputs`. Those at the positions in `written` are about to change."""
        found = {}
        for position, tensor in enumerate(inputs):
            if (key := self._key(tensor)) is not None:
                self.handles.setdefault(key, tensor)
                if position in written:
                    self._offload(key)
                found[position] = VariableAccess(key, self.contents(key))
        return found

    def _offload(self, key: VariableKey) -> None:
        """Moves the saved contents to the host, or a write would double their memory."""
        contents = self.contents(key)
        if contents is not None and devices.type_of(contents) != "CPU":
            self._overwritten_bytes += tensors.bytes_of(contents)
            if self._overwritten_bytes > devices.SPARE_BYTES:
                copy = self._contents[key] = devices.on_host(contents)
                self.initial[key] = copy if self.initial[key] is contents else self.initial[key]

    def offload_to_host(self) -> None:
        """Call it after the step, before the next one overwrites the variables."""
        for key in self.handles:
            self._offload(key)

    def contents(self, key: VariableKey) -> Tensor | None:
        if key not in self._contents:
            self._contents[key] = tensors.read_variable(self.handles[key], key)
            self.initial.setdefault(key, self._contents[key])
        return self._contents[key]

    def changed(self, accesses: dict[int, VariableAccess]) -> None:
        for access in accesses.values():
            self._contents.pop(access.key, None)

    def before_op(self, event: OpEvent) -> None:
        if writes_variable(event.kind):
            event.variables = self.accesses(event.inputs, range(len(event.inputs)))
        elif event.kind in _READS:
            event.variables = self.accesses(event.inputs)

    def after_op(self, event: OpEvent) -> None:
        if event.error is None and writes_variable(event.kind):
            self.changed(event.variables)
            for position, access in event.variables.items():
                event.written[position] = self.contents(access.key)
        self.emit(event)

    def differentiated(self, found: Differentiation) -> None:
        """Emits the gradients, with each variable's handle replaced by its key."""
        sources = [None if each is None else self._key(each) or each for each in found.sources]
        self.emit(found._replace(sources=sources))

    def _key(self, tensor: Tensor) -> VariableKey | None:
        key = tensors.variable_key(tensor)
        return key and self._scratch_keys.get(internals.identity_of(tensor), key)
