"""JAX's arrays as the recorder holds them: in NumPy, with a PRNG key as its integers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nanhunt.jax import internals
from nanhunt.trace.counts import Counts, count_array
from nanhunt.trace.dtypes import DType

Host = NDArray[Any]

FINITE = Counts()
_TRACE_TYPES = {dtype.value: dtype for dtype in DType}


def trace_type(dtype: Any) -> DType | None:
    """None for what a trace cannot hold, such as keys and the tangents of integers."""
    return _TRACE_TYPES.get(str(dtype))


def is_key_type(dtype: Any) -> bool:
    return dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return trace_type(value.dtype) is not None
    return isinstance(value, jax.Array) and not isinstance(value, (jax.core.Tracer, jax.Ref))


def to_host(array: Any) -> Host:
    """May share memory with the array."""
    if isinstance(array, jax.Array) and is_key_type(array.dtype):
        array = jax.random.key_data(array)
    return np.asarray(array)


def host_copy(array: Any) -> Host:
    """A copy in the dtype that JAX would use: without x64, float64 becomes float32."""
    host = to_host(array)
    narrows = not isinstance(array, jax.Array)
    with np.errstate(over="ignore"):
        return host.astype(jax.dtypes.canonicalize_dtype(host.dtype) if narrows else host.dtype)


def to_bytes(data: Host) -> NDArray[np.uint8]:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def is_jax_type(kind: type) -> bool:
    """Called for every leaf at every step, for which `isinstance` is too slow."""
    return hasattr(kind, "is_deleted") and hasattr(kind, "block_until_ready")


def is_deleted(value: Any) -> bool:
    return is_jax_type(type(value)) and value.is_deleted()


class HostCopy:
    """A copy in host memory, which outlives the donation of its array."""

    def __init__(self, array: Any) -> None:
        with jax.transfer_guard("allow"):
            self.data = to_host(array)
        # What comes from an accelerator is a copy already.
        self._shares_memory = any(device.platform == "cpu" for device in array.sharding.device_set)
        self.data = self.data.copy() if self._shares_memory else self.data
        self.nbytes = self.data.nbytes
        self._type = jax.typeof(array)
        self._sharding = array.sharding if array.committed else None

    def restored(self) -> Any:
        """Keeps the weak type and the sharding, or else the step would be compiled again."""
        with jax.transfer_guard("allow"):
            # Each device gets only its shard, since the whole may not fit on one.
            array: Any = self.data.copy() if self._shares_memory else self.data
            if is_key_type(self._type.dtype):
                array = internals.wrap_key(jnp.array(array), self._type.dtype)
            elif self._type.weak_type:
                array = jnp.full(array.shape, array.dtype.type(0).item()).at[...].set(array)
            return jax.device_put(array, self._sharding)


def count(data: Host, dtype: DType | None) -> Counts | None:
    """None for a type that is always finite."""
    return count_array(data) if dtype is not None and dtype.is_inexact else None


def count_each(stacked: Host, dtype: DType | None) -> list[Counts | None]:
    """The counts of each entry along the first axis."""
    if dtype is None or not dtype.is_float:
        return [count(row, dtype) for row in stacked]
    rows = stacked.reshape(len(stacked), -1).astype(dtype.compute_type.value, copy=False)
    sizes = np.abs(rows)
    columns = (
        *(test(rows).sum(axis=1) for test in (np.isnan, np.isposinf, np.isneginf)),
        sizes.max(axis=1, initial=0, where=np.isfinite(sizes)),
    )
    return [Counts(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
