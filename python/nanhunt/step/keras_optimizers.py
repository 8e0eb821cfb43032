"""The settings and the learning rate of a Keras optimizer, on any backend."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_SETTINGS = ("beta_1", "beta_2", "epsilon", "momentum", "rho", "weight_decay")

_hooked: set[tuple[type, Callable[[Any], None]]] = set()


def settings_of(optimizer: Any) -> tuple[tuple[str, float], ...]:
    """The optimizer's settings that are plain numbers."""
    values = ((name, vars(optimizer).get(name)) for name in _SETTINGS)
    return tuple((name, float(value)) for name, value in values if isinstance(value, int | float))


def listen_to_rates(
    listener: Callable[[Any], None], is_paused: Callable[[], bool] = lambda: False
) -> None:
    """Calls `listener` whenever an optimizer of Keras or `tf_keras` reads its rate for an update.

    The listener gets a tensor, a variable or a number. No schedule is called an extra time, and the
    program's own reads, as for a log, are ignored. The hook is never removed.
    """
    for package in ("keras", "tf_keras"):
        optimizers = getattr(sys.modules.get(package), "optimizers", None)
        bases = getattr(getattr(optimizers, "Optimizer", None), "__mro__", ())
        owner = next((base for base in bases if "learning_rate" in vars(base)), None)
        if owner is not None and (owner, listener) not in _hooked:
            _hooked.add((owner, listener))
            owner.learning_rate = _reporting(owner.learning_rate, listener, is_paused)


def _reporting(
    original: Any, listener: Callable[[Any], None], is_paused: Callable[[], bool]
) -> Any:
    def get(optimizer: Any) -> Any:
        rate = original.fget(optimizer)
        if not is_paused() and _is_update(sys._getframe(1), optimizer):
            listener(rate)
        return rate

    return original.getter(get)


def _is_update(caller: FrameType, optimizer: Any) -> bool:
    """Whether the optimizer itself reads the rate, other than through `tf_keras`' alias `lr`."""
    return caller.f_code.co_name != "lr" and caller.f_locals.get("self") is optimizer
