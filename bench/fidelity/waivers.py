"""The differences that `replay` does not report and that are accepted, each with its reason.

A waiver covers only what its reason explains, so that a new fault in the same entry still fails.
"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from compare import Difference

# Takes the replay's and the framework's differing elements, and the floats that the case read.
Condition = Callable[[np.ndarray, np.ndarray, np.ndarray], bool]

_FLOAT32 = np.finfo(np.float32)
_WIDE_RANGE = ("float32", "bfloat16")


class Reason(NamedTuple):
    text: str
    holds: Condition
    kind: str = "value"


class Waiver(NamedTuple):
    # A pattern for the names of entries.
    entries: str
    # A pattern for the name of the result, such as "gradient0".
    result: str
    # The most elements of that result that may differ.
    elements: int
    reason: Reason
    dtypes: tuple[str, ...] = ("float32",)
    # Kernels differ by machine. The waiver applies only where `machine_traits` has all of these.
    only_with: tuple[str, ...] = ()

    def is_for(self, entry: str) -> bool:
        return fnmatchcase(entry, self.entries)

    def covers(self, dtype: str, result: str, difference: Difference, inputs: np.ndarray) -> bool:
        return (
            dtype in self.dtypes
            and fnmatchcase(result, self.result)
            and difference.kind == self.reason.kind
            and difference.got.size <= self.elements
            and bool(self.reason.holds(difference.got, difference.want, inputs))
        )


def _largest(inputs: np.ndarray) -> float:
    return np.abs(inputs[np.isfinite(inputs)]).max(initial=0)


def _is_rounding_of_largest(got: np.ndarray, want: np.ndarray, inputs: np.ndarray) -> bool:
    """Whether the error is within 16 float32 roundings of the largest input."""
    errors = np.abs(got.astype(np.float64) - want)
    return errors.max() <= 16 * float(_FLOAT32.eps) * _largest(inputs)


CANCELLATION = Reason(
    "Terms near overflow cancel, and the order of the sum decides what is left of the small ones.",
    _is_rounding_of_largest,
)
CONDITIONING = Reason(
    "A factorisation is exact only relative to the largest entry of its matrix.",
    _is_rounding_of_largest,
)
SMALL_GAPS = Reason(
    "Beside a large eigenvalue, the vectors of the small ones lose digits, and so do gradients.",
    lambda got, want, inputs: _largest(inputs) > 10 and np.allclose(got, want, 0.02, 0.02),
)
KEPT_DENORMAL = Reason(
    "XLA flushes denormals to 0 elsewhere, but not in this kernel.",
    lambda got, want, inputs: ((inputs != 0) & (np.abs(inputs) < _FLOAT32.tiny)).any(),
)
TIE_WITH_PADDING = Reason(
    "In the forward derivative of a pooling, an infinite cell ties with the padding, whose tangent "
    "is 0.",
    lambda got, want, inputs: np.isinf(inputs).any() and (want == 0).all(),
)
OVERFLOW_BESIDE_INF = Reason(
    "A product that overflows beside an infinity of the other sign gives NaN or that infinity, by "
    "the order of the sum. Two such elements can swap and leave the counts as they were.",
    lambda got, want, inputs: np.isinf(inputs).any() and _largest(inputs) ** 2 > _FLOAT32.max,
    kind="non-finite",
)
CELLS_BEFORE_NAN = Reason(
    "In channels that do not fill a vector, Eigen's max pool forgets the cells before a NaN. The "
    "replay takes the maximum of all other cells.",
    lambda got, want, inputs: np.isnan(inputs).any() and (got > want).all(),
)
# The gradient of such a window moves to another cell, and keeps its sum.
MOVED_GRADIENT = CELLS_BEFORE_NAN._replace(
    holds=lambda got, want, inputs: np.isnan(inputs).any() and abs(got.sum() - want.sum()) < 0.02
)

WAIVERS = {
    "torch": [
        Waiver("_batch_norm_with_update", "gradient0", 2, CANCELLATION),
        Waiver("nn.functional.interpolate.area", "result0", 2, CANCELLATION),
        Waiver("special.erfcx", "gradient0", 2, CANCELLATION),
        Waiver("linalg.eigvalsh", "result0", 4, CONDITIONING),
        Waiver("ormqr", "*", 25, CANCELLATION, only_with=("GenuineIntel",)),
        Waiver("linalg.svd", "*", 25, CONDITIONING, only_with=("GenuineIntel",)),
    ],
    "jax": [
        Waiver("cumsum/*", "result0", 2, CANCELLATION),
        Waiver("reduce_window_add/*", "result0", 2, CANCELLATION),
        Waiver("atan2/*", "result0", 2, KEPT_DENORMAL, ("bfloat16",)),
        Waiver("select_and_gather_add/*", "result0", 2, TIE_WITH_PADDING),
    ],
    "tensorflow": [
        Waiver("rfft", "result1", 8, CANCELLATION),
        Waiver("eigh", "result1", 8, SMALL_GAPS),
        Waiver("eigh", "gradient0", 16, SMALL_GAPS),
        Waiver(
            "grouped_conv", "result0", 2, OVERFLOW_BESIDE_INF, _WIDE_RANGE, ("Eigen", "avx512f")
        ),
        Waiver("pool3d", "result0", 2, CELLS_BEFORE_NAN, _WIDE_RANGE, ("Eigen",)),
        Waiver("pool3d", "gradient0", 2, MOVED_GRADIENT, _WIDE_RANGE, ("Eigen",)),
    ],
}


def machine_traits(kernels: str) -> set[str]:
    """The processor's maker and flags, and the name of the framework's set of kernels."""
    return {kernels, *Path("/proc/cpuinfo").read_text().split()}


def waivers_on(suite: str, traits: set[str]) -> list[Waiver]:
    return [waiver for waiver in WAIVERS[suite] if traits.issuperset(waiver.only_with)]
