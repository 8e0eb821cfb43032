"""Each private name of TensorFlow is taken away in turn."""

import pytest

from name_removal import Training, each_name
from nanhunt.tensorflow.internals import names

SCRIPT = """
import keras
import numpy as np
import tensorflow as tf

@tf.custom_gradient
def twice(x):
    return 2 * x, lambda gradient: 2 * gradient

def train(wrap, faulty):
    keras.utils.set_random_seed(0)
    layer = keras.layers.Dense(2)
    layer.build((4, 3))

    @tf.function
    def descend(x, scale):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.reduce_sum(twice(layer(x)) ** 2, 1) * scale) ** 0.5)
        layer.kernel.assign_sub(0.1 * tape.gradient(loss, layer.kernel))
        return loss

    def step(x, scale):
        return descend(x + tf.random.uniform((4, 3)), scale)

    scales = np.ones(20, "float32")
    scales[13] = not faulty
    data = tf.data.Dataset.from_tensor_slices((np.ones((20, 3), "float32"), scales))
    step = wrap(step)
    for number, batch in enumerate(data.map(lambda x, scale: (x / 2, scale)).batch(4)):
        step(*batch)
        if number == 2:
            print("weights", layer.kernel.numpy().tobytes().hex(), flush=True)
    getattr(step, "check", list)()
"""


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return Training(
        SCRIPT, ["tensorflow", "keras"], "singular-gradient", tmp_path_factory.mktemp("plain")
    )


def test_this_release_has_them_all():
    assert names.missing == {}


@each_name(names.listed)
def test_only_what_needs_it_is_lost(gone, loss, training, tmp_path):
    training.check(gone, loss, tmp_path)
