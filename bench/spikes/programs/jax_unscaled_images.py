"""Trains an autoencoder of small images; two rows of one batch were never divided by 255."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SEED = 0
BATCH, BAD_STEP = 24, 111
BAD_ROWS = [3, 17]
optimizer = optax.lion(0.002)


def loss_of(params, images):
    code = jax.nn.gelu(images.reshape(len(images), -1) @ params["encode"])
    rebuilt = (code @ params["decode"] + params["bias"]).reshape(images.shape)
    return jnp.abs(rebuilt - images).mean()


@jax.jit
def train_step(params, state, images):
    loss, grads = jax.value_and_grad(loss_of)(params, images)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def main():
    rng = np.random.default_rng(SEED)
    shapes = rng.random((4, 36))
    params = {
        "encode": jnp.asarray(0.1 * rng.normal(size=(36, 12))),
        "decode": jnp.asarray(0.1 * rng.normal(size=(12, 36))),
        "bias": jnp.zeros(36),
    }
    state = optimizer.init(params)
    for step in range(160):
        images = rng.dirichlet(np.ones(4), BATCH) @ shapes + 0.03 * rng.normal(size=(BATCH, 36))
        if step == BAD_STEP:
            images[BAD_ROWS] *= 255
        params, state, loss = train_step(params, state, images.reshape(-1, 6, 6).astype("f4"))
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
