import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import nanhunt

print(jax.__version__)


def loss_of(weight: Any, x: Any) -> Any:
    drive = x[:, :1] + jnp.tanh(x @ weight)
    return jnp.where(drive > 0, jnp.sqrt(drive), 0.0).mean()


@jax.jit
def train_step(weight: Any, x: Any) -> Any:
    loss, gradient = jax.value_and_grad(loss_of)(weight, x)
    return weight - 0.01 * gradient, loss


step = nanhunt.watch(train_step, path=sys.argv[1]) if sys.argv[1:] else train_step
weight = jnp.full((4, 1), 0.1)
for number in range(6):
    batch = np.full((8, 4), 2.0, np.float32)
    batch[2] = -3.0 if number == 3 else 3.0
    weight, loss = step(weight, batch)
