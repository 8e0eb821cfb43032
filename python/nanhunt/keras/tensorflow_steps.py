"""The steps of Keras on TensorFlow."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nanhunt.catch.adapter import Adapter, Call
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.python_state import PythonState
from nanhunt.catch.reach import Reach
from nanhunt.keras.batches import Run, run_each, state_of
from nanhunt.step.recorder import Recorder
from nanhunt.tensorflow.watch.adapter import TensorFlowAdapter


class _KerasAdapter(TensorFlowAdapter):
    def __init__(self, model: Any, mode: str, options: WatchOptions) -> None:
        super().__init__(model, options)
        self._model = model
        self._mode = mode

    def discover(self, reach: Reach, python_state: PythonState) -> None:
        reach.objects += state_of(self._model, self._mode)
        super().discover(reach, python_state)

    def batch_of(self, call: Call) -> list[tuple[str, Any]]:
        (batch,) = call.args
        parts = batch if isinstance(batch, tuple) and len(batch) <= 3 else [batch]
        return list(zip(("x", "y", "sample_weight"), parts, strict=False))

    def stop_recording(self, recorder: Recorder, result: Any, error: BaseException | None) -> None:
        super().stop_recording(recorder, result, error)
        if self._mode == "test" and isinstance(result, dict) and "loss" in result:
            recorder.loss(result["loss"])


def make_adapter(model: Any, mode: str, options: WatchOptions) -> Adapter:
    return _KerasAdapter(model, mode, options)


def stepwise(model: Any, mode: str, function: Callable[..., Any], run: Run) -> Callable[..., Any]:
    def step(batch: Any) -> Any:
        # Given a list in place of its iterator, Keras runs one batch at a time.
        return function([batch])

    def steps(data: Any) -> Any:
        batches = list(itertools.islice(data, model.steps_per_execution))
        if not batches:
            raise StopIteration
        return run_each(mode, step, batches, run, _join)

    return steps


def _join(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts))
    return tf.stack(parts) if parts[0].shape.rank == 0 else tf.concat(list(parts), 0)
