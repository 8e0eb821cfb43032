"""Eager copies of a session's variables, so that they can be checked like any other variable.

Nothing here adds a node to the graph: it may be finalised, and the default seed of a random op
depends on the number of nodes before it.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.updates import is_optimizer_file
from nanhunt.tensorflow.core import state_variables, tensors
from nanhunt.tensorflow.core.state_variables import StateVariable
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.internals import Operation, Tensor

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_PASSING = frozenset({"Identity", "ReadVariableOp", "Switch", "Enter"})
# From the argument names of the optimizers' ops to the names of settings in a trace.
_SETTINGS = {
    **dict.fromkeys(("lr", "alpha"), "learning_rate"),
    "beta1": "beta_1",
    "beta2": "beta_2",
    **{name: name for name in ("epsilon", "momentum", "rho")},
}


def takes_reference(kind: str) -> bool:
    """Whether an op works on a reference variable itself, and does not only pass it on."""
    declared = internals.op_definition(kind).input_arg
    return bool(declared) and declared[0].is_ref and not kind.startswith("Ref")


def variable_behind(tensor: Tensor) -> Operation | None:
    """The variable that a tensor is a handle of, a reference to, or the contents of."""
    op = tensor.op
    while op.type not in VARIABLES:
        # A write to a reference variable gives the reference.
        is_reference = bool(op.outputs) and op.outputs[0].dtype != op.outputs[0].dtype.base_dtype
        if not (op.inputs and (op.type in _PASSING or is_reference)):
            return None
        op = op.inputs[0].op
    return op


class VariableCopies:
    """The copies for one session. A variable is added when a checked run first uses it."""

    def __init__(self, session: Any) -> None:
        self.handles: dict[Operation, Tensor] = {}
        self._session = weakref.ref(session)
        self._readers: dict[Operation, Tensor] = {}

    def add(self, variables: Iterable[Operation], user_names: Mapping[str, str]) -> None:
        new = [op for op in variables if op not in self.handles]
        for op in new:
            is_reference = op.type != "VarHandleOp"
            self._readers[op] = (op if is_reference else _consumer(op, "ReadVariableOp")).outputs[0]
        for op, value in zip(new, self._read(new), strict=True):
            key = VariableKey(op.name, op.get_attr("dtype").as_datatype_enum)
            handle = self.handles[op] = tensors.scratch_variable(key, value, "CPU")
            own = tensors.variable_key(handle)
            assert own is not None
            state_variables.session_variables[own] = _described(
                op, user_names.get(f"{op.name}:0", op.name)
            )
            weakref.finalize(self, state_variables.session_variables.pop, own).atexit = False

    def current_values(self, variables: Iterable[Operation]) -> list[tuple[Tensor, Tensor]]:
        """For each of the variables that has a copy: the copy's handle, and the session's value."""
        known = [op for op in variables if op in self.handles]
        pairs = zip(known, self._read(known), strict=True)
        return [(self.handles[op], value) for op, value in pairs if value is not None]

    def _read(self, variables: Collection[Operation]) -> list[Tensor | None]:
        """Reads variables from the session. One that is not initialised gives None."""
        readers = [self._readers[op] for op in variables]
        try:
            arrays = _run(self._session(), (), readers, []) if readers else []
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return [None] if len(readers) == 1 else [self._read([op])[0] for op in variables]
        with tf.device("CPU"):
            pairs = zip(arrays, readers, strict=True)
            return [tf.constant(array, reader.dtype.base_dtype) for array, reader in pairs]

    def write_back(self, keys: Collection[VariableKey]) -> None:
        session = self._session()
        for op, handle in self.handles.items() if session is not None else ():
            key = tensors.variable_key(handle)
            if key in keys and key and (value := tensors.read_variable(handle, key)) is not None:
                assign = _consumer(op, "AssignVariableOp" if op.type == "VarHandleOp" else "Assign")
                # The session may have been closed.
                with contextlib.suppress(tf.errors.CancelledError):
                    feeds = [(assign.inputs[1], tensors.array_of(value).copy())]
                    _run(session, feeds, [], [assign])


session_copies: weakref.WeakKeyDictionary[Any, VariableCopies] = weakref.WeakKeyDictionary()


def write_back(keys: Collection[VariableKey]) -> None:
    """Writes the copies back to the sessions, after a step was undone."""
    for copies in list(session_copies.values()):
        copies.write_back(keys)


def _run(session: Any, *parts: Any) -> list[Any]:
    return internals.run_session(session, *internals.session_arguments(*parts))


def _consumer(variable: Operation, kind: str) -> Operation:
    """The plain read or assign op that TensorFlow creates along with each variable."""
    for op in sorted(variable.outputs[0].consumers(), key=lambda op: len(op.name)):
        if op.type == kind and op.inputs[0].op is variable and not op.control_inputs:
            return op
    raise LookupError(f"the graph has no {kind} for the variable {variable.name}")


def _described(variable: Operation, name: str) -> StateVariable:
    def is_in(collection: str) -> bool:
        members = variable.graph.get_collection(collection)
        return any(getattr(each, "name", None) == f"{variable.name}:0" for each in members)

    keys = tf.compat.v1.GraphKeys
    role = "parameter" if is_in(keys.TRAINABLE_VARIABLES) else "buffer"
    if any(is_optimizer_file(frame.filename) for frame in variable.traceback or ()):
        role = "optimizer"
    settings = [
        (_SETTINGS[declared.name], float(str(tf.make_ndarray(tensor.op.get_attr("value")))))
        for op in variable.outputs[0].consumers()
        if "Apply" in op.type
        for declared, tensor in zip(op.op_def.input_arg, op.inputs, strict=True)
        if declared.name in _SETTINGS and tensor.op.type == "Const"
    ]
    return StateVariable(name, role, None, is_in(keys.METRIC_VARIABLES), tuple(settings))
