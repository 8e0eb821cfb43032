"""Trains a regressor with RMSprop, and later a decoder that rebuilds its input as well."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

SEED = 0
FEATURES, WIDTH, BATCH, STEPS = 8, 64, 64, 300
keras.utils.set_random_seed(SEED)
rng = np.random.default_rng(SEED)
response = rng.normal(size=(FEATURES, 2)) / FEATURES**0.5

inputs = keras.Input((FEATURES,))
code = layers.Dense(WIDTH, activation="tanh", name="encoder")(inputs)
hidden = layers.Dense(4 * WIDTH, activation="relu", name="decoder_hidden")(code)
model = keras.Model(
    inputs,
    [
        layers.Dense(2, name="head")(code),
        layers.Dense(FEATURES, name="decoder_out")(hidden),
    ],
)
schedule = keras.optimizers.schedules.CosineDecay(
    0.0, decay_steps=3000, warmup_target=0.005, warmup_steps=60
)
optimizer = keras.optimizers.RMSprop(schedule, rho=0.999, epsilon=1e-12)
optimizer.build(model.trainable_variables)


def make_batch():
    x = rng.normal(size=(BATCH, FEATURES))
    target = x @ response + 0.4 * rng.normal(size=(BATCH, 2))
    return x.astype("float32"), target.astype("float32")


@tf.function
def train_step(x, target, decoder_weight):
    with tf.GradientTape() as tape:
        prediction, rebuilt = model(x, training=True)
        loss = tf.reduce_mean(tf.square(prediction - target))
        loss += decoder_weight * tf.reduce_mean(tf.square(rebuilt - x))
    grads = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=False))
    return loss


def main():
    for step in range(STEPS):
        decoder_weight = tf.constant(0.03 if step >= 210 else 0.0)
        loss = train_step(*make_batch(), decoder_weight)
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
