"""Snapshots of variables and iterators.

A snapshot is filled lazily. Each variable is saved just before its first write, when it still has
the value that it had at the start.
"""

import contextlib
from collections.abc import Callable, Sequence

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import datasets
from nanhunt.tensorflow.capture.thread_state import unlogged
from nanhunt.tensorflow.checks.check import Check
from nanhunt.tensorflow.checks.norms import has_nonfinite
from nanhunt.tensorflow.checks.state import ModelState
from nanhunt.tensorflow.core import devices, tensors
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.core.traits import FirstRun, Traits
from nanhunt.tensorflow.internals import Tensor

# An eager step saves what it overwrites up to this much, and beyond that only small variables.
_MAX_SAVED_BYTES = 16 << 20
_SMALL_BYTES = 4096
_MAX_PREFETCHED_BYTES = 1 << 30
# The fixed cost of saving one variable, as the number of bytes that take as long to copy.
_BYTES_PER_VARIABLE = 512 << 10


# Tells `SerializeIterator` to skip state that it cannot save, such as that of a random op.
_IGNORE_EXTERNAL_STATE = 1


class Snapshot:
    def __init__(self) -> None:
        self.variables: dict[VariableKey, tuple[Tensor, Tensor]] = {}
        self.iterators: dict[int, tuple[Tensor, Tensor]] = {}
        # Whether the step uses state that cannot be restored.
        self.is_partial = False
        # The datasets that functions have read from their start. A shuffle cannot be wound back.
        self.datasets: dict[int, Tensor] = {}
        # The variables that an eager update has overwritten unsaved.
        self.overwritten: set[VariableKey] = set()

    def add_variable(self, key: VariableKey, handle: Tensor, on_host: bool = False) -> None:
        """Unless `on_host`, the saved value takes no memory until the variable is written."""
        value = None if key in self.variables else tensors.read_variable(handle, key)
        if value is not None:
            self.variables[key] = handle, devices.on_host(value) if on_host else value

    def add_iterator(self, handle: Tensor) -> bool:
        """Returns whether the iterator could be saved."""
        identity = internals.identity_of(handle)
        if identity not in self.iterators:
            attrs = ("external_state_policy", _IGNORE_EXTERNAL_STATE)
            with contextlib.suppress(tf.errors.OpError):
                (saved,) = internals.run_op("SerializeIterator", [handle], attrs, 1)
                self.iterators[identity] = handle, saved
        return identity in self.iterators

    def add_iterators_of(self, other: "Snapshot") -> None:
        """Saves the same iterators as `other`, or raises.

        An iterator over a generator can be saved only before its first element.
        """
        if not all(self.add_iterator(handle) for handle, _ in other.iterators.values()):
            raise RuntimeError("an iterator that the step takes from cannot be saved")

    def has_stateful_dataset(self) -> bool:
        return datasets.any_has_state(self.datasets.values())

    def restore(self) -> None:
        for handle, value in self.variables.values():
            tensors.write_variable(handle, value)
        for handle, saved in self.iterators.values():
            internals.run_op("DeserializeIterator", [handle, saved], (), 0)


def snapshot_of(state: ModelState) -> Snapshot:
    snapshot = Snapshot()
    for key, handle in list(state.handles.items()):
        snapshot.add_variable(key, handle, on_host=key in state.changing)
    return snapshot


class SnapshotBuilder:
    def __init__(self, state: ModelState, may_copy: bool, is_full: bool = False) -> None:
        self.snapshot = Snapshot()
        self._state, self._may_copy, self._is_full = state, may_copy, is_full
        # By function: the identities of its handles, and the variables that it may write.
        self._seen: dict[int, tuple[list[int], list[VariableKey]]] = {}
        self._saved_bytes = self._prefetched_bytes = 0

    def cost(self) -> int:
        """The cost of another snapshot, in bytes. 0, which forces one, if this one has grown too
        large.
        """
        if self._prefetched_bytes > _MAX_PREFETCHED_BYTES:
            return 0
        return self._saved_bytes + _BYTES_PER_VARIABLE * len(self.snapshot.variables)

    def is_small(self, key: VariableKey | None) -> bool:
        handle = None if key is None else self._state.handles.get(key)
        return (
            key is not None
            and handle is not None
            and self._state.size_of(key, handle) <= _SMALL_BYTES
        )

    def before_write(
        self, inputs: Sequence[Tensor], check: Check, is_wanted: Callable[[], bool]
    ) -> bool:
        """Saves what an eager op overwrites. Returns whether the op carries a fault into a
        parameter.
        """
        state, snapshot, is_faulty = self._state, self.snapshot, False
        for handle in inputs:
            if internals.type_number(handle) != tensors.RESOURCE or not (key := state.add(handle)):
                continue
            if key not in state.measurements:
                state.measurements.update(state.measure([key]))
            size = 0 if key in snapshot.variables else state.size_of(key, handle)
            room = _MAX_SAVED_BYTES - self._saved_bytes if self._may_copy else 0
            is_saved = self._is_full or size <= max(room, _SMALL_BYTES) or check.has_candidates
            if not (is_saved or snapshot.overwritten) and self._may_copy:
                is_saved = self._is_full = is_wanted()
            is_bad = (key in tensors.trained or not is_saved) and has_nonfinite(inputs)
            if is_saved or is_bad:
                self._saved_bytes += size
                snapshot.add_variable(key, handle, self._saved_bytes > devices.SPARE_BYTES)
            else:
                snapshot.overwritten.add(key)
            is_faulty |= check.before_write(key, is_bad)
        return is_faulty

    def before_call(
        self, traits: Traits, inputs: Sequence[Tensor], check: Check, is_graph: bool
    ) -> None:
        """Saves what a function may write. `is_graph` is true if the step is only such calls."""
        identities = [internals.identity_of(inputs[place]) for place in traits.handle_positions]
        seen = self._seen.get(id(traits))
        if seen is None or seen[0] != identities:
            may_copy = self._may_copy or check.has_bad_gradients or traits.is_session
            written = self._save_for(traits, inputs, may_copy, is_graph)
            seen = self._seen[id(traits)] = identities, written
        check.written.update(seen[1])
        for dataset in datasets.datasets_opened(traits, inputs):
            self.snapshot.datasets[internals.identity_of(dataset)] = dataset

    def prefetch_elements(self, traits: Traits, inputs: Sequence[Tensor]) -> FirstRun:
        """Reads the function's elements in advance, so that a re-run can be given the same."""
        first = FirstRun(traits.calls, consumes_input=traits.consumes_input)
        for position, attrs in traits.iterator_reads.items():
            if not _is_prefetched(traits, inputs, position):
                continue
            try:
                element = datasets.take(inputs[position], attrs)
            except tf.errors.OpError:
                # The failing element is gone, and a re-run would read the next one.
                self.snapshot.is_partial = True
                raise
            if element is not None:
                first.elements[position] = element
                self._prefetched_bytes += sum(
                    map(tensors.bytes_of, filter(tensors.type_of, element))
                )
        return first

    def _save_for(
        self, traits: Traits, inputs: Sequence[Tensor], may_copy: bool, is_graph: bool
    ) -> list[VariableKey]:
        """Returns the variables that the function may write."""
        state, snapshot, written = self._state, self.snapshot, []
        for position in traits.handle_positions:
            handle = inputs[position]
            if (key := state.add(handle)) is None:
                is_read = traits.consumes_input and "Iterator" in internals.describe_handle(handle)
                if is_read and not _is_prefetched(traits, inputs, position):
                    snapshot.is_partial = snapshot.is_partial or not snapshot.add_iterator(handle)
            elif traits.writes_variables and position in traits.written_positions:
                written.append(key)
                snapshot.is_partial |= not may_copy
                if may_copy and key not in snapshot.variables:
                    snapshot.add_variable(key, handle, on_host=True)
                    self._saved_bytes += state.size_of(key, handle)
            elif may_copy and is_graph and self.is_small(key):
                # The program may set it between steps, as it does a learning rate.
                snapshot.add_variable(key, handle)
        with unlogged():
            state.measurements.update(state.measure(set(written) - state.measurements.keys()))
        return written


def _is_prefetched(traits: Traits, inputs: Sequence[Tensor], position: int) -> bool:
    return position in traits.iterator_reads and "CPU" in inputs[position].device
