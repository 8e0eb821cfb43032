"""Finds the batch among a step's leaves."""

from typing import NamedTuple

import numpy as np

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.builder import Builder
from nanhunt.tensorflow.step import Step
from nanhunt.tensorflow.values import Value


class BatchTensor(NamedTuple):
    name: str
    value: Value
    axis: int = 0


def find_batch(step: Step, builder: Builder) -> dict[int, BatchTensor]:
    """By the identities of the tensors. What was named is taken, and the rest is a guess."""
    named = _named(step, builder)
    if named:
        # The step may have sliced or cast an array with NumPy before TensorFlow saw it.
        candidates = [key for key in builder.leaves if key in step.converted and key not in named]
        if not any(isinstance(value, np.ndarray) for _, value, _ in step.batch):
            candidates = []
    else:
        candidates = [key for key in builder.argument_names if key in builder.leaves]
        captures_may_be_batch = not candidates
        candidates += [
            key
            for key in builder.leaves
            if key not in builder.argument_names
            and (captures_may_be_batch or key not in builder.captures)
        ]
    candidates = [key for key in candidates if key not in step.not_batch]
    known = [entry.value.shape[entry.axis] for entry in named.values() if entry.value.shape]
    shapes = [builder.leaves[key].shape for key in candidates]
    size = next(iter(known + [shape[0] for shape in shapes if shape]), None)
    for key in candidates:
        value = builder.leaves[key]
        if value.shape[:1] == (size,) or (key in builder.argument_names and value.is_bad):
            name = builder.argument_names.get(key) or step.tensor_names.get(key, "batch")
            named[key] = BatchTensor(name, value)
    return named


def _named(step: Step, builder: Builder) -> dict[int, BatchTensor]:
    found = {}
    for name, tensor, axis in step.batch:
        if isinstance(tensor, np.ndarray):
            keys = [key for key, array in step.converted.items() if array == id(tensor)]
        else:
            keys = [internals.identity_of(tensor)]
            if builder.value_of(tensor) is not None and keys[0] not in builder.leaves:
                step.note(f"The input {name} was computed in the step, so it is not the batch.")
        for key in keys:
            if key in builder.leaves:
                value = builder.leaves[key]
                found[key] = BatchTensor(name, value, axis if axis < len(value.shape) else 0)
    return found
