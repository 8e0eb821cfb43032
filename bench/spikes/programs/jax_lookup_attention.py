"""Trains Flax attention to look a value up by its key, under a rate that keeps warming up."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

SEED = 0
KEYS, VALUES, WIDTH, BATCH, STEPS = 8, 8, 32, 48, 320
PEAK_RATE = 0.06
NORMALIZE_QK = False


class Lookup(nn.Module):
    @nn.compact
    def __call__(self, keys, values, asked):
        key_table = nn.Embed(KEYS, WIDTH)
        memory = nn.RMSNorm()(key_table(keys) + nn.Embed(VALUES, WIDTH)(values))
        query = nn.RMSNorm()(key_table(asked))
        attention = nn.MultiHeadDotProductAttention(2, normalize_qk=NORMALIZE_QK, name="read")
        return nn.Dense(VALUES)(nn.RMSNorm()(attention(query, memory)))


def make_batch(rng):
    keys = np.tile(np.arange(KEYS), (BATCH, 1))
    values = rng.integers(VALUES, size=(BATCH, KEYS))
    asked = rng.integers(KEYS, size=(BATCH, 4))
    labels = np.take_along_axis(values, asked, 1)
    noise = rng.integers(VALUES, size=labels.shape)
    return keys, values, asked, np.where(rng.random(labels.shape) < 0.1, noise, labels)


@jax.jit
def train_step(state, batch):
    *inputs, labels = batch

    def loss_of(params):
        logits = state.apply_fn(params, *inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def main():
    rng = np.random.default_rng(SEED)
    model = Lookup()
    params = jax.jit(model.init)(jax.random.key(SEED), *make_batch(rng)[:3])
    rate = optax.linear_schedule(0.002, PEAK_RATE, STEPS)
    state = TrainState.create(
        apply_fn=model.apply, params=params, tx=optax.lion(rate, b2=0.95, weight_decay=0.0)
    ).replace(step=jnp.array(0))
    for step in range(STEPS):
        state, loss = train_step(state, make_batch(rng))
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
