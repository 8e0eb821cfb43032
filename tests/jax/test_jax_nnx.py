"""Flax's nnx. It has a file of its own, since it does not import beside every release of JAX."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nanhunt
from helpers import by_name, faithful_replay, read_graph, relative_error
from jax_helpers import flat, normal
from test_jax_watch import assert_caught_at, batches, loss_fn


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(5, 5, rngs=rngs)
        self.norm = nnx.BatchNorm(5, rngs=rngs)
        self.head = nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(jnp.tanh(self.hidden(x))))


def test_nnx(path):
    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, gradients)
        return loss, gradients

    x = normal(4, 5)
    with nanhunt.record(path):
        loss, gradients = step(model, optimizer, x)
    expected = flat("grad.model", gradients) | flat("new.model", model) | {"loss": np.asarray(loss)}
    assert relative_error(faithful_replay(path).outputs, expected) < 1e-4
    inputs = by_name(read_graph(path)["inputs"])
    assert inputs["model.hidden.kernel"]["role"] == "parameter"
    assert inputs["model.norm.mean"]["role"] == "buffer"
    assert inputs["x"]["role"] == "batch"


class Scale(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.ones(3))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.usefixtures("lag")
@pytest.mark.parametrize("passes_model", [True, False])
def test_nnx_objects_are_restored_for_the_rerun(tmp_path, passes_model):
    model = Scale()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: loss_fn({"w": model.w[...]}, x))(model)
        optimizer.update(model, gradients)
        return loss

    function = step if passes_model else lambda x: step(model, optimizer, x)
    watched = nanhunt.watch(function, path=tmp_path, snapshot_every=4)
    with pytest.raises(nanhunt.NonFiniteError):
        for x in batches(9, bad=6):
            watched(*(model, optimizer)[: 2 * passes_model], x)
        watched.check()
    assert_caught_at(tmp_path, 6)
    assert optimizer.step[...] == 6
    assert np.isfinite(model.w[...]).all()
