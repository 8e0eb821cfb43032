"""Trains a small convolutional network to tell the direction of stripes, batch by batch."""

import keras
import numpy as np

SEED = 0
SIDE, CLASSES, BATCH, STEPS = 10, 4, 32, 240
keras.utils.set_random_seed(SEED)
rng = np.random.default_rng(SEED)

model = keras.Sequential(
    [
        keras.Input((SIDE, SIDE, 1)),
        keras.layers.Conv2D(8, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(CLASSES),
    ]
)
model.compile(
    optimizer=keras.optimizers.SGD(0.03, momentum=0.9),
    loss=keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1),
)


def make_batch(step):
    labels = rng.integers(CLASSES, size=BATCH)
    angle = (labels * np.pi / CLASSES)[:, None, None]
    rows, columns = np.mgrid[:SIDE, :SIDE]
    phase = rng.uniform(0, 2 * np.pi, (BATCH, 1, 1))
    stripes = np.sin(1.5 * (rows * np.cos(angle) + columns * np.sin(angle)) + phase)
    images = np.clip(0.5 + 0.3 * stripes + 0.15 * rng.normal(size=stripes.shape), 0, 1)
    if step == 187:
        images[19] = np.round(255 * images[19])
    return images[..., None].astype("float32"), np.eye(CLASSES, dtype="float32")[labels]


def train_step(images, labels):
    # Keras would otherwise return the mean since the last reset.
    model.reset_metrics()
    return model.train_on_batch(images, labels)


def main():
    for step in range(STEPS):
        loss = train_step(*make_batch(step))
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
