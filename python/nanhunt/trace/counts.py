"""How many elements of a tensor are NaN or infinite."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanhunt.trace.dtypes import DType, decode

_CHUNK_ELEMENTS = 1 << 18


class Counts(NamedTuple):
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    # The largest finite magnitude.
    max_abs: float | None = None

    @property
    def inf(self) -> int:
        return self.posinf + self.neginf

    @property
    def bad(self) -> bool:
        return self.nan + self.inf > 0

    def json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


def count_array(array: NDArray[Any]) -> Counts:
    """Takes float and complex arrays, also of the narrow types that `ml_dtypes` adds to NumPy."""
    if array.size > 1 << 20:
        # Counting needs several times the array's memory, so a large array is counted in halves.
        longest = array.shape.index(max(array.shape))
        one, other = map(count_array, np.array_split(array, 2, longest))
        nan, posinf, neginf = (x + y for x, y in zip(one[:3], other[:3], strict=True))
        return Counts(nan, posinf, neginf, max(one.max_abs or 0.0, other.max_abs or 0.0))
    if array.dtype.kind == "c":
        first_infinite = np.where(np.isinf(array.real), array.real, array.imag)
        with np.errstate(all="ignore"):
            sizes = np.maximum(np.abs(array.real), np.abs(array.imag))
        array = np.where(np.isnan(array), np.nan, np.where(np.isinf(array), first_infinite, sizes))
    elif array.dtype.itemsize < 4:
        array = array.astype(np.float32)
    low, high = float(array.min(initial=0)), float(array.max(initial=0))
    if -np.inf < low <= high < np.inf:
        return Counts(max_abs=max(high, abs(low)))
    bad = (np.isnan(array), array == np.inf, array == -np.inf)
    nan, posinf, neginf = (int(np.count_nonzero(mask)) for mask in bad)
    return Counts(nan, posinf, neginf, float(np.abs(array[np.isfinite(array)]).max(initial=0)))


@np.errstate(all="ignore")
def measure_bytes(data: NDArray[np.uint8], dtype: DType) -> tuple[Counts, float]:
    """The counts of an inexact tensor, and the norm of its finite elements."""
    nan = posinf = neginf = 0
    largest = norm = 0.0
    for _, chunk in _chunks(data, dtype):
        counts = count_array(chunk)
        nan, posinf, neginf = nan + counts.nan, posinf + counts.posinf, neginf + counts.neginf
        if counts.max_abs:
            largest = max(largest, counts.max_abs)
            finite = chunk[np.isfinite(chunk)] if counts.bad else chunk
            # Scaled, since the squares of weights that have diverged overflow.
            scaled = finite.astype(dtype.compute_type.value, copy=False) / counts.max_abs
            norm = math.hypot(norm, counts.max_abs * math.sqrt(np.vdot(scaled, scaled).real))
    return Counts(nan, posinf, neginf, largest), norm


def first_bad_element(data: NDArray[np.uint8], dtype: DType, is_nan: bool) -> int:
    """The position of the first NaN if `is_nan`, or else of the first Inf. 0 if there is none."""
    for start, chunk in _chunks(data, dtype):
        if (found := np.isnan(chunk) if is_nan else np.isinf(chunk)).any():
            return start + int(found.argmax())
    return 0


def _chunks(data: NDArray[np.uint8], dtype: DType) -> Iterator[tuple[int, NDArray[Any]]]:
    step = _CHUNK_ELEMENTS * dtype.itemsize
    for start in range(0, data.size, step):
        yield start // dtype.itemsize, decode(data[start : start + step], dtype)
