"""Runs single ops as XLA would, where that differs from TensorFlow's own kernels."""

import functools
from typing import Any

import tensorflow as tf

from nanhunt.tensorflow import internals, tensors
from nanhunt.tensorflow.internals import Tensor
from nanhunt.tensorflow.program import Instruction

# These make a NaN or Inf in TensorFlow's kernel that XLA does not make.
_GENTLER_UNDER_XLA = frozenset({"ReluGrad", "Relu6Grad", "Sum", "Mean", "BiasAddGrad"})
# Where these raise for a bad index or matrix, XLA goes on.
_UNCHECKED_UNDER_XLA = (
    *("Gather", "ResourceGather", "Scatter", "ResourceScatter", "TensorScatter", "UnsortedSegment"),
    *("SparseSoftmaxCrossEntropy", "MatrixInverse", "MatrixSolve", "MatrixTriangularSolve"),
    *("Cholesky", "SelfAdjointEig", "Svd", "FloorDiv", "FloorMod", "Assert", "CheckNumerics"),
)


def run_as_compiled(instruction: Instruction, inputs: list[Tensor]) -> list[Tensor]:
    """Compiling an op takes a tenth of a second, so the plain kernel serves wherever it can."""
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
    if kind in _GENTLER_UNDER_XLA and tensors.is_bad(results[0]):
        return _compiled(instruction, inputs)
    return results


def _compiled(instruction: Instruction, inputs: list[Tensor]) -> list[Tensor]:
    attrs = instruction.definition.attr
    declared = [name for name in instruction.attrs if name in attrs]
    key = tuple((name, attrs[name].SerializeToString()) for name in declared)
    with internals.untaped():
        # A plain call would warn the user of frequent retracing.
        return _one_op_function(instruction.kind, key).get_concrete_function(*inputs)(*inputs)


@functools.lru_cache(maxsize=256)
def _one_op_function(kind: str, attrs: tuple[tuple[str, bytes], ...]) -> Any:
    def one_op(*inputs: Tensor) -> list[Tensor]:
        values = {name: tf.compat.v1.AttrValue.FromString(value) for name, value in attrs}
        return list(internals.add_node(kind, list(inputs), values).outputs)

    return tf.function(one_op, jit_compile=True, autograph=False)
