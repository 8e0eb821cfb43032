"""A finding names the member of a vmap, and the device of a pmap or a shard_map."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import nanhunt
from helpers import by_name, first_finding, read_graph, sites_named
from jax_helpers import record_call

# All axes have one size, so that only following an axis can tell them apart.
CUBE = np.ones((4, 4, 4), "float32")
CUBE[1, 2, 3] = -1
SQUARE = np.eye(4, dtype="float32")


def members(path):
    return [(each["kind"], *each["indexes"]) for each in first_finding(path).get("members") or ()]


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x.T,
        lambda x: SQUARE @ x,
        lambda x: x.min(axis=0),
        lambda x: x.reshape(2, 8)[None],
        lambda x: lax.scan(lambda low, row: (jnp.minimum(low, row), row), jnp.ones(4), x)[0],
    ],
    ids=["transpose", "product", "reduction", "reshape", "scan"],
)
def test_the_member_is_followed_through_the_ops(path, axis, prepare):
    record_call(path, jax.jit(jax.vmap(lambda x: jnp.sqrt(prepare(x)), axis)), CUBE)
    assert members(path) == [("vmap", (1, 2, 3)[axis])]


@pytest.mark.parametrize("compile_", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_nested_maps_are_named_outermost_first(path, compile_):
    record_call(path, compile_(jax.vmap(jax.vmap(jnp.sqrt), 2)), CUBE)
    assert members(path) == [("vmap", 3), ("vmap", 1)]


def test_a_gradient_has_its_member_until_the_members_are_summed(path):
    def loss(w, x):
        return jax.vmap(lambda rows: jnp.sqrt(rows @ w).sum())(x).sum()

    record_call(path, jax.jit(jax.grad(loss)), SQUARE, np.maximum(CUBE, 0))
    assert (first_finding(path)["cause"], members(path)) == ("singular-gradient", [("vmap", 1)])
    assert not any(site.get("maps") for site in sites_named(path, "matmul_grad"))


def test_what_all_members_share_belongs_to_none(path):
    record_call(path, jax.jit(lambda x, w: jax.vmap(lambda x: x * jnp.sqrt(w))(x)), -CUBE, CUBE)
    assert members(path) == []


def descend(w, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.sqrt(x * w).sum())(w)
    return w - lax.pmean(gradient, "devices"), lax.pmean(loss, "devices")


def test_a_pmap_names_the_device_and_knows_its_state(tmp_path):
    step = nanhunt.watch(jax.pmap(descend, "devices"), path=tmp_path)
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        step(jnp.ones((4, 4)), CUBE)
    assert members(caught.value.trace) == [("pmap", 1)]
    inputs = by_name(read_graph(caught.value.trace)["inputs"])
    assert (inputs["w"]["role"], inputs["x"]["role"]) == ("parameter", "batch")


def test_a_shard_map_names_the_device(path):
    mesh = jax.sharding.Mesh(jax.devices(), "devices")
    step = jax.shard_map(descend, mesh=mesh, in_specs=(P(), P(None, "devices")), out_specs=P())
    record_call(path, jax.jit(step), np.ones(4, "float32"), CUBE)
    assert members(path) == [("pmap", 2)]


def test_only_a_batch_that_is_not_named_is_a_guess(path):
    record_call(path, jax.jit(jnp.sqrt), CUBE)
    assert [entry.get("guessed") for entry in read_graph(path)["inputs"]] == [True]
    with nanhunt.record(path) as trace:
        trace.input("x", x := jnp.array(CUBE))
        trace.output("y", jnp.sqrt(x))
    assert [entry.get("guessed") for entry in read_graph(path)["inputs"]] == [None]
