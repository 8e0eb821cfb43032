"""The silent differences that are accepted, each with its reason. The page lists them."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from suite import Outcome, Result


class Tolerance(NamedTuple):
    suite: str
    # Patterns for the names of entries, separated by spaces.
    entries: str
    reason: str
    kinds: tuple[str, ...] = ("value",)
    special_only: bool = True

    def covers(self, suite: str, entry: str, result: Result) -> bool:
        if suite != self.suite or result.kind not in self.kinds:
            return False
        if self.special_only and not result.special:
            return False
        return any(fnmatchcase(entry, pattern) for pattern in self.entries.split())


_CANCELLATION = (
    "Terms near overflow cancel, and the order of the sum decides what is left of the small ones."
)
_CONDITIONING = (
    "A factorisation is exact only relative to the largest entry, and to the gaps between its "
    "eigenvalues."
)

TOLERANCES = [
    Tolerance(
        "torch",
        "_batch_norm_with_update nn.functional.interpolate.area ormqr special.erfcx",
        _CANCELLATION,
    ),
    Tolerance("torch", "linalg.eigvalsh linalg.svd", _CONDITIONING),
    Tolerance("jax", "cumsum/* reduce_window_add/*", _CANCELLATION),
    Tolerance("jax", "cholesky/*200_200* eigh/*50_50*", _CONDITIONING, special_only=False),
    Tolerance(
        "jax", "atan2/*bfloat16*", "XLA flushes denormals elsewhere, but not in this kernel."
    ),
    Tolerance(
        "jax",
        "select_and_gather_add/*",
        "In the forward derivative of a pooling, a cell that holds an infinity ties with padding.",
    ),
    Tolerance("tensorflow", "rfft", _CANCELLATION),
    Tolerance("tensorflow", "eigh", _CONDITIONING),
    Tolerance(
        "tensorflow",
        "grouped_conv",
        "A product that overflows beside an infinity of the other sign gives NaN or that infinity, "
        "by the order of the sum. Two such elements can swap and leave the counts as they were.",
        kinds=("non-finite",),
    ),
    Tolerance(
        "tensorflow",
        "pool3d",
        "On some processors, in channels that do not fill a vector, the kernel forgets the cells "
        "before a NaN. The replay takes the maximum of all other cells.",
    ),
]


def tolerance_for(suite: str, entry: str, result: Result) -> Tolerance | None:
    if result.outcome is not Outcome.SILENT:
        return None
    return next((each for each in TOLERANCES if each.covers(suite, entry, result)), None)


def is_failure(suite: str, entry: str, result: Result) -> bool:
    if result.outcome is Outcome.SILENT:
        return tolerance_for(suite, entry, result) is None
    return result.outcome is Outcome.ERROR
