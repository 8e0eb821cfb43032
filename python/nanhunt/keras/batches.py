"""Helpers for the backends whose step functions take a list of batches."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from nanhunt.catch.adapter import StepCall

Run = Callable[[StepCall], Any]


def run_each(
    mode: str,
    step: Callable[..., Any],
    batches: Sequence[Any],
    run: Run,
    join: Callable[[Sequence[Any]], Any],
) -> Any:
    """Runs each batch as a step. Returns the last logs, or all the predictions."""
    results = [run(StepCall(step, (batch,))) for batch in batches]
    if mode != "predict" or len(results) == 1:
        return results[-1]
    return keras.tree.map_structure(lambda *parts: join(parts), *results)


def state_of(model: Any, mode: str) -> list[Any]:
    optimizer = getattr(model, "optimizer", None) if mode == "train" else None
    return [model, *getattr(model, "metrics", ()), *([] if optimizer is None else [optimizer])]
