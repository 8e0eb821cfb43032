"""Trains a detector of a rare class, whose few rows in a batch weigh ten times as much."""

import keras
import numpy as np
import tensorflow as tf

SEED = 0
BATCH = 64
keras.utils.set_random_seed(SEED)
model = keras.Sequential(
    [
        keras.Input((10,)),
        keras.layers.Dense(32, "relu"),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(1),
    ]
)
optimizer = keras.optimizers.RMSprop(0.004)
entropy = keras.losses.BinaryCrossentropy(from_logits=True)


@tf.function
def train_step(x, labels):
    with tf.GradientTape() as tape:
        loss = entropy(labels, model(x, training=True), sample_weight=1 + 9 * labels[:, 0])
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


def main():
    rng = np.random.default_rng(SEED)
    for step in range(400):
        labels = (rng.random((BATCH, 1)) < 0.06).astype("f4")
        x = rng.normal(size=(BATCH, 10)).astype("f4") + 0.7 * labels
        print(f"step {step} loss {float(train_step(x, labels)):.5f}")


if __name__ == "__main__":
    main()
