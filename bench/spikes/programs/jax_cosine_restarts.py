"""Trains a classifier by SGD with warm restarts, and passes the rate to each step."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

SEED = 0
CLASSES, FEATURES, WIDTH, BATCH, STEPS = 6, 12, 32, 32, 360
PEAK_RATE, PERIOD, MOMENTUM = 0.04, 90, 0.9
rng = np.random.default_rng(SEED)
centres = 0.7 * rng.normal(size=(CLASSES, FEATURES))


def loss_fn(params, x, labels):
    logits = jax.nn.relu(x @ params["hidden"] + params["bias"]) @ params["head"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def make_batch():
    labels = rng.integers(CLASSES, size=BATCH, dtype="int32")
    return (centres[labels] + rng.normal(size=(BATCH, FEATURES))).astype("float32"), labels


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, velocity, x, labels, learning_rate):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, labels)
    velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, grads)
    return jax.tree.map(lambda p, v: p - learning_rate * v, params, velocity), velocity, loss


def main():
    first, second = jax.random.split(jax.random.key(SEED))
    params = {
        "hidden": jax.random.normal(first, (FEATURES, WIDTH)) / FEATURES**0.5,
        "bias": jnp.zeros(WIDTH),
        "head": jax.random.normal(second, (WIDTH, CLASSES)) / WIDTH**0.5,
    }
    velocity = jax.tree.map(jnp.zeros_like, params)
    for step in range(STEPS):
        rate = PEAK_RATE * (1 + math.cos(math.pi * (step % PERIOD) / PERIOD)) / 2
        params, velocity, loss = train_step(params, velocity, *make_batch(), rate)
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
