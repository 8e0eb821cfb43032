"""What the recorder reads from eager tensors and resource handles."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.core import devices
from nanhunt.tensorflow.internals import Tensor
from nanhunt.trace.counts import Counts, count_array
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Shape

DTYPES = {tf.as_dtype(dtype.value).as_datatype_enum: dtype for dtype in DType}
INEXACT = frozenset(number for number, dtype in DTYPES.items() if dtype.is_inexact)
RESOURCE = tf.resource.as_datatype_enum
VARIANT = tf.variant.as_datatype_enum

_VARIABLE_HANDLE = re.compile(r'name="(.*?)".*type="tensorflow::Var".*DType enum: (\d+)', re.DOTALL)


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape


def type_of(tensor: Tensor) -> TensorType | None:
    """None for strings, resources and the other types that a trace cannot hold."""
    dtype = DTYPES.get(internals.type_number(tensor))
    return None if dtype is None else TensorType(dtype, internals.shape_of(tensor))


def bytes_of(tensor: Tensor) -> int:
    return math.prod(internals.shape_of(tensor) or ()) * tensor.dtype.size


def array_of(tensor: Tensor) -> NDArray[Any]:
    return np.asarray(internals.host_array(tensor))


def count(tensor: Tensor) -> Counts | None:
    return count_array(array_of(tensor)) if is_inexact(tensor) else None


def is_inexact(tensor: Tensor) -> bool:
    return internals.type_number(tensor) in INEXACT


def is_bad(tensor: Tensor) -> bool:
    counts = count(tensor)
    return counts is not None and counts.bad


def has_nan(tensor: Tensor) -> bool:
    counts = count(tensor)
    return counts is not None and counts.nan > 0


class VariableKey(NamedTuple):
    """Identifies a variable. All its handles have the same key."""

    name: str
    type_number: int


# The variables that a tape has differentiated. `trainable` is no guide, since it is the default.
trained: set[VariableKey] = set()


def variable_key(handle: Tensor) -> VariableKey | None:
    """None for any tensor but the handle of a variable."""
    if internals.type_number(handle) != RESOURCE:
        return None
    match = _VARIABLE_HANDLE.search(internals.describe_handle(handle))
    return None if match is None else VariableKey(match[1], int(match[2]))


def read_variable(handle: Tensor, key: VariableKey) -> Tensor | None:
    """None before the first assignment. TensorFlow copies the memory only when it is written."""
    try:
        (value,) = internals.run_op("ReadVariableOp", [handle], ("dtype", key.type_number), 1)
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        return None
    if internals.shape_of(value) != (0,):
        return value
    # Some releases answer with an empty vector instead of raising.
    (is_assigned,) = internals.run_op("VarIsInitializedOp", [handle], (), 1)
    return value if array_of(is_assigned) else None


def write_variable(handle: Tensor, value: Tensor) -> None:
    attrs = ("dtype", internals.type_number(value), "validate_shape", False)
    if devices.type_of(value) == "CPU" != devices.type_of(handle):
        # Assign a copy, or `value` itself would keep a mirror on the variable's device.
        value = devices.on_host(value)
    internals.run_op("AssignVariableOp", [handle, value], attrs, 0)


def scratch_variable(key: VariableKey, value: Tensor | None, device: str | None) -> Tensor:
    """The handle of a new variable, which lives as long as the handle does."""
    attrs = ("dtype", key.type_number, "shape", None, "shared_name", internals.anonymous_name())
    with tf.device(device) if device else contextlib.nullcontext():
        (handle,) = internals.run_op("VarHandleOp", [], attrs, 1)
    if value is not None:
        write_variable(handle, value)
    return handle


def is_composite(value: Any) -> bool:
    return isinstance(value, tf.SparseTensor | tf.RaggedTensor)


def named_leaves(
    name: str, value: Any, splits_composites: bool = True
) -> Iterator[tuple[str, Any]]:
    """The tensors, variables, sparse gradients and arrays in lists, dicts and composite tensors."""
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, list | tuple):
        parts = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif isinstance(value, tf.distribute.DistributedValues) and not isinstance(value, tf.Variable):
        parts = list(enumerate(value.values))
    elif is_composite(value) and splits_composites:
        parts = list(enumerate(tf.nest.flatten(value, expand_composites=True)))
    else:
        if isinstance(value, float | np.ndarray | np.generic | tf.IndexedSlices) or tf.is_tensor(
            value
        ):
            yield name, value
        return
    for key, part in parts:
        yield from named_leaves(f"{name}.{key}" if name else str(key), part, splits_composites)
