"""What `nanhunt.keras.Watch` adds to a Keras step, beside `tf.debugging.enable_check_numerics`.

Three copies of a model take turns in random order, and CPU time is compared, so that a busy
machine slows all alike. Since that ratio is noisier than the cost that it measures, the time
spent in the callback's own code is reported as well.

    python bench/watch_tensorflow.py [--steps 300] [MODEL ...]
"""

import argparse
import itertools
import random
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import nanhunt

WARM_UP_STEPS = 5


def mlp():
    hidden = [layers.Dense(1024, "relu") for _ in range(3)]
    return keras.Sequential([keras.Input((512,)), *hidden, layers.Dense(10)]), 96


def cnn():
    blocks = [
        layer
        for filters in (16, 32, 64)
        for layer in (
            layers.Conv2D(filters, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.MaxPooling2D(),
        )
    ]
    return keras.Sequential(
        [keras.Input((32, 32, 3)), *blocks, layers.Flatten(), layers.Dense(10)]
    ), 44


MODELS = {"mlp": mlp, "cnn": cnn}


class Training:
    """Makes the steps of `fit` one at a time."""

    def __init__(self, make_model, callback=None):
        keras.utils.set_random_seed(0)
        model, batch_size = make_model()
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        rng = np.random.default_rng(0)
        x = rng.normal(size=(8 * batch_size, *model.input_shape[1:])).astype("float32")
        y = rng.integers(0, 10, len(x))
        self.batches = itertools.cycle(tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size))
        self.model, self.seconds, self.inner_seconds = model, [], []
        model.optimizer.build(model.trainable_variables)
        model.make_train_function()
        model.train_function = self.timed(model.train_function, self.inner_seconds)
        if callback is not None:
            callback.set_model(model)
            callback.on_train_begin()
        self.step = self.timed(lambda: model.train_function([next(self.batches)]), self.seconds)
        for _ in range(WARM_UP_STEPS):
            self.step()
        self.seconds.clear()
        self.inner_seconds.clear()

    @staticmethod
    def timed(function, timings):
        def call(*args):
            began = time.process_time()
            result = function(*args)
            timings.append(time.process_time() - began)
            return result

        return call


def added(training, plain):
    """The mean extra time of a step in percent, with its standard error."""
    extra = 100 * (np.array(training.seconds) - plain.seconds) / np.mean(plain.seconds)
    return f"{extra.mean():+.1f}% ± {extra.std() / np.sqrt(len(extra)):.1f}"


def measure(name, steps, folder):
    plain = Training(MODELS[name])
    # The checks become part of the graph when it is traced.
    tf.debugging.enable_check_numerics()
    checked = Training(MODELS[name])
    tf.debugging.disable_check_numerics()
    callback = nanhunt.keras.Watch(path=folder)
    watched = Training(MODELS[name], callback)
    trainings = [plain, checked, watched]
    for _ in range(steps):
        random.shuffle(trainings)
        for training in trainings:
            training.step()
    callback.on_train_end()
    own = 100 * (sum(watched.seconds) / sum(watched.inner_seconds) - 1)
    print(
        f"{name}: {plain.model.count_params():,} parameters, "
        f"{1000 * np.mean(plain.seconds):.0f} ms a step; "
        f"Watch {added(watched, plain)} (its own code {own:.2f}%); "
        f"enable_check_numerics {added(checked, plain)}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="MODEL")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, options.steps, folder)


if __name__ == "__main__":
    main()
