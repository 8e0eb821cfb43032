"""A healthy JAX step donates its state, masks with -Inf and logs through a callback. Its log and
its weights stay the same."""

import jax
import jax.numpy as jnp
import numpy as np

import nanhunt


def write_log(loss):
    with open("log.csv", "a") as log:
        print(float(loss), file=log)


def loss_of(params, x):
    scores = jnp.where(jnp.arange(3) < 2, x @ params["weight"], -jnp.inf)
    return -jax.nn.log_softmax(scores)[:, 0].mean()


def train_step(params, x):
    loss, grads = jax.value_and_grad(loss_of)(params, x)
    jax.debug.callback(write_log, loss, ordered=True)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), loss


train_step = jax.jit(train_step, donate_argnums=0)
train_step = nanhunt.watch(train_step)
generator = np.random.default_rng(0)
params = {"weight": jnp.zeros((4, 3))}
for _ in range(30):
    params, loss = train_step(params, generator.random((8, 4), np.float32))
jax.effects_barrier()
np.save("final.npy", params["weight"])
