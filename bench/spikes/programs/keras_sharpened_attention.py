"""Trains Keras attention to smooth noisy curves, while its queries are sharpened without end."""

import keras
import numpy as np
import tensorflow as tf

SEED = 0
LENGTH, WIDTH, BATCH = 12, 16, 24
HIGHEST_GAIN = 1e9
keras.utils.set_random_seed(SEED)
curve, gain = keras.Input((LENGTH, 3)), keras.Input((1, 1))
hidden = keras.layers.Dense(WIDTH)(curve)
mixed = keras.layers.MultiHeadAttention(2, 8, name="smooth")(hidden * gain, hidden)
model = keras.Model([curve, gain], keras.layers.Dense(1)(mixed))
optimizer = keras.optimizers.Adamax(0.02)
huber = keras.losses.Huber()


@tf.function
def train_step(inputs, gains, clean):
    with tf.GradientTape() as tape:
        loss = huber(clean, model([inputs, gains], training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


def main():
    rng = np.random.default_rng(SEED)
    angle = np.tile(np.linspace(0, 2 * np.pi, LENGTH, endpoint=False), (BATCH, 1))
    for step in range(300):
        clean = np.sin(angle + rng.uniform(0, 6.3, (BATCH, 1))) + rng.normal(size=(BATCH, 1))
        noisy = clean + 0.7 * rng.normal(size=clean.shape)
        inputs = np.stack([noisy, np.sin(angle), np.cos(angle)], -1).astype("f4")
        gains = np.full((BATCH, 1, 1), min(1.04 ** max(step - 60, 0), HIGHEST_GAIN), "f4")
        loss = train_step(inputs, gains, clean[..., None].astype("f4"))
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
