"""Each private name of JAX is taken away in turn."""

import pytest

import jax_helpers  # noqa: F401 (its settings reach the programs through the environment)
from name_removal import Training, each_name
from nanhunt.jax.internals import names

SCRIPT = """
import jax
import jax.numpy as jnp
import numpy as np

@jax.custom_vjp
def twice(x):
    return 2 * x

twice.defvjp(lambda x: (2 * x, None), lambda _, gradient: (2 * gradient,))

def loss_of(weight, x, scale):
    return jnp.sqrt(twice(x * weight).sum(1) * scale).mean()

@jax.jit
def step(weight, x, scale):
    loss, gradient = jax.value_and_grad(loss_of)(weight, x, scale)
    return weight - 0.1 * gradient, loss

def train(wrap, faulty):
    weight, run = jnp.ones(3), wrap(step)
    for number in range(5):
        scale = np.float32([1, not (faulty and number == 3), 1, 1])
        weight, loss = run(weight, np.ones((4, 3), "float32"), scale)
        if number == 2:
            print("weights", np.asarray(weight).tobytes().hex(), flush=True)
    getattr(run, "check", list)()
"""


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return Training(SCRIPT, ["jax"], "singular-gradient", tmp_path_factory.mktemp("plain"))


def test_this_release_has_them_all():
    assert names.missing == {}


@each_name(names.listed)
def test_only_what_needs_it_is_lost(gone, loss, training, tmp_path):
    training.check(gone, loss, tmp_path)
