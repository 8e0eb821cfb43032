"""Finds the batch among a step's leaves."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.builder import Builder
from nanhunt.tensorflow.capture.recorded_step import RecordedStep
from nanhunt.tensorflow.core.values import Buffer, RecordedOp, Value


class BatchTensor(NamedTuple):
    name: str
    value: Value
    axis: int = 0
    is_guess: bool = False


def find_batch(step: RecordedStep, builder: Builder) -> dict[int, BatchTensor]:
    """The batch's tensors by identity: those that the user named, and guesses for the rest."""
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
    sizes = known or [shape[0] for shape in shapes if shape]
    size, replicas = next(iter(sizes), None), _replicas_of(builder.ops)
    for key in candidates:
        value = builder.leaves[key]
        # The last batch may not split evenly.
        is_share = bool(not known and value.shape and replicas.get(value.buffer))
        is_argument = key in builder.argument_names and (value.is_bad or is_share)
        if value.shape[:1] == (size,) or is_argument or key in builder.elements:
            name = builder.argument_names.get(key) or step.tensor_names.get(key, "batch")
            named[key] = BatchTensor(name, value, is_guess=True)
    return named


def _replicas_of(ops: Sequence[RecordedOp]) -> dict[Buffer, int | None]:
    """For each leaf that a replica reads: that replica, or None if several read it."""
    found: dict[Buffer, int | None] = {}
    for op in ops:
        replica = op.context.replica
        for value in op.operands if replica is not None else ():
            if value.buffer.producer is None:
                found[value.buffer] = (
                    replica if found.get(value.buffer, replica) == replica else None
                )
    return found


def shares_of(batch: Sequence[Value], ops: Sequence[RecordedOp]) -> list[list[Value]]:
    """For each tensor of a batch that was split by rows, the replicas' shares in their order."""
    replicas, held = _replicas_of(ops), defaultdict(list)
    for value in batch:
        if (replica := replicas.get(value.buffer)) is not None and value.shape:
            held[replica].append(value)
    if sorted(held) != list(range(len(held))) or len(set(map(len, held.values()))) != 1:
        return []
    groups = zip(*(held[replica] for replica in sorted(held)), strict=True)
    return [list(x) for x in groups if len({(y.buffer.dtype, y.shape[1:]) for y in x}) == 1]


def _named(step: RecordedStep, builder: Builder) -> dict[int, BatchTensor]:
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
