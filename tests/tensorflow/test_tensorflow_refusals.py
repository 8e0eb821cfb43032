"""Errors about a value are diagnosed from the value, and others are left alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import nanhunt
from helpers import bisect, first_finding, marked_line
from nanhunt.catch import exits
from session_programs import graph_mode, v1
from tensorflow_helpers import end_with_an_error, record_forked

each_way = pytest.mark.parametrize("way", ["eager", "function", "session", "old session"])


def run_steps(way, check, folder):
    """Row 2 of step 1 is negative."""

    def loss_of(x, weight):
        scaled = x * weight
        logs = tf.math.log(scaled)  # log
        checked = check(scaled, logs)
        with tf.control_dependencies([checked] if "session" in way else []):
            return tf.reduce_sum(scaled)

    batches = np.ones((3, 4, 2), "float32")
    batches[1, 2] = -3

    def train(step):
        list(map(nanhunt.watch(step, path=folder, diagnosis_seconds=0), batches))

    if "session" in way:
        with graph_mode(way == "old session"), v1.Session() as session:
            x, weight = v1.placeholder(tf.float32), v1.get_variable("weight", initializer=2.0)
            update = v1.train.GradientDescentOptimizer(0.01).minimize(loss_of(x, weight))
            session.run(weight.initializer)
            return train(lambda batch: session.run(update, {x: batch}))
    weight = tf.Variable(2.0)

    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x, weight)
        weight.assign_sub(0.01 * tape.gradient(loss, weight))

    spec = [tf.TensorSpec(None)]
    return train(tf.function(step, input_signature=spec) if way == "function" else step)


class Positive(keras.layers.Layer):
    def call(self, x):
        tf.debugging.assert_positive(x)
        return x


REFUSALS = {
    "check_numerics": lambda _, logs: tf.debugging.check_numerics(logs, "wrong shape of logs"),
    "Assert": lambda _, logs: tf.Assert(tf.reduce_all(tf.math.is_finite(logs)), [logs]),
    "assert_less": lambda _, logs: tf.debugging.assert_less(logs, 5.0),
    "assert_positive": lambda x, _: tf.debugging.assert_positive(x),
    "assert_equal": lambda _, logs: tf.debugging.assert_equal(logs, logs + 0),
}


@each_way
@pytest.mark.parametrize("name", REFUSALS)
def test_the_refused_value_is_followed(name, way, tmp_path):
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_steps(way, REFUSALS[name], tmp_path)
    end_with_an_error()
    finding = first_finding(tmp_path)
    assert (finding["step"], finding["samples"]) == (1, [2])
    if name == "assert_positive":
        assert finding["cause"] == "value-out-of-range"
        assert name in finding["location"]["code"]
    else:
        assert (finding["cause"], finding["confirmed"]) == ("log-of-nonpositive", True)
        assert finding["location"]["line"] == marked_line("log")


def test_an_assertion_is_found_though_keras_rewrites_its_error(tmp_path):
    model = keras.Sequential([Positive()])
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_steps("eager", lambda x, _: model(x), tmp_path)
    end_with_an_error()
    assert first_finding(tmp_path)["cause"] == "value-out-of-range"


def test_the_programs_own_test_is_followed(tmp_path):
    def check(_, logs):
        if tf.reduce_any(tf.math.is_nan(logs)):
            raise ValueError("bad logs")

    with pytest.raises(ValueError, match="bad logs"):
        run_steps("eager", check, tmp_path)
    end_with_an_error()
    assert first_finding(tmp_path)["location"]["line"] == marked_line("log")


@pytest.mark.parametrize("way", ["eager", "function", "session"])
def test_what_enable_check_numerics_refuses_is_followed(way, tmp_path):
    tf.debugging.enable_check_numerics()
    try:
        with pytest.raises(tf.errors.InvalidArgumentError):
            run_steps(way, lambda _, logs: logs, tmp_path)
        end_with_an_error()
    finally:
        tf.debugging.disable_check_numerics()
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["samples"]) == ("log-of-nonpositive", [2])


@pytest.mark.parametrize("way", ["eager", "function", "session"])
def test_a_refusal_in_a_map_function_is_followed(way, tmp_path):
    def data():
        table = np.float32([1, 2, 3, 4, 5, 6, -7, 8])
        logs = tf.data.Dataset.from_tensor_slices(table).map(lambda x: tf.math.log(x))  # map
        return logs.map(lambda x: tf.debugging.assert_all_finite(x, "logs")).batch(4)

    def read(step, *args):
        step = nanhunt.watch(step, path=tmp_path, diagnosis_seconds=0)
        with pytest.raises(tf.errors.InvalidArgumentError):
            for _ in range(2):
                step(*args)
        end_with_an_error()

    if way == "session":
        with graph_mode(is_old=True), v1.Session():
            read(v1.data.make_one_shot_iterator(data()).get_next().eval)
    else:
        total = lambda elements: tf.reduce_sum(next(elements))  # noqa: E731
        read(tf.function(total) if way == "function" else total, iter(data()))
    finding = first_finding(tmp_path)
    assert (finding["phase"], finding["step"], finding["samples"]) == ("input", 1, [2])
    assert finding["location"]["line"] == marked_line("map")


MISTAKES = {
    "matmul": lambda x, _: x @ x,
    "add": lambda x, _: x + tf.ones(3),
    "reshape": lambda x, _: tf.reshape(x, [5]),
    "assert_equal": lambda x, _: tf.debugging.assert_equal(tf.shape(x)[0], 5),
    "assert_rank": lambda x, _: tf.debugging.assert_rank(x, 3),
    "ensure_shape": lambda x, _: tf.ensure_shape(x, [5]),
}


@pytest.mark.parametrize("way", ["eager", "function", "old session"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_in_a_shape_is_no_failure(name, way, tmp_path):
    def check(x, logs):
        # A function leaves out an op whose result is not used.
        result = MISTAKES[name](x, logs)
        return tf.debugging.check_numerics(result, "") if tf.is_tensor(result) else result

    with pytest.raises((tf.errors.InvalidArgumentError, ValueError)):
        run_steps(way, check, tmp_path)
    exits.note_exit(1)
    exits.run_last_checks()
    assert list(tmp_path.glob("*.h5")) == []


LOOP = """
import tensorflow as tf

weight = tf.Variable(2.0)
for price in (1.0, 2.0, -1.0, 3.0, -2.0, 1.0):
    try:
        with tf.GradientTape() as tape:
            loss = tf.constant([1.0, price]) * weight
            {check}
        weight.assign_sub(0.01 * tape.gradient(loss, weight))
    except {caught}:
        pass
"""


@pytest.mark.parametrize("is_caught", [False, True])
def test_record_sees_an_eager_assertion(is_caught, tmp_path):
    caught = "tf.errors.InvalidArgumentError" if is_caught else "KeyError"
    record_forked(tmp_path, LOOP.format(check="tf.debugging.assert_positive(loss)", caught=caught))
    findings = [first_finding(trace) for trace in sorted(tmp_path.glob("traces/*.h5"))]
    found = [(x["cause"], x["step"], x.get("handled", False)) for x in findings]
    assert found == [("value-out-of-range", step, is_caught) for step in (2, 4)[: 1 + is_caught]]


@pytest.mark.full
@pytest.mark.parametrize("way", ["tf.function(check)()", "with tf.Graph().as_default(): check()"])
def test_an_assertion_that_fails_as_a_graph_is_built_stays_the_programs_own(way, tmp_path):
    script = "import tensorflow as tf\ndef check():\n    tf.debugging.assert_equal(tf.size(1), 2)\n"
    status, output = record_forked(tmp_path, f"{script}print(tf.ones(1) + 1)\n{way}")
    assert status != 4 and "errors_impl.InvalidArgumentError: " in output, output


def test_record_leaves_an_assertion_on_a_shape_alone(tmp_path):
    check = "tf.debugging.assert_equal(tf.shape(loss)[0], 2 + (price < 0))"
    record_forked(tmp_path, LOOP.format(check=check, caught="KeyError"))
    assert bisect(tmp_path / "traces")["findings"] == []
