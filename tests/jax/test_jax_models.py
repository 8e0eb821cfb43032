"""Flax models with Optax: a step replays with no opaque op, and gives what JAX gives."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import nanhunt
from helpers import faithful_replay, read_graph, relative_error, sites_named
from jax_helpers import flat, normal

TOKENS = np.random.default_rng(0).integers(0, 11, (4, 6)).astype("int32")
LABELS = np.int32([0, 2, 1, 2])


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(11, 8)(tokens)
        for _ in range(2):
            attention = nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=False)
            x = x + attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x = x + nn.Dense(8)(nn.gelu(nn.Dense(8)(nn.LayerNorm()(x))))
        return nn.Dense(3)(x.mean(axis=1))


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Conv(4, (3, 3), use_bias=False)(x))
        x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        x = nn.avg_pool(nn.Conv(4, (3, 3), strides=2)(x), (2, 2))
        return nn.Dense(3)(x.reshape(len(x), -1))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(3)(nn.RNN(nn.OptimizedLSTMCell(8))(nn.Embed(11, 8)(tokens))[:, -1])


def train_step(state, statistics, x, labels, key):
    def loss_fn(params):
        variables = {"params": params, "batch_stats": statistics}
        logits, changed = state.apply_fn(variables, x, rngs={"dropout": key}, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), changed.get("batch_stats", {})

    (loss, statistics), gradients = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients), statistics, loss, gradients


def random_like(shapes):
    leaves, structure = jax.tree.flatten(shapes)
    return structure.unflatten([0.4 * normal(*x.shape, seed=n) for n, x in enumerate(leaves)])


@pytest.mark.parametrize(
    ("model", "x"),
    [
        pytest.param(Transformer(), TOKENS, marks=pytest.mark.full),
        (Convolutional(), normal(4, 8, 8, 2)),
        pytest.param(Recurrent(), TOKENS, marks=pytest.mark.full),
    ],
    ids=["transformer", "cnn", "lstm"],
)
def test_linen(path, record_property, model, x):
    key = jax.random.key(0)
    variables = random_like(jax.eval_shape(model.init, key, x))
    statistics = variables.get("batch_stats", {})
    # The default epsilon would turn rounding noise, as in a key's bias, into whole steps.
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, eps=1e-4))
    state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=optimizer)
    # The trace has to find the loss and the gradients by itself.
    step = jax.jit(lambda state, statistics, *rest: train_step(state, statistics, *rest)[:2])
    with nanhunt.record(path):
        step(state, statistics, x, LABELS, key)

    new, changed, loss, gradients = jax.jit(train_step)(state, statistics, x, LABELS, key)
    outputs = faithful_replay(path).outputs
    errors = [
        relative_error(outputs, {"loss": np.asarray(loss)}),
        relative_error(outputs, flat("grad.state.params", gradients)),
        relative_error(outputs, flat("new.state.opt_state", new.opt_state)),
        relative_error(outputs, flat("new.state.params", new.params)),
        relative_error(outputs, flat("new.statistics", changed)) if changed else 0,
    ]
    record_property("error", float(max(errors)))
    assert max(errors) < 1e-4

    graph = read_graph(path)
    roles = {entry["name"]: entry["role"] for entry in graph["inputs"]}
    assert {roles[name] for name in flat("state.params", new.params)} == {"parameter"}
    assert {roles[name] for name in flat("state.opt_state", new.opt_state)} == {"optimizer"}
    assert {roles[name] for name in flat("statistics", changed)} <= {"buffer"}
    assert roles["x"] == roles["LABELS"] == "batch"
    scopes = {site.get("scope") for site in sites_named(path, "dot_general_grad")}
    assert f"{type(model).__name__}.Dense_0" in scopes
