"""`nanhunt history` on a real TensorFlow training."""

import keras
import pytest
import tensorflow as tf

from simulated_runs import run_until_unstable
from tensorflow_helpers import normal


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_the_parameter_that_diverges_is_named(wrap, tmp_path):
    x = normal(64, 4)
    steady = tf.Variable(tf.ones((4, 1)), name="steady")
    bias = tf.Variable(tf.zeros(1), name="bias")
    wild = tf.Variable(tf.ones(3), name="wild")
    optimizer = keras.optimizers.SGD(0.1)

    def step(strength):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.matmul(x, steady) + bias - tf.sin(x[:, :1])))
            loss += strength * tf.reduce_sum(tf.square(wild))
        variables = [steady, bias, wild]
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    run_until_unstable(wrap(step), tmp_path, "wild")
