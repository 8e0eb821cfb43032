"""Compares a replayed tensor with the framework's own."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Relative to an element's size plus the median size in its tensor, since terms may have cancelled.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
SMALLEST_SCALE = 0.1
# How many times the framework's own rounding error the replay's may be.
ERROR_RATIO = 4
# The most serious first. "class": one side is finite. "non-finite": NaN and ±Inf are swapped.
KINDS = ("shape", "class", "non-finite", "value")


class Difference(NamedTuple):
    kind: str
    detail: str
    # The elements that differ.
    got: np.ndarray = np.empty(0)
    want: np.ndarray = np.empty(0)


def tolerance_of(*dtypes: str) -> float:
    """The tolerance of the narrowest of the types."""
    real_types = (dtype.replace("complex64", "float32") for dtype in dtypes)
    return max(TOLERANCES.get(dtype, TOLERANCES["float64"]) for dtype in real_types)


def classes(array: np.ndarray) -> np.ndarray:
    """Complex arithmetic does not define which part is NaN or Inf, so it has two classes."""
    if array.dtype.kind == "c":
        return ~np.isfinite(array)
    return np.select([np.isnan(array), array == np.inf, array == -np.inf], [1, 2, 3], 0)


def _describe(kind: str, differs: np.ndarray, got: np.ndarray, want: np.ndarray) -> Difference:
    first = np.flatnonzero(differs)[0]
    share = f"{np.count_nonzero(differs)} of {differs.size}"
    detail = f"{share}; element {first} is {got.flat[first]}, not {want.flat[first]}"
    return Difference(kind, detail, got[differs], want[differs])


def _slack(want: np.ndarray, tolerance: float) -> np.ndarray:
    sizes = np.abs(want)
    return tolerance * (sizes + max(np.median(sizes[np.isfinite(sizes)]), SMALLEST_SCALE))


def _is_rounding(got: np.ndarray, want: np.ndarray, precise: np.ndarray, slack: np.ndarray):
    """Where the replay is about as near to the float64 result as the framework is."""
    own_errors = np.abs(want - precise)
    own_error = own_errors[np.isfinite(own_errors)].max(initial=0)
    return np.abs(got - precise) <= ERROR_RATIO * own_error + slack


@np.errstate(all="ignore")
def compare(
    got: np.ndarray,
    want: np.ndarray,
    tolerance: float,
    precise: Callable[[], np.ndarray | None] = lambda: None,
) -> Difference | None:
    if got.shape != want.shape:
        return Difference("shape", f"{got.shape}, not {want.shape}")
    if want.dtype.kind not in "fc":
        return _describe("value", got != want, got, want) if (got != want).any() else None
    differs = classes(got) != classes(want)
    if differs.any():
        same_are_finite = np.array_equal(np.isfinite(got), np.isfinite(want))
        return _describe("non-finite" if same_are_finite else "class", differs, got, want)
    if not np.isfinite(want).any():
        return None
    wide_got, wide_want = (x.astype(np.result_type(x, np.float64)) for x in (got, want))
    slack = _slack(wide_want, tolerance)
    differs = np.isfinite(want) & (np.abs(wide_got - wide_want) > slack)
    if differs.any() and (exact := precise()) is not None and exact.shape == want.shape:
        differs &= ~_is_rounding(wide_got, wide_want, exact, slack)
    return _describe("value", differs, got, want) if differs.any() else None
