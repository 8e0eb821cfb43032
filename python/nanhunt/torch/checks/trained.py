"""Tells a new model, as in the next fold or trial, from one that has been trained before."""

import weakref
from collections.abc import Sequence, Set
from typing import Any

from nanhunt.torch.core.model_state import optimized_by


class TrainedParameters:
    """It keeps ids, since a weak reference would make `swap_tensors` refuse a parameter."""

    def __init__(self) -> None:
        self._ids: set[int] = set()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, optimizer: Any, parameters: Sequence[Any], in_reach: Set[int]) -> bool:
        """Says whether all are new. `in_reach` has the ids of the parameters the step can reach."""
        if id(parameters[0]) in self._ids:
            return False
        # Forget the ids of freed parameters, since Python reuses them.
        held = (id(x) for each in self._optimizers.values() for x in optimized_by(each))
        self._ids &= {*in_reach, *held}
        is_new = self._ids.isdisjoint(map(id, parameters))
        self._ids.update(map(id, parameters))
        self._optimizers[id(optimizer)] = optimizer
        return is_new
