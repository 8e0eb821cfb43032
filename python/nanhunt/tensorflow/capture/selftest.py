"""Records a small step whose trace is known, to notice a change in TensorFlow's private API."""

import tensorflow as tf

from nanhunt.step.recorder import RecorderOptions
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.eager import EagerLog, Purpose
from nanhunt.tensorflow.capture.step import Step
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.origin import unlogged


def run_selftest() -> None:
    with unlogged(), internals.eagerly(), internals.taped(), tf.device("CPU"):
        weight = tf.Variable(4.0)

        def root_and_slope() -> tuple[tf.Tensor, tf.Tensor]:
            with tf.GradientTape() as tape:
                root = tf.sqrt(weight + 1e-50)
            return root, tape.gradient(root, weight)

        traced = tf.function(root_and_slope, autograph=False).get_concrete_function()
        for function in (root_and_slope, traced):
            step = Step(RecorderOptions())
            with EagerLog(step, Purpose.TRAINING).opened():
                function()
            _check(step)
        # It is no sign that the program trains.
        tensors.trained.discard(tensors.variable_key(weight.handle))


def _check(step: Step) -> None:
    if step.guard.failure is not None:
        raise step.guard.failure
    builder = step.built()
    calls = {call.kind: call for call in builder.calls}
    expectations = {
        "ops are seen": {"AddV2", "Sqrt", "SqrtGrad"} <= calls.keys(),
        "variables are known by their handles": len(builder.variables) == 1,
        "gradients are seen": [len(row) for _, row in builder.differentiations] == [1],
    }
    if expectations["ops are seen"]:
        if internals.names.has(internals.LINKS):
            expectations["gradient ops are linked"] = calls["SqrtGrad"].forward is calls["Sqrt"]
        if internals.names.has(internals.LITERALS):
            expectations["constants are seen"] = 1e-50 in calls["AddV2"].lowered.constants.values()
    for expectation, holds in expectations.items():
        if not holds:
            raise RuntimeError(f"expected that {expectation}")
