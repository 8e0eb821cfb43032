"""Finds the bytes of each leaf that the step read. A trace must not leak any others."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from nanhunt.torch.core.log import OpCall, Ref, Value
from nanhunt.trace.crop import bytes_at
from nanhunt.trace.layout import Layout

Mask = NDArray[np.uint8]
# Views are logged as ops only where a whole storage is read as another type.
_REINTERPRETATIONS = ("aten.view", "aten.view_as_real", "aten.view_as_complex")


class ReadMasks:
    def __init__(self, state: Iterable[Ref], calls: list[OpCall], outputs: Iterable[Ref]) -> None:
        # Leaves that are read in full need no mask.
        self._whole: set[Value] = set()
        self._read: dict[Value, Mask] = {}
        self._written: dict[Value, tuple[Value, Mask]] = {}
        # For each later version of a leaf: that leaf, the version before, and what was written.
        self._versions: dict[Value, tuple[Value, Value, Layout | None]] = {}
        for ref in state:
            self._note(ref)
        for call in calls:
            if call.lowered.name in _REINTERPRETATIONS:
                self._derive(call.results[0].value, call.operands[0].value, None)
                continue
            for ref in call.operands:
                self._note(ref)
            for value, layout, base, _ in call.results:
                if base is not None:
                    self._derive(value, base, layout)
        for ref in outputs:
            self._note(ref)

    def mask(self, value: Value) -> Mask | None:
        """1 for each byte that may be stored, and 0 for the rest. None if all may be stored."""
        leaf = self._leaf_of(value)
        if leaf is None:
            return None
        mask = self._read.get(leaf, _blank(leaf))
        mask = mask if value is leaf else mask.copy()
        while value is not leaf:
            _, value, written = self._versions[value]
            if written is not None:
                bytes_at(mask, written)[...] = 1
        return mask

    def _leaf_of(self, value: Value) -> Value | None:
        leaf = self._versions[value][0] if value in self._versions else value
        is_stored = leaf.producer is None and leaf.contents is not None
        return leaf if is_stored and leaf not in self._whole else None

    def _derive(self, value: Value, base: Value, written: Layout | None) -> None:
        if (leaf := self._leaf_of(base)) is not None:
            self._versions[value] = leaf, base, written
            if written is not None:
                _, mask = self._written.get(leaf, (leaf, _blank(leaf)))
                bytes_at(mask, written)[...] = 1
                self._written[leaf] = value, mask

    def _note(self, ref: Ref) -> None:
        value, layout = ref
        if (leaf := self._leaf_of(value)) is None:
            return
        if value is leaf and layout.is_dense and layout.size == leaf.size:
            self._whole.add(leaf)
            return
        read = bytes_at(self._read.setdefault(leaf, _blank(leaf)), layout)
        latest, written = self._written.get(leaf, (None, read))
        read |= 1 - bytes_at(written, layout) if value is latest else 1


def _blank(leaf: Value) -> Mask:
    return np.zeros(leaf.size * leaf.dtype.itemsize, np.uint8)
