"""Trains a click model in one jitted step, with a cross-entropy that an epsilon guards."""

import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(0)
features = rng.normal(size=(12, 32, 6)).astype("float32")
clicks = (features[..., 0] > 0).astype("float32")
# One user clicks far more often than any other.
features[7, 5, 0], clicks[7, 5] = 40, 1
params = {"weight": jnp.zeros(6), "bias": jnp.zeros(())}


def loss_fn(params, x, y):
    p = jax.nn.sigmoid(x @ params["weight"] + params["bias"])
    hit = y * jnp.log(p + 1e-8)
    miss = (1 - y) * jnp.log(1 - p + 1e-8)
    return -(hit + miss).mean()


@jax.jit
def train_step(params, x, y):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
    return jax.tree.map(lambda value, grad: value - 0.5 * grad, params, grads), loss


def main():
    state = params
    for step, batch in enumerate(zip(features, clicks, strict=True)):
        state, loss = train_step(state, *batch)
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
