"""A graph whose loss shows only in a print, a summary or a Python function."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import nanhunt
from helpers import first_finding
from tensorflow_helpers import normal, record_forked, same_bits

SHOWS = {
    "print": tf.print,
    "summary": lambda loss: tf.summary.scalar("loss", loss, step=0),
    "python": lambda loss: tf.py_function(lambda _: None, [loss], []),
}
LAYERS = {
    "dropout": lambda: [keras.layers.Dropout(0.5), keras.layers.BatchNormalization()],
    "seeded draws": lambda: [keras.layers.Lambda(lambda x: tf.nn.dropout(x, 0.5), (3, 2))],
    "loop": lambda: [keras.layers.LSTM(2)],
    "branch": lambda: [
        keras.layers.Lambda(lambda x: tf.cond(x[0, 0, 0] > 0, lambda: x * x, lambda: -x), (3, 2))
    ],
}


def train(wrap, bad=None, show=tf.print, layers="dropout", way="plain"):
    keras.utils.set_random_seed(0)
    stack = [keras.Input((3, 2)), keras.layers.Dense(2), *LAYERS[layers](), keras.layers.Dense(1)]
    model, optimizer = keras.Sequential(stack), keras.optimizers.SGD()
    optimizer.build(model.trainable_variables)

    def update(x, shares):
        with tf.GradientTape() as tape:
            # The entropy of the targets has no gradient, and is NaN for a share of 0.
            entropy = tf.reduce_sum(shares * tf.math.log(shares))
            loss = tf.reduce_mean(model(x, training=True) ** 2) + entropy
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        show(loss)

    shares = np.float32([[0.5, 0 if number == bad else 0.5] for number in range(5)])
    batches = tf.data.Dataset.from_tensor_slices((normal(5, 4, 3, 2), shares))
    if way == "iterator":
        step, iterator = wrap(tf.function(lambda data: update(*next(data)))), iter(batches)
        for _ in shares:
            step(iterator)
    else:
        inner = tf.function(update) if way == "nested" else update
        step = wrap(tf.function(lambda *batch: inner(*batch)))
        for batch in batches:
            step(*batch)
    return model.get_weights()


@pytest.mark.parametrize(
    "kind",
    [
        *({"show": show} for show in SHOWS.values()),
        *({"layers": name} for name in [*LAYERS][1:]),
        *({"way": way} for way in ("nested", "iterator")),
    ],
    ids=[*SHOWS, *[*LAYERS][1:], "nested", "iterator"],
)
def test_it_is_checked_and_the_training_keeps_its_bits(kind, tmp_path):
    def watched(step):
        return nanhunt.watch(step, path=tmp_path / "traces", diagnosis_seconds=0)

    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        assert same_bits(train(watched, **kind), train(lambda step: step, **kind))
        with pytest.raises(nanhunt.NonFiniteError) as caught:
            train(watched, bad=3, **kind)
    finding = first_finding(caught.value.trace)
    assert (finding["step"], finding["cause"]) == (3, "log-of-nonpositive")


def test_record_checks_it_in_a_function_that_only_gives_gradients(tmp_path):
    script = """
import tensorflow as tf
weight = tf.Variable(1.0)

@tf.function
def gradient_of(share):
    with tf.GradientTape() as tape:
        loss = weight**2 + tf.math.log(share)
    tf.print(loss)
    return tape.gradient(loss, weight)

for share in (0.5, 0.5, 0.0, 0.5):
    weight.assign_sub(0.1 * gradient_of(tf.constant(share)))
"""
    assert record_forked(tmp_path, script)[0] == 4
    finding = first_finding(tmp_path / "traces")
    assert (finding["step"], finding["cause"]) == (2, "log-of-nonpositive")
