"""TensorFlow ships no database of op inputs, so this takes the cases of the lowerings' tests."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[2] / "tests" / "tensorflow"))

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.test_util import IsMklEnabled

from nanhunt.tensorflow.lowering.registry import RULES
from special_values import Injector
from suite import Batch, Case, seed_of
from tensorflow_cases import RAW
from tensorflow_op_cases import FORWARD_ONLY, ORDINARY, SPECIAL

VERSION = tf.__version__
# TensorFlow chooses by processor, unless TF_ENABLE_ONEDNN_OPTS is set.
KERNELS = "oneDNN" if IsMklEnabled() else "Eigen"
DTYPES = ("float32", "float16", "bfloat16")
# The recorder cannot run these one by one on a CPU, so their lowerings go untested.
_WITHOUT_CPU_KERNEL = {"CTCLossV2", *(f"Segment{name}V2" for name in ("Sum", "Prod", "Max", "Min"))}
# These stand for ops on tensor lists, whose names a trace shows.
REQUIRED_OPS = frozenset(RULES) - _WITHOUT_CPU_KERNEL - {"JoinRows", "SplitRows"}

_WITHOUT_GRADIENTS = FORWARD_ONLY | RAW
_CASES = SPECIAL | ORDINARY | _WITHOUT_GRADIENTS


def entries(samples: int) -> list[str]:
    return list(_CASES)


def to_array(tensor: tf.Tensor) -> np.ndarray:
    return tensor.numpy().astype(np.float32) if tensor.dtype == tf.bfloat16 else np.asarray(tensor)


def _incoming_gradient(result: tf.Tensor, injector: Injector | None) -> tf.Tensor:
    # Sixteenths are exact in every type, so float64 gets the same ones.
    values = np.random.default_rng(0).integers(-32, 33, result.shape) / 16
    values = np.asarray(values, result.dtype.as_numpy_dtype)
    return tf.constant(values if injector is None else injector.spoiled(values))


def _compute(entry: str, spoiled_round: int | None, arguments: list[Any]) -> dict[str, tf.Tensor]:
    function = _CASES[entry][0]
    with tf.GradientTape() as tape:
        if entry not in _WITHOUT_GRADIENTS:
            tape.watch(arguments)
        results = tf.nest.flatten(function(*arguments))
    named = {f"result{number}": result for number, result in enumerate(results)}
    roots = [result for result in results if result.dtype.is_floating or result.dtype.is_complex]
    if entry in _WITHOUT_GRADIENTS or not roots or not arguments:
        return named
    injector = None if spoiled_round is None else Injector(spoiled_round, seed_of(entry))
    incoming = [_incoming_gradient(root, injector) for root in roots]
    for number, gradient in enumerate(tape.gradient(roots, arguments, incoming)):
        if gradient is not None:
            named[f"gradient{number}"] = tf.convert_to_tensor(gradient)
    return named


def _case(entry: str, dtype: str, round_number: int | None) -> Case:
    random = np.random.default_rng(seed_of(entry, round_number))
    element_type = tf.as_dtype(dtype).as_numpy_dtype
    arrays = [random.normal(size=shape).astype(element_type) for shape in _CASES[entry][1:]]
    label, gradient_round = "ordinary", None
    if round_number is not None:
        injector = Injector(round_number, seed_of(entry))
        arrays, label = [injector.spoiled(array) for array in arrays], f"round {round_number}"
        # Every other pair of rounds spoils the incoming gradient too.
        gradient_round = round_number if round_number % 4 >= 2 else None
    compute: Callable[[Any], Any] = partial(_compute, entry, gradient_round)
    return Case(
        label,
        lambda: [tf.constant(array) for array in arrays],
        compute,
        lambda: compute([tf.constant(array.astype("float64")) for array in arrays]),
    )


def _has_kernels(case: Case) -> bool:
    try:
        case.compute(case.arguments())
    except (tf.errors.OpError, TypeError, ValueError):
        return False
    return True


def batches(entry: str, samples: int) -> Iterator[Batch]:
    takes_floats = len(_CASES[entry]) > 1
    for dtype in DTYPES:
        ordinary = _case(entry, dtype, None)
        if dtype != "float32" and not (takes_floats and _has_kernels(ordinary)):
            continue
        yield Batch(dtype, False, [ordinary])
        if takes_floats:
            yield Batch(dtype, True, [_case(entry, dtype, number) for number in range(samples)])
