"""Reads a Trainer's own step number, so that reports number the steps as its logs do."""

import functools
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from nanhunt.trace.source import local_variables

_TRAINER_MODULES = ("pytorch.trainer.trainer", "lightning.trainer.trainer", "transformers.trainer")


def find_counter(frame: FrameType | None) -> Callable[[], int | None] | None:
    """Reads `global_step` of the Trainer on the stack: Lightning's, or that of transformers."""
    while frame is not None:
        if str(frame.f_globals.get("__name__")).endswith(_TRAINER_MODULES):
            caller = dict(local_variables(frame)).get("self")
            if any(hasattr(x, "global_step") for x in (caller, getattr(caller, "state", None))):
                return functools.partial(_global_step, weakref.ref(caller))
        frame = frame.f_back
    return None


def _global_step(trainer: weakref.ref[Any]) -> int | None:
    counter = trainer() if hasattr(trainer(), "global_step") else getattr(trainer(), "state", None)
    return getattr(counter, "global_step", None)
