"""Datasets that change by being read, as one that is shuffled anew each time does."""

import numpy as np
import pytest
import tensorflow as tf

import nanhunt
from helpers import bisect
from tensorflow_helpers import record_forked, run_forked

TRAINING = """
import tensorflow as tf
data = tf.data.Dataset.from_tensor_slices([-1.0] + [1.0] * 15).shuffle(16, seed=1).take(COUNT)
weight = tf.Variable(0.0)

@tf.function
def total(start):
    return data.reduce(start, lambda so_far, x: so_far + tf.sqrt(x))

for _ in range(100):
    with tf.GradientTape() as tape:
        loss = (weight - total(tf.constant(0.0))) ** 2
    weight.assign_sub(0.1 * tape.gradient(loss, weight))
"""


@pytest.mark.parametrize(
    ("count", "cause", "op"),
    [(1, "unknown", "total"), (16, "domain-error", "Sqrt")],
    ids=["another element the second time", "all elements each time"],
)
def test_an_op_inside_is_blamed_only_if_it_fails_again(count, cause, op, tmp_path):
    assert record_forked(tmp_path, TRAINING.replace("COUNT", str(count)))[0] == 4
    (finding,) = bisect(tmp_path / "traces")["findings"]
    assert (finding["cause"], finding["op"]["name"]) == (cause, op)


def orders(wrap, mask):
    data = tf.data.Dataset.range(16, output_type=tf.float32).shuffle(16, seed=1).take(1)
    weight = tf.Variable(1.0)

    @tf.function
    def step(start):
        first = data.reduce(start, tf.add)
        with tf.GradientTape() as tape:
            loss = (weight - first) ** 2
        weight.assign_sub(0.1 * tape.gradient(loss, weight))
        return tf.where([True, False], first, mask)

    step = wrap(step)
    return [float(step(tf.constant(0.0))[0]) for _ in range(6)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("mask", "options"), [(0.0, {"keep_every": 2}), (-np.inf, {})], ids=["kept steps", "a mask"]
)
def test_a_healthy_training_keeps_its_order(mask, options, tmp_path):
    def watched(step):
        return nanhunt.watch(step, path=tmp_path, diagnosis_seconds=0, **options)

    assert orders(watched, mask) == orders(lambda step: step, mask)


SKIPS = """
import numpy as np, tensorflow as tf
values = tf.data.Dataset.from_tensor_slices(np.float32([[1], [-1], *[[2]] * 10]))
numpy_noise, own_noise = np.random.default_rng(0), tf.random.Generator.from_seed(0)
scale = lambda x: x * np.float32(numpy_noise.random())
data = DATA.map(tf.math.log).batch(2)
weight = tf.Variable(0.0)

@tf.function
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((weight - x) ** 2)
    gradient = tape.gradient(loss, weight)
    if tf.math.is_finite(loss):
        weight.assign_sub(0.1 * gradient)
    return loss

losses = [float(step(x)) for _ in range(2) for x in data]
step(tf.ones((2, 1)))
print("losses", losses)
"""
STATEFUL = {
    "python": "values.map(lambda x: tf.reshape(tf.numpy_function(scale, [x], 'float32'), [1]))",
    "generator": "values.map(lambda x: x * own_noise.uniform([]))",
    "shuffle": "values.shuffle(4, seed=1).batch(1).unbatch()",
}


def printed_losses(output):
    (line,) = (line for line in output.splitlines() if line.startswith("losses"))
    return line


@pytest.mark.parametrize("name", STATEFUL)
def test_the_trace_of_a_handled_step_leaves_the_pipeline_alone(name, tmp_path):
    script = SKIPS.replace("DATA", STATEFUL[name])
    status, output = record_forked(tmp_path, script)
    assert status == 0 and bisect(tmp_path / "traces")["findings"][0]["handled"]
    assert printed_losses(output) == printed_losses(run_forked(tmp_path / "alone", script)[1])


SCORES = """
import nanhunt, tensorflow as tf
data = tf.data.Dataset.range(16, output_type=tf.float32).shuffle(16, seed=1).take(1)
step = WRAP(tf.function(lambda start: tf.where([True, False], data.reduce(start, tf.add), -1e999)))
print("losses", [float(step(tf.constant(0.0))[0]) for _ in range(6)])
"""


def test_a_mask_is_not_told_from_a_fault_at_the_cost_of_the_order(tmp_path):
    alone = run_forked(tmp_path / "alone", SCORES.replace("WRAP", ""))
    watched = run_forked(tmp_path / "watch", SCORES.replace("WRAP", "nanhunt.watch"))
    recorded = record_forked(tmp_path / "record", SCORES.replace("WRAP", ""))
    assert (watched[0], recorded[0]) == (0, 3)
    assert printed_losses(watched[1]) == printed_losses(recorded[1]) == printed_losses(alone[1])
    assert bisect(tmp_path / "watch" / "nanhunt-traces")["verdict"] == "inconclusive"
