"""Fits a classifier in one pass over a stream of measurements, in the order they were taken."""

import keras
import numpy as np

SEED = 0
CLASSES, FEATURES, BATCH, STEPS = 6, 16, 64, 300
keras.utils.set_random_seed(SEED)
rng = np.random.default_rng(SEED)
centres = rng.normal(size=(CLASSES, FEATURES))

model = keras.Sequential(
    [
        keras.Input((FEATURES,)),
        keras.layers.Dense(32, activation="tanh"),
        keras.layers.Dense(CLASSES, activation="softmax"),
    ]
)
model.compile(
    optimizer=keras.optimizers.SGD(0.02, momentum=0.9),
    loss=keras.losses.CategoricalCrossentropy(label_smoothing=0.05),
)


class PrintLoss(keras.callbacks.Callback):
    """Prints the loss of each batch, which Keras reports only as the epoch's running mean."""

    def on_epoch_begin(self, epoch, logs=None):
        self.total = 0.0

    def on_train_batch_end(self, batch, logs=None):
        total = logs["loss"] * (batch + 1)
        print(f"step {batch} loss {total - self.total:.4f}")
        self.total = total


def main(callbacks=()):
    labels = rng.integers(CLASSES, size=BATCH * STEPS)
    x = (centres[labels] + rng.normal(size=(len(labels), FEATURES))).astype("float32")
    x[200 * BATCH :] += 5.0
    targets = keras.utils.to_categorical(labels, CLASSES)
    model.fit(
        x, targets, batch_size=BATCH, shuffle=False, verbose=0, callbacks=[PrintLoss(), *callbacks]
    )


if __name__ == "__main__":
    main()
