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


LOOP = """
import keras, tensorflow as tf
weight, mean = tf.Variable(1.0), keras.metrics.Mean()
generator = tf.random.Generator.from_seed(0)

@tf.function
def epoch(shares):
    total = last = 0.0
    for share in {shares}:
        with tf.GradientTape() as tape:
            last = weight**2 + tf.math.log(share) + {noise}
            scaled = last / 2
        weight.assign_sub(0.1 * tape.gradient(scaled, weight))
        total += last
        {statements}
    return {result}

for share in (0.5, 0.5, {share}, 0.5):
    epoch(tf.constant([0.5, share, 0.5]))
"""
LOOPS = {"while": "shares", "dataset": "tf.data.Dataset.from_tensor_slices(shares)"}


def record_loop(folder, shares, statements, result=None, share=-1.0, noise=0):
    fields = {"statements": statements, "result": result, "share": share, "noise": noise}
    return record_forked(folder, LOOP.format(shares=shares, **fields))


@pytest.mark.parametrize(
    ("shares", "statements", "result", "noise"),
    [
        (LOOPS["while"], "tf.print(last)", None, 0),
        (LOOPS["while"], "tf.print(last)", "last", 0),
        (LOOPS["dataset"], "tf.print(last)", "last", 0),
        (LOOPS["while"], "mean(last); tf.print(mean.result()); mean.reset_state()", None, 0),
        ("[shares[1]]", "tf.print(last)", None, "generator.normal(())"),
        ("[shares[1]]", "tf.print(last)", None, "tf.py_function(lambda: 0.0, [], tf.float32)"),
    ],
    ids=["loop", "last loss", "dataset", "reset metric", "generator", "python"],
)
def test_one_that_cannot_be_checked_is_not_called_clean(
    shares, statements, result, noise, tmp_path
):
    status, output = record_loop(tmp_path, shares, statements, result, noise=noise)
    assert status == 3
    assert "only prints or logs it" in output


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    ("statements", "result"),
    [
        ("tf.print(last)", "total"),
        ("mean(last); tf.print(last)", None),
        ("mean(last); tf.print(scaled)", None),
    ],
    ids=["sum", "metric", "scaled"],
)
def test_a_loop_that_adds_up_its_losses_is_checked(loop, statements, result, tmp_path_factory):
    healthy, failing = map(tmp_path_factory.mktemp, ("healthy", "failing"))
    assert record_loop(healthy, LOOPS[loop], statements, result, share=0.5)[0] == 0
    assert record_loop(failing, LOOPS[loop], statements, result)[0] == 4
    assert first_finding(failing / "traces")["cause"] == "log-of-nonpositive"


def test_a_loop_that_prints_something_else_is_clean(tmp_path):
    assert record_loop(tmp_path, LOOPS["while"], "tf.print(weight)", "last", share=0.5)[0] == 0


def test_a_printed_loss_is_checked_beside_a_returned_one(tmp_path):
    first, second = tf.Variable(1.0), tf.Variable(1.0)

    @tf.function
    def step(share):
        with tf.GradientTape(persistent=True) as tape:
            returned, printed = first**2, second**2 + tf.math.log(share)
        first.assign_sub(0.1 * tape.gradient(returned, first))
        second.assign_sub(0.1 * tape.gradient(printed, second))
        tf.print(printed)
        return returned

    watched = nanhunt.watch(step, path=tmp_path, diagnosis_seconds=0)
    watched(tf.constant(0.5))
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        watched(tf.constant(-1.0))
    assert first_finding(caught.value.trace)["cause"] == "log-of-nonpositive"
