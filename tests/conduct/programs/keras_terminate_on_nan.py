"""TerminateOnNaN ends `fit` quietly at a bad loss, and alone the program exits 0. It is a
failure."""

import keras
import numpy as np
import tensorflow as tf

import nanhunt.keras


def log_price_loss(price, prediction):
    return tf.square(prediction - tf.math.log(price))


keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.01), log_price_loss)
rows = np.random.rand(8 * 30, 4).astype("float32")
prices = np.random.rand(8 * 30, 1).astype("float32") + 1
prices[8 * 17 + 2] = 0
callbacks = [keras.callbacks.TerminateOnNaN()]
callbacks.append(nanhunt.keras.Watch())
model.fit(rows, prices, batch_size=8, shuffle=False, verbose=0, callbacks=callbacks)
