"""Traces of TensorFlow steps that stay small."""

import keras
import pytest
import tensorflow as tf

import nanhunt
from helpers import bisect
from limit_checks import LIMIT, partial_finding

WIDTH, LAYERS, ROWS, BAD_ROW = 256, 6, 8, 5


def where_sqrt(drive):
    return tf.where(drive > 0, drive**0.5, 0.0)


def train(path, term, bad_gate, compile=tf.function, spoil=lambda optimizer: None, **options):
    tf.random.set_seed(0)
    weights = [tf.Variable(tf.random.normal((WIDTH, WIDTH)) / 16) for _ in range(LAYERS)]
    optimizer = keras.optimizers.AdamW(1e-4)
    optimizer.build(weights)

    @nanhunt.watch(path=path, diagnosis_seconds=0, **options)
    @compile
    def step(x, gate):
        with tf.GradientTape() as tape:
            for number, weight in enumerate(weights):
                x = tf.tanh(x @ weight)
                x = x + term((tf.abs(x) + 1) * gate) if number == LAYERS // 2 else x
            loss = tf.reduce_mean(x**2)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    x, gates = tf.random.normal((ROWS, WIDTH)), [[1.0]] * ROWS
    with pytest.raises(nanhunt.NonFiniteError):
        step(x, tf.constant(gates))
        spoil(optimizer)
        gates[BAD_ROW] = [bad_gate]
        step(x, tf.constant(gates))
        step.check()
    return path


both_ways = pytest.mark.parametrize("compile", [tf.function, lambda x: x], ids=["graph", "eager"])


@both_ways
def test_a_failure_before_the_update_has_no_moments(path, compile):
    finding = bisect(train(path, where_sqrt, -1, compile))["findings"][0]
    assert (finding["cause"], finding["samples"]) == ("unsafe-where", [BAD_ROW])
    assert finding["confirmed"] and finding["fix"]["verified"]
    assert path.stat().st_size < 4.5 * LAYERS * WIDTH * WIDTH


@both_ways
@pytest.mark.parametrize(
    ("cause", "term"), [("unsafe-where", where_sqrt), ("domain-error", tf.sqrt)]
)
def test_cause_and_row_within_the_limit(path, compile, cause, term):
    finding = partial_finding(train(path, term, -1, compile, max_trace_bytes=LIMIT))
    assert (finding["cause"], finding["samples"]) == (cause, [BAD_ROW])


def test_a_fault_of_the_update_within_the_limit(path):
    def spoil(optimizer):
        velocity = optimizer.variables[-1]
        velocity.assign(tf.tensor_scatter_nd_update(velocity.value, [[200, 7]], [-1.0]))

    finding = partial_finding(train(path, where_sqrt, 1, spoil=spoil, max_trace_bytes=LIMIT))
    assert (finding["cause"], finding["element"]) == ("domain-error", [200, 7])
