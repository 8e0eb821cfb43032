"""Finds the batch among a step's leaves."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from nanhunt.torch import internals
from nanhunt.torch.capture.attribution import time_first_shapes
from nanhunt.torch.capture.memory import Memory, StorageView
from nanhunt.torch.capture.samples import BatchTensor, with_samples
from nanhunt.torch.capture.state import State
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import Ref, Value
from nanhunt.torch.core.operators import OperatorInfo
from nanhunt.trace.layout import Layout

# The rows that a step gathers from a larger source are stored in place of that source.
_MIN_GATHER_SOURCE_BYTES = 256 << 10
_MAX_ARGUMENTS = 64


class _Candidate(NamedTuple):
    """A tensor that may be a part of the batch."""

    name: str | None
    # Only the key, since most module arguments are activations, which must not be kept alive.
    storage_key: int
    layout: Layout
    axis: int


class Batch:
    """What the user names, or else the step's arguments, or else a guess from module calls."""

    def __init__(self, memory: Memory, state: State, time_first: set[tuple[int, ...]]) -> None:
        # Set for a log of the ops between two steps, which has no batch.
        self.is_absent = False
        self._memory = memory
        self._state = state
        self._named: list[tuple[str, StorageView, int]] = []
        self._arguments: list[_Candidate] = []
        self._idle_arguments: list[_Candidate] = []
        # A watched call's arguments, and rows gathered from a dataset. Their batch axis is not
        # known.
        self._received: list[tuple[str | None, StorageView]] = []
        self._row_numbers: list[torch.Tensor] = []
        self._time_first = time_first

    def name(self, name: str, value: Any, axis: int) -> None:
        for path, tensor in tensors.named_tensors(name, value):
            if tensors.is_storable(tensor):
                self._named.append((path, StorageView.of(tensor), axis))

    def receive(self, name: str | None, tensor: torch.Tensor) -> None:
        # After a graph break, the rest of a compiled function receives the same tensors again.
        if (
            tensors.is_storable(tensor)
            and (name, StorageView.of(tensor)) not in self._received[-_MAX_ARGUMENTS:]
        ):
            self._received.append((name, StorageView.of(tensor)))

    def take_rows(self, info: OperatorInfo, args: Sequence[Any], rows: torch.Tensor) -> bool:
        """Whether a gather fetched the batch from a dataset. Its result is then a leaf."""
        source, index = args[0], row_numbers(info, args)
        if index is None or not (tensors.is_plain(source) and tensors.is_plain(rows)):
            return False
        if source.ndim == 0:
            return False
        slot = self._memory.slot(source.untyped_storage())
        if slot.value is not slot.leaf or 2 * len(index) > len(source) or self._state.holds(source):
            return False
        # A small source counts too if it is gathered by the same index, as labels are.
        if source.nbytes < _MIN_GATHER_SOURCE_BYTES and not any(
            index is x for x in self._row_numbers
        ):
            return False
        self._row_numbers.append(index)
        self.receive(None, rows)
        return True

    def note_call(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: Any, is_outermost: bool
    ) -> None:
        time_first = vars(module).get("batch_first") is False
        if time_first:
            self._time_first.update(time_first_shapes(module, args))
        if not is_outermost:
            return
        for path, tensor in [*tensors.named_tensors("", args), *tensors.named_tensors("", kwargs)]:
            if tensors.is_plain(tensor) and tensor.ndim > 0:
                key = internals.storage_key(tensor.untyped_storage())
                name = None if path[0].isdigit() else path
                axis = 1 if time_first and tensor.ndim == 3 else 0
                # Calls without gradients may be validation, with batches of another size.
                calls = self._arguments if torch.is_grad_enabled() else self._idle_arguments
                calls.append(_Candidate(name, key, tensors.layout_of(tensor), axis))

    def nbytes(self) -> int:
        """An estimate of the batch's size, without the search that `find` makes."""
        layouts = [x.layout for x in self._arguments] or [x.layout for _, x in self._received]
        return sum(layout.size * layout.dtype.itemsize for layout in layouts)

    def find(
        self, state: set[Value], variables: list[tuple[str, Any]], notes: list[str]
    ) -> list[BatchTensor]:
        """`state` has the leaves that cannot be the batch."""
        if self.is_absent:
            return []
        others = (
            Ref(slot.leaf, layout)
            for slot in self._memory.slots.values()
            if slot.leaf is not None and slot.leaf not in state and not slot.leaf.is_random
            for layout in slot.first_layouts
            if layout.dtype is slot.leaf.dtype
        )
        return with_samples(self._known(state, variables, notes), () if self._named else others)

    def _known(
        self, state: set[Value], variables: list[tuple[str, Any]], notes: list[str]
    ) -> list[BatchTensor]:
        if not self._named:
            return self._as_received(state, variables) or list(self._guess(state, variables))
        found = []
        for name, view, axis in self._named:
            ref = self._memory.initial(view)
            if ref is None:
                notes.append(f"The input {name} was computed in the step, so it is not the batch.")
            else:
                found.append(BatchTensor(name, ref, axis))
        return found or list(self._guess(state, variables))

    def _as_received(
        self, state: set[Value], variables: list[tuple[str, Any]]
    ) -> list[BatchTensor]:
        names = _variable_names(variables)
        found = []
        for name, view in self._received:
            key = internals.storage_key(view.storage)
            ref = self._memory.initial(view) if key in self._memory.slots else None
            if ref is not None and ref.value not in state and ref.layout.shape:
                found.append((name or names.get((key, ref.layout), "batch"), ref))
        axes = _batch_axes([ref.layout.shape for _, ref in found], self._time_first)
        return [BatchTensor(*entry, axis) for entry, axis in zip(found, axes, strict=True)]

    def _guess(self, state: set[Value], variables: list[tuple[str, Any]]) -> Iterator[BatchTensor]:
        """The leaves that have the batch size, taken from the first outermost module call."""
        slots = {
            key: slot
            for key, slot in self._memory.slots.items()
            if slot.leaf is not None and slot.leaf not in state and not slot.leaf.is_random
        }
        arguments = self._arguments + self._idle_arguments
        passed = [argument for argument in arguments if argument.storage_key in slots]
        seen = [
            _Candidate(None, key, layout, 0)
            for key, slot in slots.items()
            for layout in slot.first_layouts
            if layout.shape and not slot.is_literal
        ]
        leading_sizes = {argument.layout.shape[0] for argument in seen}
        sizes = [
            argument.layout.shape[argument.axis]
            for argument in arguments
            if argument in passed or argument.layout.shape[argument.axis] in leading_sizes
        ]
        if not sizes and seen:
            sequences = (x.layout.shape for x in seen if x.layout.shape[:2] in self._time_first)
            sizes = [next((shape[1] for shape in sequences), 0) or _commonest_leading_size(seen)]
            seen = [_with_batch_axis(sizes[0], argument) for argument in seen]
        names = _variable_names(variables)
        taken: dict[int, list[_Candidate]] = {}
        # The first view that the step used is the batch as it was received, before any slicing.
        for argument in self._with_passed_axes(seen, passed) + passed:
            _, key, layout, axis = argument
            leaf = slots[key].leaf
            if leaf is None or layout.dtype is not leaf.dtype or layout.shape[axis] != sizes[0]:
                continue
            if any(other.layout.contains(layout) for other in taken.get(key, ())):
                continue
            taken.setdefault(key, []).append(argument)
            name = argument.name or names.get((key, layout), "batch")
            yield BatchTensor(name, Ref(leaf, layout), axis, is_guess=True)

    @staticmethod
    def _with_passed_axes(seen: list[_Candidate], passed: list[_Candidate]) -> list[_Candidate]:
        known = {(argument.storage_key, argument.layout): argument for argument in passed[::-1]}
        return [known.get((argument.storage_key, argument.layout), argument) for argument in seen]


def row_numbers(info: OperatorInfo, args: Sequence[Any]) -> torch.Tensor | None:
    """The index of a gather that picks whole rows by their numbers."""
    if info.base_name == "index_select":
        index = args[2] if args[1] == 0 else None
    else:
        index = args[1][0] if len(args[1]) == 1 else None
    if index is None or index.dtype not in (torch.int64, torch.int32) or index.ndim != 1:
        return None
    return index


def _commonest_leading_size(seen: list[_Candidate]) -> int:
    """The batch size where no module was called. Integers weigh more, since they are no weights."""
    votes: dict[int, float] = {}
    for size, dtype, _ in dict.fromkeys(
        (x.layout.shape[0], x.layout.dtype, x.storage_key) for x in seen
    ):
        votes[size] = votes.get(size, 0) + (1 if dtype.is_inexact else 1.5)
    return max(votes, key=votes.__getitem__)


def _with_batch_axis(size: int, argument: _Candidate) -> _Candidate:
    shape = argument.layout.shape
    is_time_first = len(shape) == 3 and shape[0] != size and shape[1] == size
    return argument._replace(axis=1) if is_time_first else argument


def _batch_axes(shapes: list[tuple[int, ...]], time_first: set[tuple[int, ...]]) -> list[int]:
    """For each shape the axis, 0 or 1, that has the size which all the shapes share."""
    for size in [shape[shape[:2] in time_first] for shape in shapes]:
        if all(size in shape[:2] for shape in shapes):
            is_second = (s[0] != size or (s[:2] in time_first and s[1] == size) for s in shapes)
            return list(map(int, is_second))
    return [0] * len(shapes)


def _variable_names(variables: list[tuple[str, Any]]) -> dict[tuple[int, Layout], str]:
    names: dict[tuple[int, Layout], str] = {}
    for name, value in variables:
        if issubclass(type(value), torch.Tensor) and tensors.is_plain(value):
            key = internals.storage_key(value.untyped_storage())
            names.setdefault((key, tensors.layout_of(value)), name)
    return names
