"""As skips_bad_loss.py, in JAX: the compiled step keeps the old weights when the loss is bad. It
is handled."""

import jax
import jax.numpy as jnp
import numpy as np

import nanhunt


def loss_of(weight, x, price):
    return jnp.square(x @ weight - jnp.log(price)).mean()


@nanhunt.watch
@jax.jit
def train_step(weight, x, price):
    loss, grad = jax.value_and_grad(loss_of)(weight, x, price)
    return jnp.where(jnp.isfinite(loss), weight - 0.01 * grad, weight), loss


generator = np.random.default_rng(0)
weight = jnp.zeros((4, 1))
for step in range(80):
    price = generator.random((8, 1), np.float32) + 1
    if step % 10 == 5:
        price[2] = 0
    weight, loss = train_step(weight, generator.random((8, 4), np.float32), price)
    print(step, float(loss))
np.save("final.npy", weight)
