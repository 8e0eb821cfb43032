"""Trains a Flax encoder to rotate strings of symbols by three places, with noisy labels."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

SEED = 0
SYMBOLS, LENGTH, WIDTH, HEADS, BATCH, STEPS = 12, 8, 32, 2, 32, 300
PEAK_RATE = 0.25
rng = np.random.default_rng(SEED)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        q, k, v = (
            nn.DenseGeneral((HEADS, WIDTH // HEADS), name=name)(x)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(q, k, v)
        return nn.DenseGeneral(WIDTH, axis=(-2, -1), name="out")(mixed)


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, symbols):
        position = self.param("position", nn.initializers.normal(1.0), (LENGTH, WIDTH))
        x = nn.Embed(SYMBOLS, WIDTH)(symbols) * WIDTH**0.5 + position
        for _ in range(2):
            x = x + Attention()(nn.RMSNorm()(x))
        return nn.Dense(SYMBOLS)(nn.RMSNorm()(x))


def make_batch():
    symbols = rng.integers(SYMBOLS, size=(BATCH, LENGTH), dtype="int32")
    noise = rng.integers(SYMBOLS, size=symbols.shape, dtype="int32")
    return symbols, np.where(rng.random(symbols.shape) < 0.1, noise, np.roll(symbols, 3, axis=1))


@jax.jit
def train_step(state, symbols, labels):
    def loss_fn(params):
        logits = state.apply_fn({"params": params}, symbols)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def main():
    model = Encoder()
    params = jax.jit(model.init)(jax.random.key(SEED), make_batch()[0])["params"]
    schedule = optax.linear_schedule(0.005, PEAK_RATE, 260)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    for step in range(STEPS):
        state, loss = train_step(state, *make_batch())
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
