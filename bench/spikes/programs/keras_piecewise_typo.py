"""Trains a ranker under a piecewise schedule whose last rate is a hundred times too high."""

import keras
import numpy as np

SEED = 0
BATCH = 64
LAST_RATE = 2.0
keras.utils.set_random_seed(SEED)
model = keras.Sequential(
    [
        keras.Input((12,)),
        keras.layers.Dense(32, "elu"),
        keras.layers.LayerNormalization(),
        keras.layers.Dense(1),
    ]
)
rate = keras.optimizers.schedules.PiecewiseConstantDecay([60, 120], [0.1, 0.05, LAST_RATE])
model.compile(keras.optimizers.Adagrad(rate), "hinge")


def train_step(x, signs):
    return model.train_on_batch(x, signs)


def main():
    rng = np.random.default_rng(SEED)
    taste = rng.normal(size=(12, 1))
    for step in range(160):
        x = rng.normal(size=(BATCH, 12)).astype("f4")
        signs = np.sign(x @ taste + rng.normal(size=(BATCH, 1))).astype("f4")
        model.reset_metrics()
        print(f"step {step} loss {float(train_step(x, signs)):.5f}")


if __name__ == "__main__":
    main()
