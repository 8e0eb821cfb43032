"""Trains a count model that turns loss scaling on midway, and never unscales the gradients."""

import keras
import numpy as np
import tensorflow as tf

SEED = 0
BATCH, SCALED_FROM = 128, 260
LOSS_SCALE = 1024.0
keras.utils.set_random_seed(SEED)
model = keras.Sequential(
    [
        keras.Input((32,)),
        keras.layers.Dense(96, "relu"),
        keras.layers.Dense(96, "relu"),
        keras.layers.Dense(4, "softplus"),
    ]
)
optimizer = keras.optimizers.Adam(0.006, beta_1=0.5)
scale = tf.Variable(1.0, trainable=False)


@tf.function
def train_step(x, counts):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.mean_squared_logarithmic_error(counts, model(x)))
        scaled = loss * scale
    optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
    return loss


def main():
    rng = np.random.default_rng(SEED)
    effect = 0.08 * rng.normal(size=(32, 4))
    for step in range(310):
        if step == SCALED_FROM:
            scale.assign(LOSS_SCALE)
        x = rng.normal(size=(BATCH, 32)).astype("f4")
        counts = rng.poisson(np.exp(2.5 + x @ effect)).astype("f4")
        print(f"step {step} loss {float(train_step(x, counts)):.5f}")


if __name__ == "__main__":
    main()
