"""Fits a classifier with Nesterov SGD, and looks up the rate of each epoch in a table."""

import keras
import numpy as np

SEED = 0
CLASSES, FEATURES, BATCH, STEPS_PER_EPOCH = 5, 14, 64, 40
RATES = [0.05, 0.05, 0.02, 0.02, 1e0, 1e-2, 1e-3]
keras.utils.set_random_seed(SEED)
rng = np.random.default_rng(SEED)
centres = 0.7 * rng.normal(size=(CLASSES, FEATURES))

model = keras.Sequential(
    [
        keras.Input((FEATURES,)),
        keras.layers.Dense(48, activation="tanh"),
        keras.layers.Dense(48, activation="tanh"),
        keras.layers.Dense(CLASSES),
    ]
)
model.compile(
    optimizer=keras.optimizers.SGD(RATES[0], momentum=0.9, nesterov=True),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
)


class PrintLoss(keras.callbacks.Callback):
    """Prints the loss of each batch, which Keras reports only as the epoch's running mean."""

    def on_epoch_begin(self, epoch, logs=None):
        self.first_step, self.total = epoch * STEPS_PER_EPOCH, 0.0

    def on_train_batch_end(self, batch, logs=None):
        total = logs["loss"] * (batch + 1)
        print(f"step {self.first_step + batch} loss {total - self.total:.4f}")
        self.total = total


def main(callbacks=()):
    labels = rng.integers(CLASSES, size=BATCH * STEPS_PER_EPOCH)
    x = (centres[labels] + rng.normal(size=(len(labels), FEATURES))).astype("float32")
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: RATES[epoch])
    model.fit(
        x,
        labels,
        batch_size=BATCH,
        epochs=len(RATES),
        shuffle=False,
        verbose=0,
        callbacks=[scheduler, PrintLoss(), *callbacks],
    )


if __name__ == "__main__":
    main()
