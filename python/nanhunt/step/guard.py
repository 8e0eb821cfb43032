"""Keeps a recorder's failures away from the training."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_logger = logging.getLogger("nanhunt")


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


def attempt(work: Callable[..., Any], *args: Any) -> Any:
    """Gives None on any error. For the history's scalars, which are not worth a failure."""
    try:
        return work(*args)
    except Exception:
        _logger.debug("a number of the step is not known", exc_info=True)
        return None
