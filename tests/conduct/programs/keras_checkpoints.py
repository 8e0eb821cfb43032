"""As lightning_checkpoints.py, in Keras: one file is replaced every 100 batches, and the gradient
is NaN just before the fourth time. The last good weights must survive."""

import keras
import numpy as np
import tensorflow as tf

import nanhunt.keras


def rate_loss(offset, prediction):
    drive = offset + prediction
    return tf.where(drive > 0, drive**0.5, 0.0)


keras.utils.set_random_seed(0)
model = keras.Sequential(
    [keras.Input((256,)), keras.layers.Dense(512, "tanh"), keras.layers.Dense(1, "tanh")]
)
model.compile(keras.optimizers.Adam(1e-4), rate_loss)
rows = np.random.rand(8 * 450, 256).astype("float32")
offsets = np.full((8 * 450, 1), 2, "float32")
offsets[8 * 399 + 4] = -3
saver = keras.callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True, save_freq=100)
callbacks = [saver]
callbacks.insert(0, nanhunt.keras.Watch())
model.fit(rows, offsets, batch_size=8, shuffle=False, verbose=0, callbacks=callbacks)
