"""Puts NaN, infinities, zeros, denormals and values near overflow among ordinary ones."""

import math

import numpy as np

# The largest value, and the smallest normal one.
_LIMITS = {
    "float64": (1.7976931348623157e308, 2.0**-1022),
    "float32": (3.4028234663852886e38, 2.0**-126),
    "bfloat16": (3.3895313892515355e38, 2.0**-126),
    "float16": (65504.0, 2.0**-14),
}
FLOAT_TYPES = frozenset(_LIMITS)


def special_values(dtype: str) -> np.ndarray:
    largest, smallest = _LIMITS[dtype]
    # These overflow when they are added, squared, and exponentiated.
    near_overflow = [0.9 * largest, 1.5 * math.sqrt(largest), 1.1 * math.log(largest)]
    sizes = [math.inf, 0.0, smallest / 8, *near_overflow]
    return np.array([math.nan, math.nan, *sizes, *(-size for size in sizes)])


class Injector:
    """Even rounds spoil a third of each tensor, with all the values.

    That leaves little of a reduction or a product finite, so odd rounds spoil one element of about
    every other tensor.
    """

    def __init__(self, round_number: int, seed: int) -> None:
        self._is_dense = round_number % 2 == 0
        self._random = np.random.default_rng([round_number, seed])
        self._is_first = True

    def spoil(self, size: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        """Positions in a tensor of that size, and the float64 values to put there."""
        if self._is_dense:
            count = math.ceil(size / 3)
        else:
            count = min(size, int(self._is_first or self._random.random() < 0.5))
        self._is_first = False
        values = np.resize(self._random.permutation(special_values(dtype)), count)
        return self._random.choice(size, count, replace=False), values

    def spoiled(self, array: np.ndarray) -> np.ndarray:
        """A copy, changed if its type is a float."""
        array = np.array(array)
        if array.dtype.name in FLOAT_TYPES:
            positions, values = self.spoil(array.size, array.dtype.name)
            array.flat[positions] = values.astype(array.dtype)
        return array
