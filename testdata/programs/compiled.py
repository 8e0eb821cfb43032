"""Finite op by op. XLA regroups the sum, which loses the epsilon."""

import jax
import jax.numpy as jnp

import nanhunt


@jax.jit
def log_of_rest(p):
    rest = 1 - p
    return jnp.log(rest + 1e-8)


def main(path):
    p = jnp.array([0.5, 1.0, 0.25])
    with nanhunt.record(path) as trace:
        trace.output("log_of_rest", log_of_rest(p))
