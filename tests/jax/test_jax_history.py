"""`nanhunt history` on a real JAX training, whose gradients stay inside its graph."""

import jax
import jax.numpy as jnp

from jax_helpers import normal
from simulated_runs import run_until_unstable


def test_the_parameter_that_diverges_is_named(tmp_path):
    x = normal(64, 4)
    start = {"steady": jnp.ones(4), "bias": jnp.zeros(1), "wild": jnp.ones(3)}

    def loss_of(params, strength):
        error = x @ params["steady"] + params["bias"] - jnp.sin(x[:, 0])
        return jnp.square(error).mean() + strength * jnp.square(params["wild"]).sum()

    @jax.jit
    def step(params, strength):
        loss, gradients = jax.value_and_grad(loss_of)(params, strength)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, gradients), loss

    run_until_unstable(step, tmp_path, "wild", start)
