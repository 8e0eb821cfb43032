"""As last_step_gradient.py, in JAX: the gradient is NaN in the last of 400 steps. The verdict is
the same, and the exit status is not 0."""

import jax
import jax.numpy as jnp
import numpy as np

import nanhunt


def loss_of(params, x):
    drive = x[:, :1] + jnp.tanh(jnp.tanh(x @ params["hidden"]) @ params["head"])
    return jnp.where(drive > 0, jnp.sqrt(drive), 0.0).mean()


@nanhunt.watch
@jax.jit
def train_step(params, x):
    loss, grads = jax.value_and_grad(loss_of)(params, x)
    return jax.tree.map(lambda p, g: p - 1e-3 * g, params, grads), loss


generator = np.random.default_rng(0)
params = {"hidden": jnp.full((256, 1024), 1e-3), "head": jnp.full((1024, 1), 1e-3)}
for step in range(400):
    batch = generator.random((8, 256), np.float32) + 2
    if step == 399:
        batch[4] = -3
    params, loss = train_step(params, batch)
