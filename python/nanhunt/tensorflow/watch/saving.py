"""Fills a snapshot as steps go: what is about to be used is still as it was at the start."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import datasets
from nanhunt.tensorflow.checks.check import Check
from nanhunt.tensorflow.checks.state import Snapshot, State, holds_bad
from nanhunt.tensorflow.core import devices, tensors
from nanhunt.tensorflow.core.origin import unlogged
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.core.traits import FirstRun, Traits
from nanhunt.tensorflow.internals import Tensor

# An eager step saves what it overwrites up to this much, and beyond that only small variables.
_MAX_SAVED_BYTES = 16 << 20
_SMALL_BYTES = 4096
_MAX_TAKEN_BYTES = 1 << 30
# To save a variable at all takes as long as to copy this much.
_BYTES_PER_VARIABLE = 512 << 10


class Saver:
    def __init__(self, state: State, may_copy: bool, is_full: bool = False) -> None:
        self.snapshot = Snapshot()
        self._state, self._may_copy, self._is_full = state, may_copy, is_full
        # For each function so far: its handles, and the variables that it may write.
        self._met: dict[int, tuple[list[int], list[VariableKey]]] = {}
        self._saved_bytes = self._taken_bytes = 0

    def cost(self) -> int:
        """Of another snapshot, in bytes. 0 if this one has grown too large."""
        if self._taken_bytes > _MAX_TAKEN_BYTES:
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
        """Saves what an eager op overwrites. Says whether the op carries a fault along."""
        state, snapshot, is_faulty = self._state, self.snapshot, False
        for handle in inputs:
            if internals.type_number(handle) != tensors.RESOURCE or not (key := state.add(handle)):
                continue
            if key not in state.measures:
                state.measures.update(state.measure([key]))
            size = 0 if key in snapshot.variables else state.size_of(key, handle)
            room = _MAX_SAVED_BYTES - self._saved_bytes if self._may_copy else 0
            is_saved = self._is_full or size <= max(room, _SMALL_BYTES) or check.has_findings
            if not (is_saved or snapshot.lost) and self._may_copy:
                is_saved = self._is_full = is_wanted()
            is_bad = (key in tensors.trained or not is_saved) and holds_bad(inputs)
            if is_saved or is_bad:
                self._saved_bytes += size
                snapshot.add_variable(key, handle, self._saved_bytes > devices.SPARE_BYTES)
            else:
                snapshot.lost.add(key)
            is_faulty |= check.before_write(key, is_bad)
        return is_faulty

    def before_call(
        self, traits: Traits, inputs: Sequence[Tensor], check: Check, is_graph: bool
    ) -> None:
        """`is_graph` says whether the step is nothing but such calls."""
        identities = [internals.identity_of(inputs[place]) for place in traits.handle_positions]
        met = self._met.get(id(traits))
        if met is None or met[0] != identities:
            may_copy = self._may_copy or check.has_bad_gradients or traits.is_session
            written = self._save_for(traits, inputs, may_copy, is_graph)
            met = self._met[id(traits)] = identities, written
        check.written.update(met[1])

    def take_ahead(self, traits: Traits, inputs: Sequence[Tensor]) -> FirstRun:
        """The function is given an iterator with just that element, and so is a re-run."""
        first = FirstRun(traits.calls, consumes=traits.consumes)
        for position, attrs in traits.single_takes.items():
            if not _is_taken_ahead(traits, inputs, position):
                continue
            try:
                element = datasets.take(inputs[position], attrs)
            except tf.errors.OpError:
                # A re-run would take the next one.
                self.snapshot.is_partial = True
                raise
            if element is not None:
                first.elements[position] = element
                self._taken_bytes += sum(map(tensors.bytes_of, filter(tensors.type_of, element)))
        return first

    def _save_for(
        self, traits: Traits, inputs: Sequence[Tensor], may_copy: bool, is_graph: bool
    ) -> list[VariableKey]:
        """Gives the variables that the function may write."""
        state, snapshot, written = self._state, self.snapshot, []
        for position in traits.handle_positions:
            handle = inputs[position]
            if (key := state.add(handle)) is None:
                is_read = traits.consumes and "Iterator" in internals.describe_handle(handle)
                if is_read and not _is_taken_ahead(traits, inputs, position):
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
            state.measures.update(state.measure(set(written) - state.measures.keys()))
        return written


def _is_taken_ahead(traits: Traits, inputs: Sequence[Tensor], position: int) -> bool:
    return position in traits.single_takes and "CPU" in inputs[position].device
