"""Step 2 fails after it has donated its weights, of which there is no snapshot."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import nanhunt


def update(weight, x):
    loss, gradient = jax.value_and_grad(lambda w: (jnp.log(x @ w) ** 2).mean())(weight)
    return weight - 0.01 * gradient, loss


def main(path):
    watched = nanhunt.watch(jax.jit(update, donate_argnums=0), path=path, snapshot_every=0)
    weight = jnp.ones(3)
    with contextlib.suppress(nanhunt.NonFiniteError):
        for step in range(4):
            batch = np.ones((4, 3), "float32")
            if step == 2:
                batch[1] = -1
            weight, _ = watched(weight, batch)
