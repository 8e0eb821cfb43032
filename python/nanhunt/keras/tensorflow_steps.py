"""The steps of Keras 3 and of `tf_keras` on TensorFlow."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nanhunt.catch.adapter import Adapter, PendingReading, StepCall
from nanhunt.catch.options import WatchOptions
from nanhunt.keras.batches import Run, run_each
from nanhunt.keras.callback import is_legacy
from nanhunt.step.recorder import Recorder
from nanhunt.tensorflow.watch.adapter import TensorFlowAdapter


class _KerasAdapter(TensorFlowAdapter):
    def __init__(self, model: Any, mode: str, options: WatchOptions) -> None:
        super().__init__(model, options)
        self._model = model
        self._mode = mode

    def is_graph(self, call: StepCall) -> bool:
        return not (self._model.run_eagerly or tf.config.functions_run_eagerly())

    def batch_of(self, call: StepCall) -> list[tuple[str, Any]]:
        (batch,) = call.args
        parts = batch if isinstance(batch, tuple) and len(batch) <= 3 else [batch]
        return list(zip(("x", "y", "sample_weight"), parts, strict=False))

    def end(self, result: Any) -> PendingReading:
        pending = super().end(result)
        reading = pending.read()
        if (loss := self._logged_loss(result)) is not None:
            reading.loss = float(tf.reduce_mean(loss) if loss.shape.rank else loss)
        return pending

    def stop_recording(self, recorder: Recorder, result: Any, error: BaseException | None) -> None:
        super().stop_recording(recorder, result, error)
        if (loss := self._logged_loss(result)) is not None:
            recorder.loss(loss)

    def _logged_loss(self, result: Any) -> Any:
        """Keras' own mean of the loss over an evaluation."""
        loss = result.get("loss") if self._mode == "test" and isinstance(result, dict) else None
        return loss if isinstance(loss, tf.Tensor) else None


def make_adapter(model: Any, mode: str, options: WatchOptions) -> Adapter:
    return _KerasAdapter(model, mode, options)


def wrap_step_function(
    model: Any, mode: str, function: Callable[..., Any], run: Run
) -> Callable[..., Any]:
    def step(batch: Any) -> Any:
        # Given a list in place of its iterator, Keras runs one batch at a time.
        return function([batch])

    def steps(data: Any, count: int, step: Callable[..., Any]) -> Any:
        batches = list(itertools.islice(data, count))
        if not batches:
            raise StopIteration
        return run_each(mode, step, batches, run, _join)

    def legacy_steps(data: Any) -> Any:
        setting = model.steps_per_execution
        count = 1 if setting is None else int(setting.numpy())
        if count == 1:
            return steps(data, 1, _on_one_batch(function, data.element_spec))
        setting.assign(1)
        try:
            return steps(data, count, _on_one_batch(function, data.element_spec))
        finally:
            setting.assign(count)

    if is_legacy(model):
        return legacy_steps
    return lambda data: steps(data, model.steps_per_execution, step)


class _Repeating:
    """An iterator that a tf.function can take as a plain Python object."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __next__(self) -> Any:
        return self._batch


def _on_one_batch(function: Any, spec: Any) -> Callable[..., Any]:
    """Wraps a step function of `tf_keras` to take a batch.

    The original reads its iterator inside the graph, where a re-run could not get the same batch.
    """
    known = vars(function).setdefault("nanhunt_steps", {})
    if (key := repr(spec)) not in known:
        known[key] = lambda batch: function(_Repeating(batch))
        if isinstance(function, tf.types.experimental.PolymorphicFunction):
            known[key] = tf.function(known[key], input_signature=[spec], autograph=False)
    return known[key]


def _join(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts))
    return tf.stack(parts) if parts[0].shape.rank == 0 else tf.concat(list(parts), 0)
