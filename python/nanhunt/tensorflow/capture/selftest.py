"""Records a small step whose trace is known, to notice a change in TensorFlow's private API."""

import threading

import tensorflow as tf

from nanhunt.step.recorder import RecorderOptions
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.eager import EagerLogger, Purpose
from nanhunt.tensorflow.capture.recorded_step import RecordedStep
from nanhunt.tensorflow.capture.thread_state import unlogged
from nanhunt.tensorflow.core import tensors

_lock = threading.RLock()
_is_tested = False


def check_hooks() -> None:
    """Runs the self-test once.

    Call it only in a real step: after any op has run, devices can no longer be configured.
    """
    global _is_tested
    with _lock:
        if not _is_tested:
            _is_tested = True
            try:
                run_selftest()
            except Exception as problem:
                _is_tested = False
                raise internals.unsupported(
                    f"its private API has changed ({problem!r})"
                ) from problem


def run_selftest() -> None:
    with unlogged(), internals.eagerly(), internals.tapes_resumed(), tf.device("CPU"):
        weight = tf.Variable(4.0)

        def root_and_slope() -> tuple[tf.Tensor, tf.Tensor]:
            with tf.GradientTape() as tape:
                root = tf.sqrt(weight + 1e-50)
            return root, tape.gradient(root, weight)

        traced = tf.function(root_and_slope, autograph=False).get_concrete_function()
        for function in (root_and_slope, traced):
            step = RecordedStep(RecorderOptions())
            with EagerLogger(step, Purpose.TRAINING).opened():
                function()
            _check(step)
        # The self-test's gradient must not make the program look like a training.
        tensors.trained.discard(tensors.variable_key(weight.handle))


def _check(step: RecordedStep) -> None:
    if step.guard.failure is not None:
        raise step.guard.failure
    builder = step.built()
    ops = {op.kind: op for op in builder.ops}
    expectations = {
        "ops are seen": {"AddV2", "Sqrt", "SqrtGrad"} <= ops.keys(),
        "variables are known by their handles": len(builder.variables) == 1,
        "gradients are seen": [len(row) for _, row in builder.differentiations] == [1],
    }
    if expectations["ops are seen"]:
        if internals.names.has(internals.GRADIENT_LINKS):
            expectations["gradient ops are linked"] = ops["SqrtGrad"].forward is ops["Sqrt"]
        if internals.names.has(internals.LITERALS):
            expectations["constants are seen"] = 1e-50 in ops["AddV2"].lowered.constants.values()
    for expectation, holds in expectations.items():
        if not holds:
            raise RuntimeError(f"expected that {expectation}")
