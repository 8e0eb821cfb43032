"""A training in one loop is recorded by the iteration that goes bad, and a long loop in part."""

import equinox as eqx
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import nanhunt
from helpers import (
    bisect,
    by_name,
    faithful_replay,
    first_finding,
    marked_line,
    read_graph,
    read_summary,
    replay,
)
from jax_helpers import normal, record_call
from nanhunt.catch import exits
from nanhunt.jax.capture import interpreter

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
OPTIMIZER = optax.sgd(1e-3, momentum=0.5)


def loss_of(params, x):
    return jnp.log((x * params["w"] ** 2).sum(axis=1)).mean() ** 2  # log


def update(state, x):
    params, moments = state
    loss, gradients = jax.value_and_grad(loss_of)(params, x)
    updates, moments = OPTIMIZER.update(gradients, moments)
    return (optax.apply_updates(params, updates), moments), loss


def start():
    params = {"w": jnp.ones(3)}
    return params, OPTIMIZER.init(params)


def batches(*shape, bad=None):
    data = np.ones((*shape, 4, 3), "float32")
    if bad is not None:
        data[(*bad, 2)] = -1
    return data


def by_scan(data):
    return lax.scan(update, start(), data)


def by_fori(data):
    return lax.fori_loop(0, len(data), lambda at, state: update(state, data[at])[0], start())


def by_while(data):
    def body(carry):
        return carry[0] + 1, update(carry[1], data[carry[0]])[0]

    return lax.while_loop(lambda carry: carry[0] < len(data), body, (0, start()))


def by_epochs(data):
    return lax.scan(lambda state, epoch: lax.scan(update, state, epoch), start(), data)


@pytest.mark.parametrize(
    ("train", "shape", "bad"),
    [
        (by_scan, (5,), (0,)),
        (by_scan, (90_000,), (70_001,)),
        (by_fori, (2_000,), (1_024,)),
        (by_while, (2_000,), (1_500,)),
        (by_epochs, (3, 4_000), (1, 2_500)),
    ],
)
def test_only_the_iteration_that_goes_bad_is_recorded(tmp_path, train, shape, bad):
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        nanhunt.watch(jax.jit(train), path=tmp_path)(batches(*shape, bad=bad))
    (finding,) = caught.value.report["findings"]
    assert (finding["cause"], finding["iteration"]) == ("log-of-nonpositive", list(bad))
    assert finding["location"]["line"] == marked_line("log")
    assert finding["samples"] == ([2] if train in (by_scan, by_epochs) else list(bad))
    assert any((finding.get(key) or {}).get("verified") for key in ("fix", "stopgap"))
    assert faithful_replay(caught.value.trace).report["ops"]["total"] < 60


def test_the_iteration_starts_from_the_state_that_the_loop_had(path):
    data, state = batches(40, bad=(30,)), start()
    record_call(path, jax.jit(lambda state, data: lax.scan(update, state, data)), state, data)
    inputs = by_name(read_graph(path)["inputs"])
    assert (inputs["state.0.w"]["role"], inputs["data"]["guessed"]) == ("parameter", True)
    (params, _), _ = lax.scan(update, state, data[:30])
    with h5py.File(path) as file:
        assert np.asarray(params["w"]).tobytes() in file["tensors"][:].tobytes()


@pytest.mark.parametrize(("wrap", "kind"), [(jax.vmap, "vmap"), (jax.pmap, "pmap")])
def test_the_seed_that_goes_bad_is_named(path, wrap, kind):
    record_call(path, jax.jit(wrap(by_scan)), batches(2, 3_000, bad=(1, 2_000)))
    finding = first_finding(path)
    assert finding["iteration"] == [2_000]
    assert finding["members"] == [{"kind": kind, "indexes": [1]}]


def test_a_nan_from_before_the_loop_is_not_blamed_on_the_data(path):
    def train(data):
        return by_scan(jnp.sqrt(data))  # before

    record_call(path, jax.jit(train), batches(3_000, bad=(2_000,)))
    assert first_finding(path)["location"]["line"] == marked_line("before")


def test_a_nan_that_is_carried_into_a_later_update_is_found_where_it_was_made(path):
    def train(data):
        def body(carry, given):
            (state, scale), (at, x) = carry, given
            state, _ = update(state, jnp.where(at < 900, 1, scale) * jnp.abs(x))
            return (state, scale * jnp.sqrt(x.min())), None  # earlier

        return lax.scan(body, (start(), 1.0), (jnp.arange(len(data)), data))[0][0]

    record_call(path, jax.jit(train), batches(1_000, bad=(700,)))
    finding = first_finding(path)
    assert (finding["location"]["line"], finding["iteration"]) == (marked_line("earlier"), [700])


def test_a_check_that_raises_inside_the_loop_gives_its_iteration(path):
    def train(data):
        return lax.scan(lambda s, x: update(s, eqx.error_if(x, x < 0, "negative")), start(), data)

    with pytest.raises(jax.errors.JaxRuntimeError):
        record_call(path, jax.jit(train), batches(3_000, bad=(2_345,)))
    finding = first_finding(path)
    assert (finding["cause"], finding["iteration"]) == ("value-out-of-range", [2_345])


def test_a_skipped_iteration_is_no_failure(tmp_path):
    def guarded(state, x):
        new, loss = update(state, x)
        return jax.tree.map(lambda a, b: jnp.where(jnp.isfinite(loss), a, b), new, state), loss

    train = jax.jit(lambda data: lax.scan(guarded, start(), data))
    train = nanhunt.watch(train, path=tmp_path, on_failure="continue")
    train(batches(3_000, bad=(2_000,)))
    train.check()
    finding = first_finding(tmp_path)
    assert (finding["iteration"], finding["handled"]) == ([2_000], True)


@pytest.mark.parametrize("members", [lambda f: f, jax.vmap], ids=["one model", "an ensemble"])
def test_an_update_with_a_bad_loss_is_a_failure_though_the_state_is_finite(tmp_path, members):
    gradient_of = members(jax.value_and_grad(lambda w, x: (w**2 - jnp.log(x)).sum()))  # offset

    def train(w, data):
        def body(carry):
            loss, gradient = gradient_of(carry[1], data[carry[0]])
            return carry[0] + 1, carry[1] - 1e-4 * gradient, loss.mean()

        return lax.while_loop(lambda x: (x[0] < len(data)) & (x[2] > 0), body, (0, w, jnp.inf))

    with pytest.raises(nanhunt.NonFiniteError) as caught:
        nanhunt.watch(jax.jit(train), path=tmp_path)(jnp.ones((4, 3)), batches(50, bad=(30,)))
    (finding,) = caught.value.report["findings"]
    assert (finding["location"]["line"], finding["iteration"]) == (marked_line("offset"), [30])


@pytest.mark.parametrize("chains", [lambda f: f, jax.vmap], ids=["one chain", "two chains"])
def test_a_sampler_that_rejects_its_divergent_proposals_has_not_failed(tmp_path, chains):
    energy = jax.value_and_grad(lambda position: (position**8).sum())

    def leap(_, pair):
        position, momentum = pair
        return position + 0.3 * momentum, momentum - 0.3 * energy(position + 0.3 * momentum)[1]

    def sample(position, momentum):
        proposal = lax.fori_loop(0, 9, leap, (position, momentum))[0]
        change = energy(proposal)[0] - energy(position)[0]
        return jnp.where(change < 1, proposal, position), change

    run = jax.jit(chains(lambda momenta: lax.scan(sample, jnp.zeros(2), momenta)))
    run = nanhunt.watch(run, path=tmp_path)
    momenta = 3 * normal(2, 40, 2)
    position, changes = run(momenta if chains is jax.vmap else momenta[0])
    assert not exits.run_last_checks()
    assert np.isfinite(position).all() and not np.isfinite(changes).all()
    assert bisect(tmp_path)["verdict"] == "clean"


def test_a_training_that_returns_only_its_predictions_is_still_caught(tmp_path):
    train = nanhunt.watch(lambda data: by_fori(jnp.array(data))[0]["w"].argmax(), path=tmp_path)
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        train(batches(9, bad=(6,)))
    assert caught.value.report["findings"][0]["iteration"] == [6]


def test_a_healthy_training_does_not_run_again(tmp_path):
    calls = []

    def clipped(w, x):
        x = jax.pure_callback(lambda x: calls.append(1) or x, x, x)
        gradient = jax.grad(loss_of)({"w": w}, x)["w"]
        return w - 1e-3 * jnp.where(jnp.abs(gradient).max() < 9, gradient, 0), None

    train = jax.jit(lambda data: lax.scan(clipped, jnp.ones(3), data)[0])
    nanhunt.watch(train, path=tmp_path)(batches(5))
    assert len(calls) == 5


def test_a_healthy_training_is_recorded_by_its_last_iteration(path):
    (params, _), losses = record_call(path, jax.jit(by_scan), batches(3_000))
    assert bisect(path)["verdict"] == "clean"
    outputs = replay(path).outputs
    np.testing.assert_allclose(outputs["loss"], losses[-1], 1e-3, 1e-9)
    np.testing.assert_allclose(outputs["result.0.0.w"], params["w"], 1e-5)
    assert "only iteration 2999" in read_summary(path)["notes"][0]


@pytest.mark.parametrize("reverse", [False, True])
def test_loops_beyond_the_limit_keep_their_results_and_their_births(path, monkeypatch, reverse):
    monkeypatch.setattr(interpreter, "_MAX_SCAN_OPS", 5)
    monkeypatch.setattr(interpreter, "_MAX_WHILE_OPS", 5)

    def loops(x):
        total, sums = lax.scan(lambda a, b: (a + b, a), 0.0, x, reverse=reverse)
        drain = lambda pair: (pair[0] - 1, pair[1] + jnp.sqrt(pair[0]))  # noqa: E731  # drain
        return sums, lax.while_loop(lambda pair: pair[0] > -9, drain, (total, 0.0))[1] * 2

    sums, _ = record_call(path, jax.jit(loops), np.arange(10, dtype="float32"))
    np.testing.assert_array_equal(replay(path).outputs["result.0"], sums)
    finding = first_finding(path)
    assert (finding["location"]["line"], finding["iteration"]) == (marked_line("drain"), [46])
