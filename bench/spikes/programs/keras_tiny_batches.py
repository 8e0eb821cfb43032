"""Trains a regressor on batches of three, with a warm-up from 0 and a staircase decay."""

import keras
import numpy as np
import tensorflow as tf

SEED = 0
FEATURES, BATCH, STEPS = 6, 3, 400
RATE, WARMUP = 0.01, 40
keras.utils.set_random_seed(SEED)
rng = np.random.default_rng(SEED)
response = rng.normal(size=(FEATURES, 1)) / FEATURES**0.5

model = keras.Sequential(
    [keras.Input((FEATURES,)), keras.layers.Dense(24, activation="elu"), keras.layers.Dense(1)]
)
optimizer = keras.optimizers.RMSprop(RATE)
optimizer.build(model.trainable_variables)


def make_batch():
    x = rng.normal(size=(BATCH, FEATURES))
    y = np.tanh(x @ response) + 0.4 * rng.normal(size=(BATCH, 1))
    return x.astype("float32"), y.astype("float32")


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


def main():
    for step in range(STEPS):
        optimizer.learning_rate = RATE * min(1.0, step / WARMUP) * 0.3 ** (step // 140)
        loss = train_step(*make_batch())
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
