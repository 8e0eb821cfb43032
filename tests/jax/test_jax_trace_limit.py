"""Traces of JAX steps that stay small."""

import jax
import jax.numpy as jnp
import optax
import pytest

import nanhunt
from helpers import bisect
from limit_checks import LIMIT, partial_finding

WIDTH, LAYERS, ROWS, BAD_ROW = 256, 6, 8, 5


def where_sqrt(drive):
    return jnp.where(drive > 0, jnp.sqrt(drive), 0.0)


def train(path, term, bad_gate, spoil=lambda state: state, **options):
    keys = jax.random.split(jax.random.key(0), LAYERS)
    weights = [jax.random.normal(key, (WIDTH, WIDTH)) / 16 for key in keys]
    optimizer = optax.adamw(1e-4)

    def loss_of(weights, x, gate):
        for number, weight in enumerate(weights):
            x = jnp.tanh(x @ weight)
            x = x + term((jnp.abs(x) + 1) * gate) if number == LAYERS // 2 else x
        return jnp.mean(x**2)

    @nanhunt.watch(path=path, diagnosis_seconds=0, **options)
    @jax.jit
    def step(weights, state, x, gate):
        loss, gradients = jax.value_and_grad(loss_of)(weights, x, gate)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    x, gate = jax.random.normal(keys[0], (ROWS, WIDTH)), jnp.ones((ROWS, 1))
    with pytest.raises(nanhunt.NonFiniteError):
        weights, state, _ = step(weights, optimizer.init(weights), x, gate)
        weights, state, _ = step(weights, spoil(state), x, gate.at[BAD_ROW].set(bad_gate))
        step.check()
    return path


def test_a_failure_before_the_update_has_no_moments(path):
    report = bisect(train(path, where_sqrt, -1))
    finding = report["findings"][0]
    assert (finding["cause"], finding["samples"]) == ("unsafe-where", [BAD_ROW])
    assert finding["confirmed"] and finding["fix"]["verified"]
    assert path.stat().st_size < 4.5 * LAYERS * WIDTH * WIDTH
    assert any("end with the gradients" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("cause", "term", "gate"), [("unsafe-where", where_sqrt, -1), ("domain-error", jnp.sqrt, -1)]
)
def test_cause_and_row_within_the_limit(path, cause, term, gate):
    finding = partial_finding(train(path, term, gate, max_trace_bytes=LIMIT))
    assert (finding["cause"], finding["samples"]) == (cause, [BAD_ROW])


def test_a_fault_of_the_update_within_the_limit(path):
    def spoil(state):
        moments = list(state[0].nu)
        moments[4] = moments[4].at[200, 7].set(-1)
        return state[0]._replace(nu=moments), *state[1:]

    finding = partial_finding(train(path, where_sqrt, 1, spoil, max_trace_bytes=LIMIT))
    assert (finding["cause"], finding["element"]) == ("domain-error", [200, 7])
