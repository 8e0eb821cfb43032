"""The causes of a spike, where JAX lays a step out in its own way."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nanhunt
from helpers import bisect
from jax_helpers import normal

ONSET = 60


def first_spike(folder, step, params, state, batch_of):
    step = nanhunt.watch(step, path=folder, spikes=True)
    for number in range(ONSET + 4):
        params, state, _ = step(params, state, *batch_of(number))
    step.check()
    (finding,) = bisect(folder)["findings"]
    return finding


def squared_error(params, x, y):
    return jnp.mean((x @ params["w"] + params["b"] - y) ** 2)


def test_rows_are_counted_through_the_devices_of_a_pmap(tmp_path):
    def update(params, state, x, y):
        loss, gradients = jax.value_and_grad(squared_error)(params, x, y)
        gradients = jax.lax.pmean(gradients, "devices")
        return jax.tree.map(lambda p, g: p - 1e-4 * g, params, gradients), state, loss

    def batch_of(number):
        y = np.array(normal(2, 16, seed=number))
        y[1, 5] += 50 * (number == ONSET)
        return normal(2, 16, 3, seed=1000 + number), y

    params = {"w": jnp.zeros((2, 3)), "b": jnp.zeros(2)}
    finding = first_spike(tmp_path, jax.pmap(update, "devices"), params, (), batch_of)
    assert (finding["cause"], finding["samples"]) == ("outlier-rows", [16 + 5])
    assert finding["samples_verified"] is True


OPTIMIZERS = {
    "clipped AdamW": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.03)),
    "RMSprop": optax.rmsprop(0.003, decay=0.99, eps=1e-12),
    "Adafactor without its clipping": optax.adafactor(
        0.01, multiply_by_parameter_scale=False, clipping_threshold=None, factored=False
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stale_moment_of_optax(name, tmp_path):
    optimizer = OPTIMIZERS[name]

    @jax.jit
    def update(params, state, x, y):
        loss, gradients = jax.value_and_grad(squared_error)(params, x, y)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    def batch_of(number):
        return normal(64, 128, seed=number) * (number >= ONSET), 0.1 * normal(
            64, seed=1000 + number
        )

    params = {"w": jnp.zeros(128), "b": jnp.zeros(())}
    finding = first_spike(tmp_path, update, params, optimizer.init(params), batch_of)
    assert (finding["cause"], finding["confirmed"]) == ("stale-second-moment", True)
    assert finding["origin"]["name"].endswith((".nu.w", ".v.w"))
