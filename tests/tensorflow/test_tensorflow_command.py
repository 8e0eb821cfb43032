"""`nanhunt record` on TensorFlow programs: what counts as a step. Each run imports TensorFlow."""

import subprocess
import sys
import textwrap
from pathlib import Path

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


@pytest.mark.full
def test_a_session_is_said_to_be_out_of_scope(tmp_path):
    (tmp_path / "train.py").write_text(
        "import tensorflow.compat.v1 as tf\n"
        "tf.disable_eager_execution()\n"
        "print(tf.Session().run(tf.log(-1.0)))\n"
    )
    done = record(tmp_path, "train.py")
    assert (done.returncode, done.stdout) == (3, "nan\n")
    assert "nanhunt does not record tf.compat.v1.Session" in done.stderr
