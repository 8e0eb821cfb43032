"""Expressions that compute a graph's scalars outside the graph, from a call's inputs and results.

Adding a result to the graph would change what the compilers fuse, and so the training's last bits.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.program import instruction_of
from nanhunt.tensorflow.capture.thread_state import internal_ops
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.internals import Operation

# Ops that return a scalar operand unchanged.
PASSING = frozenset(
    {"Identity", "StopGradient", "EnsureShape", "Sum", "Mean", "Reshape", "Squeeze", "BroadcastTo"}
)
# The usual ops of a schedule, in NumPy. A TensorFlow kernel takes ten times as long.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Add", "AddV2", "AddN"), lambda first, *others: sum(others, first)),
    **dict.fromkeys(("Select", "SelectV2"), np.where),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "RealDiv": operator.truediv,
    "Pow": np.power,
    "Neg": operator.neg,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "LogicalAnd": np.logical_and,
    "Minimum": np.minimum,
    "Maximum": np.maximum,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
}
_NO_KERNELS = ("Placeholder", "PlaceholderV2", "Switch", "Merge", "Enter", "Exit", "NextIteration")
_MAX_ELEMENTS = 1024

Values = dict["Expression", Any]


class Expression:
    def __init__(self, function: Callable[..., Any], *operands: "Expression") -> None:
        self.function, self.operands = function, operands
        self.is_constant: bool = all(each.is_constant for each in operands)
        self._constant: Any = None

    def evaluate(self, values: Values) -> Any:
        """`values` must have each `CallValue`, and caches the other results."""
        value = values.get(self, self._constant)
        if value is None:
            value = values[self] = self._compute(values)
            self._constant = value if self.is_constant else None
        return value

    def parts(self) -> Iterator["Expression"]:
        """This expression and its subexpressions, except for constants."""
        seen, waiting = {self}, [self]
        for part in waiting:
            yield part
            new = {each for each in part.operands if not each.is_constant} - seen
            seen |= new
            waiting += new

    def _compute(self, values: Values) -> Any:
        return self.function(*[each.evaluate(values) for each in self.operands])


class CallValue(Expression):
    """An argument, a result, or the variable at an argument's position before or after the call."""

    def __init__(self, source: Literal["argument", "result", "before", "after"], at: int) -> None:
        super().__init__(lambda: None)
        self.source, self.position, self.is_constant = source, at, False


class Conditional(Expression):
    """The first operand selects one of the others. Only the selected one is evaluated."""

    def _compute(self, values: Values) -> Any:
        selector, *options = self.operands
        chosen = int(selector.evaluate(values))
        return options[chosen if 0 <= chosen < len(options) else -1].evaluate(values)


def function_of(op: Operation, position: int) -> Callable[..., Any] | None:
    """A NumPy function for one output of an op. None if it is large or the op has side effects."""
    kind, result = op.type, op.outputs[position]
    size = result.shape.num_elements()
    if result.dtype.as_datatype_enum not in tensors.DTYPES or size is None or size > _MAX_ELEMENTS:
        return None
    if kind == "Const":
        return lambda: tf.make_ndarray(op.get_attr("value"))[()]
    if kind == "Cast":
        return result.dtype.as_numpy_dtype
    if kind in PASSING and result.shape.rank == op.inputs[0].shape.rank == 0:
        return lambda value, *_: value
    return ARITHMETIC.get(kind) or (_kernel(op, position) if _is_pure(kind) else None)


@functools.cache
def _is_pure(kind: str) -> bool:
    definition = internals.op_definition(kind)
    if definition is None or definition.is_stateful or "PyFunc" in kind or kind in _NO_KERNELS:
        return False
    return not any(each.is_ref for each in definition.input_arg)


def _kernel(op: Operation, position: int) -> Callable[..., Any]:
    instruction = functools.cache(lambda: instruction_of(op.node_def))

    def run(*values: Any) -> Any:
        with internal_ops(), tf.device("CPU"):
            pairs = zip(values, op.inputs, strict=True)
            inputs = [tf.constant(value, like.dtype.base_dtype) for value, like in pairs]
            results = internals.run_op(op.type, inputs, instruction().flat_attrs, len(op.outputs))
        return tensors.array_of(results[position])[()]

    return run
