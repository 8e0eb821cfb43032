"""Replays each lowering, with its gradient, and compares it with TensorFlow's own kernel."""

import numpy as np
import pytest
import tensorflow as tf

from helpers import faithful_replay, read_graph, replay
from nanhunt.step.recorder import RecorderOptions
from nanhunt.tensorflow import make_recorder
from tensorflow_helpers import normal, recording
from tensorflow_op_cases import FORWARD_ONLY, ORDINARY, SPECIAL

SPECIAL_VALUES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 100.0, -100.0]


def special(shape, seed):
    size = int(np.prod(shape))
    values = np.resize(np.array(SPECIAL_VALUES, "float32"), size)
    return tf.constant(np.random.default_rng(seed).permutation(values).reshape(shape))


def results_and_gradients(function, arguments, differentiates):
    with tf.GradientTape() as tape:
        tape.watch(arguments)
        results = tf.nest.flatten(function(*arguments))
    if not (differentiates and arguments):
        return results
    floats = [result for result in results if result.dtype.is_floating or result.dtype.is_complex]
    seeds = [tf.cast(normal(*result.shape, seed=9), result.dtype) for result in floats]
    gradients = tape.gradient(floats, arguments, seeds) if floats else []
    return results + [tf.convert_to_tensor(each) for each in gradients if each is not None]


def assert_replays_alike(path, function, arguments, differentiates=True, tolerance=2e-4):
    # Pins would hand the replay TensorFlow's values.
    recorder = make_recorder(RecorderOptions(pin_bytes=0))
    recorder.start()
    try:
        expected = results_and_gradients(function, arguments, differentiates)
    finally:
        recorder.stop()
    recorder.output("result", expected)
    recorder.write(path)
    replayed = replay(path)
    assert replayed.report["opaque_ops"] == []
    for number, tensor in enumerate(expected):
        got, want = replayed.outputs[f"result.{number}"], tensor.numpy()
        assert got.shape == want.shape
        want = want.astype(got.dtype)
        scale = np.abs(want[np.isfinite(want)]).astype(np.float64).max(initial=0)
        atol = tolerance * min(scale, 10)
        np.testing.assert_allclose(got, want, tolerance, atol, err_msg=f"result {number}")


def arguments_for(shapes, dtype="float32"):
    return [normal(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("name", [*SPECIAL, *ORDINARY, *FORWARD_ONLY])
def test_ordinary_values(name, path):
    function, *shapes = (SPECIAL | ORDINARY | FORWARD_ONLY)[name]
    assert_replays_alike(path, function, arguments_for(shapes), name not in FORWARD_ONLY)


@pytest.mark.parametrize("name", SPECIAL)
def test_nan_inf_and_zeros(name, path):
    function, *shapes = SPECIAL[name]
    assert_replays_alike(
        path, function, [special(shape, seed) for seed, shape in enumerate(shapes)]
    )


@pytest.mark.parametrize("name", ["softmax", "mean", "matmul", "softplus", "rsqrt", "max_pool"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 1e-2), ("bfloat16", 6e-2), ("float64", 1e-10)]
)
def test_other_float_types(name, dtype, tolerance, path):
    function, *shapes = (SPECIAL | ORDINARY)[name]
    assert_replays_alike(path, function, arguments_for(shapes, dtype), tolerance=tolerance)


def dead_unit_with_infinite_gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.nn.relu(x)
    return tape.gradient(y, x, tf.fill(x.shape, np.inf))


@pytest.mark.parametrize(
    ("function", "argument", "plain", "compiled"),
    [
        (dead_unit_with_infinite_gradient, np.float32([-1]), np.nan, 0),
        (tf.reduce_mean, np.full(4096, 100, "float16"), np.inf, 100),
    ],
)
def test_kernels_that_differ_under_xla(function, argument, plain, compiled, path):
    for is_compiled, expected in ((False, plain), (True, compiled)):
        with recording(path) as trace:
            result = tf.function(function, jit_compile=is_compiled)(argument)
            trace.output("result", result)
        np.testing.assert_array_equal(result, expected)
        np.testing.assert_array_equal(faithful_replay(path).outputs["result"], expected)


def test_denormals_are_flushed(path):
    with recording(path) as trace:
        trace.output("result", tf.math.log(tf.constant(np.full(64, 1e-40, "float32"))))
    assert (faithful_replay(path).outputs["result"] == -np.inf).all()


def test_an_op_without_a_rule_is_opaque_and_keeps_its_result(path):
    x = tf.abs(normal(5))
    with recording(path) as trace:
        expected = tf.math.igamma(x, x) * 2
        trace.output("result", expected)
    replayed = replay(path)
    assert [site["name"] for site in read_graph(path)["sites"] if "kind" in site] == ["Igamma"]
    assert replayed.report["ops"] == {"total": 2, "opaque": 1}
    np.testing.assert_array_equal(replayed.outputs["result"], expected)
