"""The inputs that are saved to run a watched step again. `snapshots.py` saves the state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nanhunt.catch.adapter import StepCall
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.core import devices, tensors
from nanhunt.tensorflow.core.traits import FirstRun
from nanhunt.tensorflow.watch.snapshots import Snapshot


@dataclass
class SavedStep:
    """A step's call, and what it took from outside while it first ran."""

    call: StepCall
    snapshot: Snapshot
    # The small variables that the program changed just before it.
    changed: Snapshot = field(default_factory=Snapshot)
    external_results: list[Any] = field(default_factory=list)
    # The dataset elements among `external_results`.
    elements: list[Any] = field(default_factory=list)
    calls: list[FirstRun] = field(default_factory=list)
    # If the step was stopped before its update: how many eager writes a re-run may make.
    writes: int | None = None
    # Whether it did nothing but run sessions, so that its Python need not run again.
    only_runs_sessions: bool = False
    error: BaseException | None = None
    learning_rate: float | None = None

    @property
    def has_all_elements(self) -> bool:
        return all(each.elements or not each.consumes_input for each in self.calls)

    def element_bytes(self) -> int:
        """The size of the elements that the step read from iterators, except for a session's."""
        ahead = [element for each in self.calls for element in each.elements.values()]
        return _bytes_in([self.elements, ahead])

    def move_batch_to_host(self, following: StepCall) -> None:
        """Moves the arguments to host memory, except for those that the next call takes too."""
        given, call = set(map(id, leaves_of(following))), self.call

        def moved(leaf: Any) -> Any:
            is_numeric = isinstance(leaf, internals.EagerTensor) and tensors.type_of(leaf)
            return devices.on_host(leaf) if is_numeric and id(leaf) not in given else leaf

        call.args, call.kwargs = _mapped(moved, call.args), _mapped(moved, call.kwargs)


def copy_of(call: StepCall) -> StepCall:
    """Copies the call's NumPy arrays, which a loader may reuse. Tensors are immutable."""
    args, kwargs = _mapped(_copied, (call.args, dict(call.kwargs)))
    return StepCall(call.function, args, kwargs)


def leaves_of(call: StepCall) -> list[Any]:
    return [leaf for _, leaf in tensors.named_leaves("", (call.args, call.kwargs))]


def bytes_in(call: StepCall) -> int:
    return _bytes_in((call.args, call.kwargs))


def _bytes_in(value: Any) -> int:
    return sum(
        tensors.bytes_of(x) if isinstance(x, internals.EagerTensor) else getattr(x, "nbytes", 0)
        for _, x in tensors.named_leaves("", value)
    )


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)
