"""Finds the tensors in the program's variables, without running any of its code."""

from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from nanhunt.trace.source import is_user_file, local_variables

_MAX_FRAMES = 4
_MAX_ITEMS = 64


def variables_near(frame: FrameType | None) -> Iterator[torch.Tensor]:
    """The tensors in the local variables of the user's innermost frames."""
    frames = 0
    while frame is not None and frames < _MAX_FRAMES:
        if frame.f_globals.get("__package__", None) in ("nanhunt.catch", "nanhunt.torch.watch"):
            # The frames above `watch` are outside the step.
            return
        if is_user_file(frame.f_code.co_filename):
            frames += 1
            for _, value in local_variables(frame):
                yield from tensors_held_by(value)
        frame = frame.f_back


def tensors_held_by(value: Any) -> Iterator[torch.Tensor]:
    """The value itself if it is a tensor, or else its items or attributes that are."""
    kind = type(value)
    if issubclass(kind, dict):
        items = list(dict.values(value))
    elif issubclass(kind, list | tuple):
        items = list(value[-_MAX_ITEMS:])
    elif issubclass(kind, torch.Tensor) or kind.__module__ == "builtins":
        items = [value]
    else:
        items = (
            list(object.__getattribute__(value, "__dict__").values()) if kind.__dictoffset__ else []
        )
    return (item for item in items[-_MAX_ITEMS:] if issubclass(type(item), torch.Tensor))
