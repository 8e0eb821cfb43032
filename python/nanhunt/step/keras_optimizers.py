"""The settings and the learning rate of a Keras optimizer, on any backend."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_SETTINGS = ("beta_1", "beta_2", "epsilon", "momentum", "rho", "weight_decay")

_heard: set[tuple[type, Callable[[Any], None]]] = set()


def settings_of(optimizer: Any) -> tuple[tuple[str, float], ...]:
    """As far as they are plain numbers."""
    values = ((name, vars(optimizer).get(name)) for name in _SETTINGS)
    return tuple((name, float(value)) for name, value in values if isinstance(value, int | float))


def listen_to_rates(
    listener: Callable[[Any], None], is_paused: Callable[[], bool] = lambda: False
) -> None:
    """For good, as far as Keras and `tf_keras` are imported. No schedule is called for it.

    The listener gets a tensor, a variable or a number. It does not hear of the program's own
    reads, which may be for a log or an assignment.
    """
    for package in ("keras", "tf_keras"):
        optimizers = getattr(sys.modules.get(package), "optimizers", None)
        bases = getattr(getattr(optimizers, "Optimizer", None), "__mro__", ())
        owner = next((base for base in bases if "learning_rate" in vars(base)), None)
        if owner is not None and (owner, listener) not in _heard:
            _heard.add((owner, listener))
            owner.learning_rate = _telling(owner.learning_rate, listener, is_paused)


def _telling(original: Any, listener: Callable[[Any], None], is_paused: Callable[[], bool]) -> Any:
    def get(optimizer: Any) -> Any:
        rate = original.fget(optimizer)
        if not is_paused() and _is_update(sys._getframe(1), optimizer):
            listener(rate)
        return rate

    return original.getter(get)


def _is_update(caller: FrameType, optimizer: Any) -> bool:
    """`tf_keras` also lends the rate out as `lr`."""
    return caller.f_code.co_name != "lr" and caller.f_locals.get("self") is optimizer
