"""A tf.function that reads a dataset which is shuffled anew each time."""

import numpy as np
import pytest
import tensorflow as tf

import nanhunt
from helpers import bisect
from tensorflow_helpers import record_forked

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
