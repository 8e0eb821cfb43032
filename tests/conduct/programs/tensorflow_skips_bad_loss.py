"""As skips_bad_loss.py, in TensorFlow: the traced step leaves out the update when the loss is bad.
It is handled."""

import numpy as np
import tensorflow as tf

import nanhunt

weight = tf.Variable(tf.zeros((4, 1)))


@nanhunt.watch
@tf.function
def train_step(x, price):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(x @ weight - tf.math.log(price)))
    gradient = tape.gradient(loss, weight)
    if tf.math.is_finite(loss):
        weight.assign_sub(0.01 * gradient)
    return loss


generator = np.random.default_rng(0)
for step in range(80):
    price = generator.random((8, 1), np.float32) + 1
    if step % 10 == 5:
        price[2] = 0
    print(step, float(train_step(generator.random((8, 4), np.float32), price)))
np.save("final.npy", weight.numpy())
