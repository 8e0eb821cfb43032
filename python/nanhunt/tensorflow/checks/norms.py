"""Norms of tensors: the cheap test for NaN and Inf. Only a non-finite norm leads to a count."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.thread_state import internal_ops
from nanhunt.tensorflow.core import devices, tensors
from nanhunt.tensorflow.internals import Tensor
from nanhunt.trace.counts import Counts

# How many elements are converted to float32 at a time.
_CHUNK = 1 << 23


class Measurement(NamedTuple):
    norm: float
    # Set only if the tensor holds NaN or Inf.
    counts: Counts | None = None


def _squares(values: Sequence[Tensor]) -> list[float]:
    """The sum of squares of each tensor. It waits for the device only once."""
    if not devices.has_accelerator() or all(devices.type_of(x) == "CPU" for x in values):
        arrays = map(internals.host_array, values)
        wide = (x if x.itemsize >= 4 else x.astype(np.float32) for x in arrays)
        with np.errstate(all="ignore"):
            return [abs(float(np.vdot(x, x).real)) for x in wide]
    halves = []
    with internal_ops():
        for value in values:
            with tf.device(value.device):
                halves.append(_half_of_squares(value))
        return [2 * half for half in tensors.array_of(tf.stack(halves)).tolist()]


def _half_of_squares(value: Tensor) -> Tensor:
    size = math.prod(internals.shape_of(value))
    if value.dtype != tf.float32 and size > _CHUNK:
        flat = tf.reshape(value, [-1])
        return tf.add_n([_half_of_squares(flat[at : at + _CHUNK]) for at in range(0, size, _CHUNK)])
    return tf.nn.l2_loss(tf.cast(tf.abs(value) if value.dtype.is_complex else value, tf.float32))


def measure(values: Sequence[Tensor]) -> list[Measurement]:
    sums = _squares(values) if values else []
    return [
        Measurement(math.sqrt(total)) if math.isfinite(total) else _measure_exactly(value)
        for value, total in zip(values, sums, strict=True)
    ]


def _measure_exactly(value: Tensor) -> Measurement:
    counts = tensors.count(value)
    if counts is None or counts.bad:
        return Measurement(math.inf, counts)
    # Only the squares overflowed.
    scaled = np.abs(tensors.array_of(value)).astype(np.float64) / (counts.max_abs or 1)
    return Measurement(float(np.linalg.norm(scaled)) * (counts.max_abs or 1))


def has_nonfinite(values: Iterable[Tensor]) -> bool:
    return any(each.counts for each in measure(list(filter(tensors.is_inexact, values))))
