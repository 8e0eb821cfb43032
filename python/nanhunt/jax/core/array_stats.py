"""Counts the NaN and Inf of arrays, and takes their norms, on the host or on their device."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanhunt.jax.core.arrays import FINITE
from nanhunt.jax.core.devices import has_accelerator
from nanhunt.trace.counts import Counts, count_array
from nanhunt.trace.dtypes import DType

# Up to this size NumPy is faster than a compilation, even for bfloat16.
_SMALL = 1 << 12
_CHUNK = 1 << 18
_SHORT = 16
_ARRAYS: Any = (np.ndarray, np.generic, jax.Array)
_INEXACT = frozenset(jnp.dtype(dtype.value) for dtype in DType if dtype.is_inexact)
_FAST = frozenset(map(np.dtype, ("float32", "float64")))


class ArrayStats(NamedTuple):
    counts: Counts
    # A scalar's value, or an array's L2 norm.
    value_or_norm: float
    # Valid only for an array that `is_short`.
    mean: float | None = None


def is_short(shape: Sequence[int]) -> bool:
    """Whether the shape is that of one number, or of one for each device or micro-batch."""
    if len(shape) != 1:
        return math.prod(shape) == 1
    return 0 < shape[0] <= _SHORT


def is_counter(leaf: Any) -> bool:
    is_whole = getattr(getattr(leaf, "dtype", None), "kind", None) in ("i", "u")
    return type(leaf) is int or (is_whole and isinstance(leaf, _ARRAYS) and is_short(leaf.shape))


def is_inexact(leaf: Any) -> bool:
    is_array = isinstance(leaf, _ARRAYS) and not isinstance(leaf, jax.Ref)
    return leaf.dtype in _INEXACT if is_array else isinstance(leaf, float)


def measure(leaf: Any) -> ArrayStats:
    data = np.asarray(leaf)
    mean = None
    if data.size <= _SHORT and data.dtype.kind != "c" and is_short(data.shape):
        mean = sum(data.ravel().tolist()) / data.size
        if not data.ndim and math.isfinite(mean):
            return ArrayStats(FINITE, mean, mean)
    if data.dtype in _FAST and math.isfinite(size := math.sqrt(np.vdot(data, data))):
        return ArrayStats(FINITE, size, mean)
    wide, flat = np.complex128 if data.dtype.kind == "c" else np.float64, data.reshape(-1)
    with np.errstate(all="ignore"):
        if not data.ndim:
            return ArrayStats(count_array(flat.astype(wide)), float(data.astype(wide).real), mean)
        chunks = (flat[at : at + _CHUNK].astype(wide) for at in range(0, flat.size, _CHUNK))
        size = math.sqrt(sum(np.vdot(chunk, chunk).real for chunk in chunks))
    return ArrayStats(FINITE if math.isfinite(size) else count_array(data), size, mean)


@jax.jit
def _measure_on_device(leaves: list[Any]) -> Any:
    rows = []
    for leaf in leaves:
        x = jnp.abs(leaf) if jnp.iscomplexobj(leaf) else leaf
        x = x.astype(float)
        counts = (jnp.sum(bad, dtype=float) for bad in (x != x, x == jnp.inf, x == -jnp.inf))
        size = jnp.sqrt(jnp.sum(x * x)) if x.ndim else x
        rows.append(jnp.stack([*counts, size, jnp.mean(x) if is_short(x.shape) else size]))
    return jnp.stack(rows)


class AsyncStats:
    """The stats of many arrays. Those on a device take one call, which only `values` awaits."""

    def __init__(self, leaves: Mapping[int, Any]) -> None:
        self._found: dict[int, ArrayStats] = {}
        self._pending: list[tuple[list[int], Any]] = []
        # A device reports the step's error to whoever first reads a result, so `values` raises it.
        self._error: Exception | None = None
        try:
            with jax.transfer_guard("allow"):
                self._start(leaves)
        except jax.errors.JaxRuntimeError as error:
            self._error = error

    def _start(self, leaves: Mapping[int, Any]) -> None:
        by_devices, is_remote = defaultdict(list), has_accelerator()
        is_spread = is_remote or jax.device_count() > 1
        for at, leaf in leaves.items():
            is_plain = not is_spread and getattr(leaf, "dtype", None) in _FAST
            if is_plain or not (isinstance(leaf, jax.Array) and (is_remote or leaf.size > _SMALL)):
                self._found[at] = measure(leaf)
            else:
                by_devices[frozenset(leaf.sharding.device_set)].append(at)
        for group in by_devices.values():
            with jax.debug_nans(False), jax.debug_infs(False):
                self._pending.append((group, _measure_on_device([leaves[at] for at in group])))

    def ready(self) -> bool:
        return not has_accelerator() or all(table.is_ready() for _, table in self._pending)

    @cached_property
    def values(self) -> dict[int, ArrayStats]:
        if self._error is not None:
            raise self._error
        for group, table in self._pending:
            with jax.transfer_guard("allow"):
                rows = zip(group, np.asarray(table).tolist(), strict=True)
            self._found.update((at, ArrayStats(Counts(*map(int, x[:3])), *x[3:])) for at, x in rows)
        return self._found
