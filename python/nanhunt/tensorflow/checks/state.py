"""The variables and iterators of a watched step: their norms, and snapshots of them."""

import contextlib
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.core import devices, names, tensors
from nanhunt.tensorflow.core.names import StateVariable
from nanhunt.tensorflow.core.origin import own_work
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.internals import Tensor
from nanhunt.trace.counts import Counts

# Leaves out what an iterator cannot save, such as the position of a random op.
_IGNORE_EXTERNAL_STATE = 1
# So many elements are converted to float32 at a time.
_CHUNK = 1 << 23
# As Keras names the variables of its optimizers.
_LOSS_SCALES = ("dynamic_scale", "current_loss_scale")


class Measure(NamedTuple):
    norm: float
    # Only if it holds NaN or Inf.
    counts: Counts | None = None


def _squares(values: Sequence[Tensor]) -> list[float]:
    """A device is waited for only once."""
    if not devices.has_accelerator() or all(devices.type_of(x) == "CPU" for x in values):
        arrays = map(internals.host_array, values)
        wide = (x if x.itemsize >= 4 else x.astype(np.float32) for x in arrays)
        with np.errstate(all="ignore"):
            return [abs(float(np.vdot(x, x).real)) for x in wide]
    halves = []
    with own_work():
        for value in values:
            with tf.device(value.device):
                halves.append(_half_of_squares(value))
        return [2 * half for half in tensors.array_of(tf.stack(halves)).tolist()]


def _half_of_squares(value: Tensor) -> Tensor:
    size = math.prod(internals.shape_of(value))
    if value.dtype != tf.float32 and size > _CHUNK:
        flat = tf.reshape(value, [-1])
        return tf.add_n([_half_of_squares(flat[at : at + _CHUNK]) for at in range(0, size, _CHUNK)])
    return tf.nn.l2_loss(tf.cast(tf.abs(value) if value.dtype.is_complex else value, tf.float32))


def measure(values: Sequence[Tensor]) -> list[Measure]:
    sums = _squares(values) if values else []
    return [
        Measure(math.sqrt(total)) if math.isfinite(total) else _measure_closely(value)
        for value, total in zip(values, sums, strict=True)
    ]


def _measure_closely(value: Tensor) -> Measure:
    counts = tensors.count(value)
    if counts is None or counts.bad:
        return Measure(math.inf, counts)
    # Only the squares overflowed.
    scaled = np.abs(tensors.array_of(value)).astype(np.float64) / (counts.max_abs or 1)
    return Measure(float(np.linalg.norm(scaled)) * (counts.max_abs or 1))


def holds_bad(values: Iterable[Tensor]) -> bool:
    return any(each.counts for each in measure(list(filter(tensors.is_inexact, values))))


class Snapshot:
    def __init__(self) -> None:
        self.variables: dict[VariableKey, tuple[Tensor, Tensor]] = {}
        self.iterators: dict[int, tuple[Tensor, Tensor]] = {}
        # Whether the step takes from something that cannot be put back.
        self.is_partial = False
        # The variables that an eager update has overwritten unsaved.
        self.lost: set[VariableKey] = set()

    def add_variable(self, key: VariableKey, handle: Tensor, on_host: bool = False) -> None:
        """Unless `on_host`, it takes no memory until the variable is written."""
        value = None if key in self.variables else tensors.read_variable(handle, key)
        if value is not None:
            self.variables[key] = handle, devices.on_host(value) if on_host else value

    def add_iterator(self, handle: Tensor) -> bool:
        """Says whether it could be saved."""
        identity = internals.identity_of(handle)
        if identity not in self.iterators:
            attrs = ("external_state_policy", _IGNORE_EXTERNAL_STATE)
            with contextlib.suppress(tf.errors.OpError):
                (saved,) = internals.run_op("SerializeIterator", [handle], attrs, 1)
                self.iterators[identity] = handle, saved
        return identity in self.iterators

    def add_iterators_of(self, other: "Snapshot") -> None:
        """A generator's can be saved only before its start, and must not be wound back to it."""
        if not all(self.add_iterator(handle) for handle, _ in other.iterators.values()):
            raise RuntimeError("an iterator that the step takes from cannot be saved")

    def restore(self) -> None:
        for handle, value in self.variables.values():
            tensors.write_variable(handle, value)
        for handle, saved in self.iterators.values():
            internals.run_op("DeserializeIterator", [handle, saved], (), 0)


class State:
    """Variables join just before their first use, and bring the others of their owners along."""

    def __init__(self) -> None:
        self.handles: weakref.WeakValueDictionary[VariableKey, Tensor] = (
            weakref.WeakValueDictionary()
        )
        self.described: dict[VariableKey, StateVariable] = {}
        # As each variable was last seen.
        self.measures: dict[VariableKey, Measure] = {}
        # Those that a step has written, and those that have not been measured since they changed.
        self.changing: set[VariableKey] = set()
        self.unmeasured: set[VariableKey] = set()
        # By the identities of handles. None for any other resource.
        self._keys: dict[int, VariableKey | None] = {}
        self._sizes: dict[VariableKey, int] = {}
        self._strangers: list[VariableKey] = []
        self._searches = 0
        # For the history: the names of the parameters, and the variable of an optimizer's scale.
        self.parameters: dict[VariableKey, str] = {}
        self.loss_scale: VariableKey | None = None
        # The parameters that steps have written.
        self.updated: set[VariableKey] = set()

    def add(self, handle: Tensor) -> VariableKey | None:
        identity = internals.identity_of(handle)
        if identity not in self._keys:
            key = self._keys[identity] = tensors.variable_key(handle)
            if key is not None and key not in self.handles:
                self.handles[key] = handle
                self.unmeasured.add(key)
                self._strangers += [] if key in self.described else [key]
        return self._keys[identity]

    def known_among(self, handles: Sequence[Tensor]) -> list[VariableKey | None]:
        identities = map(internals.identity_of, handles)
        return [self._keys[identity] for identity in identities if identity in self._keys]

    def size_of(self, key: VariableKey, handle: Tensor) -> int:
        if key not in self._sizes and (value := tensors.read_variable(handle, key)) is not None:
            self._sizes[key] = tensors.bytes_of(value)
        return self._sizes.get(key, 0)

    def describe(self, key: VariableKey) -> StateVariable:
        return self.described.get(key) or StateVariable(key.name, "buffer", None)

    def is_trained(self, key: VariableKey) -> bool:
        """Whether it is a parameter, or the state of an optimizer."""
        role = self.describe(key).role
        is_constant_weight = role == "parameter" and key not in self.changing
        return key in tensors.trained or role == "optimizer" or is_constant_weight

    def describe_strangers(self) -> None:
        """Searches the heap for the owners of new variables, ever more rarely."""
        self._searches += bool(self._strangers)
        if self._strangers and self._searches & (self._searches - 1) == 0:
            strangers, self._strangers = self._strangers, []
            for key, found in names.find_state(
                filter(self.handles.__contains__, strangers)
            ).items():
                self.described.setdefault(key, found._replace(handle=None))
                if found.role == "parameter":
                    self.parameters.setdefault(key, found.name)
                elif found.role == "optimizer" and found.name.rpartition("/")[2] in _LOSS_SCALES:
                    self.loss_scale = key
                if found.handle is not None:
                    self.add(found.handle)

    def measure(
        self, keys: Iterable[VariableKey], contents: Mapping[VariableKey, Tensor | None] = {}
    ) -> dict[VariableKey, Measure]:
        found = ((key, self.handles.get(key)) for key in keys if key.type_number in tensors.INEXACT)
        handles = {key: handle for key, handle in found if handle is not None}
        if len(handles) > 1 and not contents:
            with contextlib.suppress(tf.errors.OpError):
                types = [key.type_number for key in handles]
                values = internals.read_variables(list(handles.values()), types)
                return dict(zip(handles, measure(values), strict=True))
        read = {
            key: contents[key] if key in contents else tensors.read_variable(handle, key)
            for key, handle in handles.items()
        }
        read = {key: value for key, value in read.items() if value is not None}
        return dict(zip(read, measure(list(read.values())), strict=True))

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot()
        for key, handle in list(self.handles.items()):
            snapshot.add_variable(key, handle, on_host=key in self.changing)
        return snapshot
