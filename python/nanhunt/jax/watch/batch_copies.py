"""Copies the NumPy batches of watched steps, for a re-run."""

from typing import Any

import numpy as np

# A larger NumPy batch is copied only if the program has been seen to write to one.
_ALWAYS_COPIED_BYTES = 1 << 15
_ALWAYS_COPIED_STEPS = 3
_SAMPLES = 16


class BatchCopier:
    """Copies NumPy arrays, since a loader may fill the same buffer again."""

    def __init__(self) -> None:
        self._fingerprints: list[tuple[Any, bytes]] = []
        self._steps = 0
        self._are_reused = False

    def kept(self, leaves: dict[int, Any]) -> dict[int, Any]:
        for array, seen in self._fingerprints:
            self._are_reused |= _fingerprint(array) != seen
        self._fingerprints.clear()
        self._steps += 1
        for at, leaf in leaves.items():
            if not isinstance(leaf, np.ndarray):
                continue
            is_large = leaf.nbytes > _ALWAYS_COPIED_BYTES
            if is_large and not self._are_reused:
                self._fingerprints.append((leaf, _fingerprint(leaf)))
            if not is_large or self._are_reused or self._steps <= _ALWAYS_COPIED_STEPS:
                leaves[at] = leaf.copy()
        return leaves


def _fingerprint(array: Any) -> bytes:
    return array.flat[:: array.size // _SAMPLES + 1].tobytes()
