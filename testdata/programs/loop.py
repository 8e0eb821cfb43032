"""Two trainings in one `scan` under `vmap`. Member 1 gets a negative row 2 in iteration 6."""

import jax
import jax.numpy as jnp
import numpy as np

import nanhunt


def update(weight, x):
    loss, gradient = jax.value_and_grad(lambda w: (jnp.log(x @ w) ** 2).mean())(weight)
    return weight - 0.01 * gradient, loss


def train(weight, batches):
    return jax.lax.scan(update, weight, batches)


def main(path):
    weights, batches = jnp.ones((2, 3)), np.ones((2, 10, 4, 3), "float32")
    batches[1, 6, 2] = -1
    with nanhunt.record(path):
        weights, _ = jax.jit(jax.vmap(train))(weights, batches)
