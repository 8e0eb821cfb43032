"""`nanhunt record` on TensorFlow programs: what counts as a step. Each run imports TensorFlow."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from helpers import bisect, first_finding, read_summary

SCRIPTS = Path(__file__).parents[2] / "bench" / "accuracy" / "tensorflow"
CAUGHT = 4
# The slope of the loss is infinite at row 13.
PRELUDE = """
import numpy as np
import tensorflow as tf

table = np.random.default_rng(0).uniform(1, 2, (24, 3)).astype("float32")
table[13] = 0
weight = tf.Variable(tf.random.stateless_uniform([3], [1, 2], 1, 2))


def gradient(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.sqrt(x * weight))
    return tape.gradient(loss, weight)
"""
# Each with the step and the row of the failure.
PROGRAMS = {
    "update by hand on slices of a tensor": (
        """
        data, speed = tf.constant(table) * 2, tf.zeros(3)
        for start in range(0, 24, 4):
            speed = 0.9 * speed + gradient(data[start : start + 4])
            weight.assign_sub(0.01 * speed)
        """,
        3,
        1,
    ),
    "accumulation for an optimizer": (
        """
        import keras

        optimizer = keras.optimizers.Adam()
        for first, second in table.reshape(3, 2, 4, 3):
            optimizer.apply([gradient(first) + gradient(second)], [weight])
        """,
        1,
        1,
    ),
    "compiled gradients with a compiled update": (
        """
        compute, update = tf.function(gradient), tf.function(lambda g: weight.assign_sub(0.01 * g))
        for batch in tf.data.Dataset.from_tensor_slices(table).batch(3):
            update(compute(batch))
        """,
        4,
        1,
    ),
    "a compiled step on an iterator, with a metric between steps": (
        """
        step = tf.function(lambda batches: weight.assign_sub(0.01 * gradient(next(batches))))
        seen = tf.Variable(0)
        count = tf.function(lambda: seen.assign_add(1))
        batches = iter(tf.data.Dataset.from_tensor_slices(table).batch(5))
        for _ in range(4):
            step(batches)
            count()
        """,
        2,
        3,
    ),
}


def record(folder, script, *options):
    command = ["nanhunt", "record", "-o", "traces", *options, "--", sys.executable, script]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def write_script(folder, body):
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(body))
    return "train.py"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.full] if number else [])
        for number, name in enumerate(PROGRAMS)
    ],
)
def test_steps_are_found(name, tmp_path):
    body, step, row = PROGRAMS[name]
    done = record(tmp_path, write_script(tmp_path, body))
    assert done.returncode == CAUGHT, done.stderr
    finding = first_finding(tmp_path / "traces")
    assert (finding["cause"], finding["step"]) == ("singular-gradient", step)
    assert finding["samples"] == [row]


LOOP = """
import sys

prices = np.full((8, 3), 2, "float32")
prices[5, 1] = 0
try:
    for price in prices:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(weight - tf.math.log(price)))
        {before}
        slope = tape.gradient(loss, weight)
        {update}
        np.save("weight.npy", weight.numpy())
finally:
    np.save("weight.npy", weight.numpy())
"""
UPDATE = "weight.assign_sub(0.1 * slope)"
# What comes before the gradient, the update, the options, the status, and whether it is handled.
REACTIONS = {
    "none": ("", UPDATE, [], CAUGHT, False),
    "exit": ("if not np.isfinite(float(loss)): sys.exit(1)", UPDATE, [], CAUGHT, False),
    "continue": ("if not tf.math.is_finite(loss): continue", UPDATE, [], 0, True),
    "where": ("", "weight.assign_sub(tf.where(tf.math.is_finite(slope), slope, 0.0))", [], 0, True),
    "told to skip": ("", UPDATE, ["--on-failure", "skip"], CAUGHT, False),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x == "none" else [pytest.mark.full]) for x in REACTIONS]
)
def test_an_eager_loop_with_a_bad_loss(name, tmp_path):
    before, update, options, status, is_handled = REACTIONS[name]
    script = write_script(tmp_path, LOOP.format(before=before, update=update))
    done = record(tmp_path, script, *options)
    assert done.returncode == status, done.stderr
    assert np.isfinite(np.load(tmp_path / "weight.npy")).all()
    finding = first_finding(tmp_path / "traces")
    assert (finding["cause"], finding["step"]) == ("log-of-nonpositive", 5)
    assert bool(read_summary(finding["trace"]).get("handled")) == is_handled


@pytest.mark.full
@pytest.mark.parametrize("last_line", ["", "print(shares); del shares"], ids=["held", "printed"])
def test_a_program_that_never_trains_fails_at_exit(last_line, tmp_path):
    body = f"rows = tf.constant(table)\nshares = rows / tf.reduce_sum(rows, 1, True)\n{last_line}"
    assert record(tmp_path, write_script(tmp_path, body)).returncode == CAUGHT
    assert first_finding(tmp_path / "traces")["cause"] == "divide-by-zero"


@pytest.mark.full
def test_a_training_in_another_thread_is_admitted(tmp_path):
    body = """
    import threading

    threading.Thread(target=lambda: weight.assign_sub(gradient(table))).start()
    """
    assert record(tmp_path, write_script(tmp_path, body)).returncode == 3


@pytest.mark.full
def test_the_fit_of_tf_keras_is_recorded(tmp_path):
    body = """
    import tf_keras

    model = tf_keras.Sequential([tf_keras.layers.Dense(1)])
    model.compile("sgd", lambda y, predicted: tf.square(predicted - tf.math.log(y)))
    model.fit(table, table[:, :1], 4, shuffle=False, verbose=0)
    """
    assert record(tmp_path, write_script(tmp_path, body)).returncode == CAUGHT
    finding = first_finding(tmp_path / "traces")
    assert (finding["step"], finding["samples"]) == (3, [1])


def test_without_gradients_a_step_is_an_element(tmp_path):
    assert record(tmp_path, SCRIPTS / "core_dataset_map_log_offsets.py").returncode == CAUGHT
    finding = first_finding(tmp_path / "traces")
    assert (finding["cause"], finding["phase"], finding["step"]) == (
        "log-of-nonpositive",
        "input",
        0,
    )
    assert finding["location"]["code"].strip() == "log_grid = tf.math.log(GRID)"


@pytest.mark.full
def test_a_batch_of_keras_is_a_step(tmp_path):
    assert record(tmp_path, SCRIPTS / "core_keras_predict_periods.py").returncode == CAUGHT
    finding = first_finding(tmp_path / "traces")
    assert (finding["cause"], finding["step"]) == ("divide-by-zero", 1)


@pytest.mark.full
def test_an_op_that_raises_is_caught(tmp_path):
    assert record(tmp_path, SCRIPTS / "core_embedding_ratings.py").returncode == CAUGHT
    finding = first_finding(tmp_path / "traces")
    assert (finding["cause"], finding["step"], finding["samples"]) == ("index-out-of-range", 2, [3])


@pytest.mark.full
def test_a_healthy_program_prints_what_it_prints_alone(tmp_path):
    body = """
    tf.random.set_seed(0)
    noisy = lambda: weight.assign_sub(0.01 * gradient(table[:4] + tf.random.uniform([4, 3])))
    for step in (noisy, tf.function(noisy), noisy, tf.function(noisy)):
        print(step().numpy().tobytes())
    """
    script = write_script(tmp_path, body)
    alone = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    done = record(tmp_path, script, "--from-step", "1", "--keep-every", "1")
    assert (done.returncode, done.stdout) == (0, alone.stdout)
    assert [read_summary(trace)["step"] for trace in sorted(tmp_path.rglob("*.h5"))] == [1, 2, 3]
    assert bisect(tmp_path / "traces")["verdict"] == "clean"
