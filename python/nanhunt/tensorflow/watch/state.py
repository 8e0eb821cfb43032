"""The variables and iterators of a watched step, and snapshots of them."""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from nanhunt.tensorflow import internals, names, tensors
from nanhunt.tensorflow.internals import Tensor
from nanhunt.tensorflow.names import StateVariable
from nanhunt.tensorflow.tensors import VariableKey

# Leaves out what an iterator cannot save, such as the position of a random op.
_IGNORE_EXTERNAL_STATE = 1
_MAX_SMALL_VARIABLES = 32
_MAX_SMALL_ELEMENTS = 1024


class Snapshot:
    def __init__(self) -> None:
        self.variables: dict[VariableKey, tuple[Tensor, Tensor]] = {}
        self.iterators: dict[int, tuple[Tensor, Tensor]] = {}
        # Whether the step takes from something that cannot be put back.
        self.is_partial = False

    def add_variable(self, key: VariableKey, handle: Tensor, will_change: bool = False) -> None:
        value = None if key in self.variables else tensors.read_variable(handle, key)
        if value is not None:
            if will_change and key.type_number in tensors.DTYPES:
                # The next update would make this copy anyway, but out of the pacing's sight.
                value = internals.run_op("DeepCopy", [value], ("T", key.type_number), 1)[0]
            self.variables[key] = handle, value

    def add_iterator(self, handle: Tensor) -> None:
        identity = internals.identity_of(handle)
        if identity not in self.iterators and not self.is_partial:
            attrs = ("external_state_policy", _IGNORE_EXTERNAL_STATE)
            try:
                (saved,) = internals.run_op("SerializeIterator", [handle], attrs, 1)
            except tf.errors.OpError:
                self.is_partial = True
            else:
                self.iterators[identity] = handle, saved

    def restore(self) -> None:
        for handle, value in self.variables.values():
            tensors.write_variable(handle, value)
        for handle, saved in self.iterators.values():
            internals.run_op("DeserializeIterator", [handle, saved], (), 0)


class State:
    """Variables join when they are found from the step's code, or just before their first use."""

    def __init__(self) -> None:
        self.handles: weakref.WeakValueDictionary[VariableKey, Tensor] = (
            weakref.WeakValueDictionary()
        )
        self.described: dict[VariableKey, StateVariable] = {}
        self.changing: set[VariableKey] = set()
        # By the identities of handles. None for any other resource.
        self._keys: dict[int, VariableKey | None] = {}
        self._misses = 0

    def add_objects(self, objects: Iterable[Any]) -> None:
        """Variables, and the layers, modules, optimizers, metrics and generators that have some."""
        optimizers = names.keras_classes("optimizers.Optimizer")
        owners = (tf.Module, *names.keras_classes("layers.Layer", "metrics.Metric"), *optimizers)
        plain = (internals.Variable, *names.keras_classes("Variable"))
        for item in objects:
            if issubclass(type(item), owners):
                self._add_variables(names.variables_of(item), issubclass(type(item), optimizers))
            elif issubclass(type(item), plain):
                self._add_variables([item], is_optimizers=False)

    def _add_variables(self, variables: list[Any], is_optimizers: bool) -> None:
        for variable in variables:
            handle = names.handle_of(variable)
            key = None if handle is None else self.add(handle)
            if key is not None and (is_optimizers or key not in self.described):
                role = "parameter" if variable.trainable else "buffer"
                role = "optimizer" if is_optimizers else role
                self.described[key] = StateVariable(names.own_name(variable), role, None)

    def add(self, handle: Tensor) -> VariableKey | None:
        identity = internals.identity_of(handle)
        if identity not in self._keys:
            key = self._keys[identity] = tensors.variable_key(handle)
            if key is not None:
                self.handles.setdefault(key, handle)
        return self._keys[identity]

    def known_among(self, handles: Sequence[Tensor]) -> list[VariableKey | None]:
        identities = map(internals.identity_of, handles)
        return [self._keys[identity] for identity in identities if identity in self._keys]

    def small_snapshot(self, keys: Iterable[VariableKey | None]) -> Snapshot | None:
        """None unless these are a few small variables, such as a learning rate or a metric."""
        snapshot = Snapshot()
        for key in keys:
            if key is None or len(snapshot.variables) == _MAX_SMALL_VARIABLES:
                return None
            if (handle := self.handles.get(key)) is not None:
                snapshot.add_variable(key, handle)
        sizes = (math.prod(internals.shape_of(value)) for _, value in snapshot.variables.values())
        return snapshot if sum(sizes) <= _MAX_SMALL_ELEMENTS else None

    def describe_strangers(self) -> None:
        """Searches the heap for the owners of unnamed variables, ever more rarely."""
        strangers = [key for key in self.handles if key not in self.described]
        self._misses += bool(strangers)
        if strangers and self._misses & (self._misses - 1) == 0:
            for key, found in names.find_state(strangers).items():
                self.described.setdefault(key, found._replace(handle=None))
                if found.handle is not None:
                    self.add(found.handle)

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot()
        for key, handle in list(self.handles.items()):
            snapshot.add_variable(key, handle, key in self.changing)
        return snapshot

    def contents(self) -> dict[VariableKey, Tensor | None]:
        return {key: tensors.read_variable(handle, key) for key, handle in self.handles.items()}
