"""Fits a classifier for many epochs on 578 rows, so that each epoch ends with a batch of two."""

import keras
import numpy as np
import tensorflow as tf

SEED = 0
CLASSES, FEATURES, ROWS, BATCH, EPOCHS = 5, 10, 578, 32, 16
keras.utils.set_random_seed(SEED)
rng = np.random.default_rng(SEED)
centres = 0.8 * rng.normal(size=(CLASSES, FEATURES))

model = keras.Sequential(
    [
        keras.Input((FEATURES,)),
        keras.layers.Dense(24, activation="relu"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(CLASSES, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy", metrics=["accuracy"])


class PrintLoss(keras.callbacks.Callback):
    """Prints the loss of each batch, which Keras reports only as the epoch's running mean."""

    def on_train_begin(self, logs=None):
        self.step = 0

    def on_epoch_begin(self, epoch, logs=None):
        self.rows, self.total = 0, 0.0

    def on_train_batch_end(self, batch, logs=None):
        rows = min(self.rows + BATCH, ROWS)
        total = logs["loss"] * rows
        print(f"step {self.step} loss {(total - self.total) / (rows - self.rows):.4f}")
        self.step, self.rows, self.total = self.step + 1, rows, total


def main(callbacks=()):
    labels = rng.integers(CLASSES, size=ROWS)
    x = (centres[labels] + rng.normal(size=(ROWS, FEATURES))).astype("float32")
    dataset = tf.data.Dataset.from_tensor_slices((x, labels)).shuffle(ROWS, seed=SEED).batch(BATCH)
    model.fit(dataset, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=[PrintLoss(), *callbacks])


if __name__ == "__main__":
    main()
