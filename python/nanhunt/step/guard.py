"""Keeps a recorder's failures away from the training."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Guard:
    """Runs the recorder's own work, so that a failure in it ends the recording and nothing else."""

    def __init__(self) -> None:
        self.failure: Exception | None = None

    def __call__(self, work: Callable[..., T], *args: Any) -> T | None:
        if self.failure is None:
            try:
                return work(*args)
            except Exception as failure:
                self.failure = failure
        return None
