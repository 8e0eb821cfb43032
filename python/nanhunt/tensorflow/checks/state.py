"""The variables of a watched training: their names, roles and last norms."""

import contextlib
import weakref
from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.checks.norms import Measurement, measure
from nanhunt.tensorflow.core import state_variables, tensors
from nanhunt.tensorflow.core.state_variables import StateVariable
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.internals import Tensor

# The names that Keras gives an optimizer's loss scale.
_LOSS_SCALES = ("dynamic_scale", "current_loss_scale")


class ModelState:
    """A variable is added just before its first use, along with the others of its owner."""

    def __init__(self) -> None:
        self.handles: weakref.WeakValueDictionary[VariableKey, Tensor] = (
            weakref.WeakValueDictionary()
        )
        self.described: dict[VariableKey, StateVariable] = {}
        # The latest measurement of each variable.
        self.measurements: dict[VariableKey, Measurement] = {}
        # The variables that any step has written, and those that changed since they were measured.
        self.changing: set[VariableKey] = set()
        self.unmeasured: set[VariableKey] = set()
        # By the identity of a handle. None for a resource that is no variable.
        self._keys: dict[int, VariableKey | None] = {}
        self._sizes: dict[VariableKey, int] = {}
        self._undescribed: list[VariableKey] = []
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
                self._undescribed += [] if key in self.described else [key]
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

    def describe_new_variables(self) -> None:
        """Searches the heap for the owners of new variables. That is slow, so it backs off
        exponentially.
        """
        self._searches += bool(self._undescribed)
        if self._undescribed and self._searches & (self._searches - 1) == 0:
            undescribed, self._undescribed = self._undescribed, []
            for key, found in state_variables.find_state(
                filter(self.handles.__contains__, undescribed)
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
    ) -> dict[VariableKey, Measurement]:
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
