"""`nanhunt diff` on JAX steps, whose constants are rounded before the recorder sees them."""

import jax
import jax.numpy as jnp
import optax
import pytest

from helpers import run_json
from jax_helpers import normal, record_call

WIDTH = 12
ADAM = optax.adam(0.01)


def by_optax(params, grads):
    updates, _ = ADAM.update(grads, ADAM.init(params), params)
    return optax.apply_updates(params, updates)


def by_injected(params, grads):
    adam = optax.inject_hyperparams(optax.adam)(0.01)
    return optax.apply_updates(params, adam.update(grads, adam.init(params), params)[0])


def by_hand(params, grads):
    return jax.tree.map(lambda own, grad: own - 0.01 * grad / (abs(grad) + 1e-8), params, grads)


def layer(x, weight, dtype=jnp.float32, divide=False, epsilon=1e-6):
    x = x.astype(dtype) @ weight.astype(dtype)
    x = x / WIDTH**0.5 if divide else x * WIDTH**-0.5
    x = jax.nn.gelu(x).astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)


def record(path, scan=False, update=by_optax, **options):
    def loss_of(params, x):
        if scan:
            x, _ = jax.lax.scan(lambda x, each: (layer(x, each, **options), None), x, params["w"])
        else:
            for weight in params["w"]:
                x = layer(x, weight, **options)
        return jnp.mean((x - 0.3) ** 2)

    @jax.jit
    def step(params, x):
        loss, grads = jax.value_and_grad(loss_of)(params, x)
        return update(params, grads), loss

    record_call(path, step, {"w": normal(3, WIDTH, WIDTH)}, normal(4, WIDTH, seed=1))
    return path


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return record(tmp_path_factory.mktemp("plain") / "trace.h5")


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": jnp.bfloat16},
        {"divide": True, "scan": True},
        {"update": by_hand},
        {"update": by_injected},
    ],
    ids=["bfloat16", "scan", "by hand", "injected"],
)
def test_same_mathematics_is_rounding(plain, path, options):
    assert run_json("diff", plain, record(path, **options))["verdict"] == "rounding"


def test_constant_is_found_below_the_rounding_of_another_type(plain, path):
    first = run_json("diff", plain, record(path, dtype=jnp.bfloat16, epsilon=1e-7))["first"]
    assert (first["kind"], first["confirmed"]) == ("graph", True)
    assert "+ epsilon" in first["b"]["location"]["code"]
    assert "1e-06" in first["a"]["label"] and "1e-07" in first["b"]["label"]
