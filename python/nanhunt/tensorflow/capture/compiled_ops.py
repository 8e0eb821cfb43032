"""Runs single ops as XLA would, where that differs from TensorFlow's own kernels."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.program import Instruction
from nanhunt.tensorflow.core import devices, tensors
from nanhunt.tensorflow.internals import Tensor

# TensorFlow's kernels for these can give NaN or Inf where XLA gives a finite result.
_FINITE_UNDER_XLA = frozenset({"ReluGrad", "Relu6Grad", "Sum", "Mean", "BiasAddGrad"})
# TensorFlow's kernels for these raise for a bad index or matrix, and XLA does not.
_UNCHECKED_UNDER_XLA = (
    *("Gather", "ResourceGather", "Scatter", "ResourceScatter", "TensorScatter", "UnsortedSegment"),
    *("SparseSoftmaxCrossEntropy", "MatrixInverse", "MatrixSolve", "MatrixTriangularSolve"),
    *("Cholesky", "SelfAdjointEig", "Svd", "FloorDiv", "FloorMod", "Assert", "CheckNumerics"),
)
# On a GPU these read zeros for a bad index, where XLA clamps it.
_GATHERS = ("Gather", "ResourceGather")
# These may make a denormal, which on a GPU only XLA keeps.
_UNDERFLOWING = frozenset(
    {
        *("Mul", "MulNoNan", "RealDiv", "DivNoNan", "Reciprocal", "Square", "SquaredDifference"),
        *("Pow", "Exp", "Sigmoid", "Softplus", "Softmax", "Erfc", "Prod", "Cumprod", "Cast"),
    }
)
_LEAST_NORMAL = np.finfo(np.float32).tiny


def run_as_compiled(instruction: Instruction, inputs: list[Tensor]) -> list[Tensor]:
    """Compiles the op only if XLA's result may differ, since that takes a tenth of a second."""
    kind = instruction.kind
    if kind.startswith("Stateless"):
        # XLA has random generators of its own.
        return _compiled(instruction, inputs)
    try:
        results = internals.run_op(kind, inputs, instruction.flat_attrs, instruction.output_count)
    except tf.errors.InvalidArgumentError:
        if not kind.startswith(_UNCHECKED_UNDER_XLA):
            raise
        return _compiled(instruction, inputs) if kind != "Assert" else []
    if kind in _FINITE_UNDER_XLA and tensors.is_bad(results[0]):
        return _compiled(instruction, inputs)
    if results and devices.type_of(results[0]) == "GPU" and _may_differ(kind, inputs, results[0]):
        return _compiled(instruction, inputs)
    return results


def _may_differ(kind: str, inputs: list[Tensor], result: Tensor) -> bool:
    """Whether XLA might give another result than this one of TensorFlow's GPU kernel."""
    may_zero = kind.startswith(_GATHERS) or (kind in _UNDERFLOWING and _can_flush(result))
    if may_zero and tensors.type_of(result) and not tensors.array_of(result).all():
        return True
    if not all(map(tensors.type_of, inputs)):
        return False
    sizes = (np.abs(tensors.array_of(tensor)) for tensor in filter(_can_flush, inputs))
    return any(((size > 0) & (size < _LEAST_NORMAL)).any() for size in sizes)


def _can_flush(tensor: Tensor) -> bool:
    return tensor.dtype in (tf.float32, tf.bfloat16)


def _compiled(instruction: Instruction, inputs: list[Tensor]) -> list[Tensor]:
    attrs = instruction.definition.attr
    declared = [name for name in instruction.attrs if name in attrs]
    key = tuple((name, attrs[name].SerializeToString()) for name in declared)
    with internals.tapes_stopped():
        # A plain call would warn the user of frequent retracing.
        return _one_op_function(instruction.kind, key).get_concrete_function(*inputs)(*inputs)


@functools.lru_cache(maxsize=256)
def _one_op_function(kind: str, attrs: tuple[tuple[str, bytes], ...]) -> Any:
    def one_op(*inputs: Tensor) -> list[Tensor]:
        values = {name: tf.compat.v1.AttrValue.FromString(value) for name, value in attrs}
        return list(internals.add_node(kind, list(inputs), values).outputs)

    return tf.function(one_op, jit_compile=True, autograph=False)
