"""`nanhunt.keras.Watch` in the `fit` of `tf_keras`."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import nanhunt
from helpers import bisect, first_finding, marked_line
from tensorflow_helpers import same_bits

OPTIONS = {
    "plain": {},
    "several steps": {"steps_per_execution": 3},
    "eager with a fused optimizer": {"run_eagerly": True},
}
each_way = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def log_loss(price, predicted):
    return tf.square(predicted - tf.math.log(price))  # log


def fit(options, callbacks, bad_row=None):
    tf_keras.utils.set_random_seed(0)
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [layers.Dense(4, input_shape=(3,)), layers.Dropout(0.2), layers.Dense(1)]
    )
    optimizers = tf_keras.optimizers.legacy if options.get("run_eagerly") else tf_keras.optimizers
    model.compile(optimizers.Adam(), log_loss, **options)
    x, y = np.random.rand(26, 3).astype("float32"), np.full((26, 1), 2, "float32")
    if bad_row is not None:
        y[bad_row] = 0
    model.fit(x, y, 4, 2, 0, callbacks, validation_data=(x, y), shuffle=False)  # fit
    return [*model.get_weights(), model.predict(x, 4, 0, callbacks=callbacks)]


@each_way
def test_healthy_training_keeps_its_bits(options, tmp_path):
    assert same_bits(fit(options, []), fit(options, [nanhunt.keras.Watch(path=tmp_path)]))
    assert bisect(tmp_path)["verdict"] == "clean"


@each_way
def test_fit_is_stopped_at_the_bad_batch(options, tmp_path):
    with pytest.raises(nanhunt.NonFiniteError):
        fit(options, [nanhunt.keras.Watch(path=tmp_path, diagnosis_seconds=0)], bad_row=4 * 4 + 1)
    finding = first_finding(tmp_path)
    assert (finding["step"], finding["samples"]) == (4, [1])
    assert finding["cause"] == "log-of-nonpositive"
    # An eager loss runs as the copy that AutoGraph has made of it, whose lines are not the user's.
    assert finding["location"]["line"] == marked_line("fit" if "run_eagerly" in options else "log")
