"""Finds the names and roles of a step's variables, from the Python objects that own them."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from nanhunt.step.keras_optimizers import settings_of
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.internals import Tensor
from nanhunt.trace.names import UniqueNames
from nanhunt.trace.source import user_variables


class StateVariable(NamedTuple):
    name: str
    role: str
    # None if Python has no object for it.
    handle: Tensor | None
    is_metric: bool = False
    # The numeric hyperparameters of the optimizer that owns it.
    settings: tuple[tuple[str, float], ...] = ()


# The eager copies of sessions' variables, which `sessions/variables.py` registers.
session_variables: dict[VariableKey, StateVariable] = {}


def keras_classes(*paths: str) -> tuple[type, ...]:
    """The classes at these paths in Keras 3 and `tf_keras`, if the program has imported those."""
    found = []
    for package in ("keras", "tf_keras"):
        for path in paths:
            item: Any = sys.modules.get(package)
            for name in path.split("."):
                item = getattr(item, name, None)
            found += [item] if isinstance(item, type) else []
    return tuple(found)


def handle_of(variable: Any) -> Tensor | None:
    """The handle of a TensorFlow or Keras variable. None unless it is built and on one device."""
    if not isinstance(variable, internals.Variable):
        variable = internals.variable_behind(variable)
    handle = internals.handle_of(variable) if isinstance(variable, internals.Variable) else None
    return handle if isinstance(handle, internals.EagerTensor) else None


def variables_of(owner: Any) -> list[Any]:
    """The variables of a layer, model, module, optimizer or metric."""
    try:
        found = owner.variables
        return [x for each in (found() if callable(found) else found) for x in copies_of(each)]
    except Exception:
        # The owner may not be fully built.
        return []


def copies_of(variable: Any) -> list[Any]:
    """A distributed variable's copy on each replica, or else the variable itself."""
    inner = variable if isinstance(variable, tf.Variable) else internals.variable_behind(variable)
    return list(inner.values) if isinstance(inner, tf.distribute.DistributedValues) else [variable]


def own_name(variable: Any) -> str:
    return (getattr(variable, "path", None) or getattr(variable, "name", "")).removesuffix(":0")


def _key_of(variable: Any) -> VariableKey | None:
    handle = handle_of(variable)
    return None if handle is None else tensors.variable_key(handle)


def find_state(used: Iterable[VariableKey]) -> dict[VariableKey, StateVariable]:
    """The variables that a step used, and the others of the models and optimizers that own them."""
    keys = dict.fromkeys(used)
    names = UniqueNames()
    state = {key: session_variables[key] for key in keys if key in session_variables}
    state = {key: each._replace(name=names.take(each.name)) for key, each in state.items()}
    keys = {key: None for key in keys if key not in state}
    if not keys:
        return state
    optimizer_classes = keras_classes("optimizers.Optimizer", "optimizers.legacy.Optimizer")
    metric_classes = keras_classes("metrics.Metric")
    owner_classes = (tf.Module, *keras_classes("layers.Layer"), *optimizer_classes, *metric_classes)
    variable_classes = (internals.Variable, *keras_classes("Variable"))
    objects = list(internals.live_objects((*variable_classes, *owner_classes)))
    variables: dict[VariableKey, Any] = {}
    for item in objects:
        key = _key_of(item) if isinstance(item, variable_classes) else None
        # A Keras variable knows its layer, so it wins over the TensorFlow variable inside it.
        if key is not None and (key not in variables or hasattr(item, "path")):
            variables[key] = item
    optimizers: dict[VariableKey | None, tuple[tuple[str, float], ...]] = {}
    metric_keys: set[VariableKey | None] = set()
    directly_used = set(keys)
    for owner in objects:
        owned = list(map(_key_of, variables_of(owner))) if isinstance(owner, owner_classes) else []
        if directly_used.intersection(owned):
            keys.update(dict.fromkeys(key for key in owned if key is not None))
            # A loss scaler's wrapper owns the variables of its optimizer too.
            for key in owned if isinstance(owner, optimizer_classes) else ():
                optimizers[key] = max(optimizers.get(key, ()), settings_of(owner), key=len)
        metric_keys.update(owned if isinstance(owner, metric_classes) else ())

    python_names = {key: name for name, key in reversed(list(_python_names()))}
    for key in keys:
        variable = variables.get(key)
        name = own_name(variable) or key.name.rpartition("/")[0] or key.name
        if name.rpartition("/")[2].lower().startswith("variable"):
            name = python_names.get(key, name)
        # `tf_keras` marks its integer step counter as trainable.
        is_weight = getattr(variable, "trainable", False) and key.type_number in tensors.INEXACT
        role = "parameter" if is_weight else "buffer"
        role = "optimizer" if key in optimizers else role
        state[key] = StateVariable(
            names.take(name), role, handle_of(variable), key in metric_keys, optimizers.get(key, ())
        )
    return state


def _python_names() -> Iterator[tuple[str, VariableKey | None]]:
    """The Python names of variables in the user's code, for those that were given no `name=`."""
    main = vars(sys.modules["__main__"]) if "__main__" in sys.modules else {}
    for name, value in [*user_variables(sys._getframe()), *main.items()]:
        parts: Iterable[tuple[str, Any]] = [(name, value)]
        if issubclass(type(value), tf.Module):
            parts = ((f"{name}.{key}", part) for key, part in vars(value).items())
        elif type(value) in (list, tuple, dict) and len(value) <= 1024:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            parts = ((f"{name}.{key}", part) for key, part in items)
        for path, part in parts:
            if issubclass(type(part), (internals.Variable, *keras_classes("Variable"))):
                yield path, _key_of(part)
