"""The loss and the rate that a JAX step gives the history, however the program writes them."""

import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nanhunt
from helpers import read_graph
from jax_helpers import normal
from nanhunt.catch.history_log import HistoryLog

os.environ["KERAS_BACKEND"] = "jax"
import keras

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STEPS = 3
RATES = [0.01, 0.02, 0.03]
SCHEDULE = optax.linear_schedule(0.01, 0.04, STEPS)
BATCH = normal(4, 3)


@pytest.fixture
def seen(monkeypatch):
    """Gives one field of the readings so far."""
    readings = []
    monkeypatch.setattr(HistoryLog, "add", lambda _, step, reading: readings.append(reading))
    return lambda field: [getattr(reading, field) for reading in readings]


def start():
    return {"w": jnp.ones((3, 2)), "b": jnp.zeros(2)}


def loss_fn(params, x):
    return jnp.mean((x @ params["w"] + params["b"] - 1) ** 2)


def descend(params, gradients, rate=0.1):
    return jax.tree.map(lambda p, g: p - rate * g, params, gradients)


def sgd(params, x, rate=0.1):
    loss, gradients = jax.value_and_grad(loss_fn)(params, x)
    return descend(params, gradients, rate), loss


def step_of(optimizer):
    def step(params, state, x):
        loss, gradients = jax.value_and_grad(loss_fn)(params, x)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


def train(step, *state, extra=lambda number: (), steps=STEPS, x=BATCH):
    """Gives the results beside the state."""
    results = []
    for number in range(steps):
        *state, result = step(*state, x.copy(), *extra(number))
        results.append(result)
    step.check()
    return results


def in_python(step):
    compiled = jax.jit(step, donate_argnums=(0, 1))
    return lambda *args: compiled(*args)


OPTIMIZERS = {
    "adamw": optax.adamw(SCHEDULE),
    "nesterov": optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(SCHEDULE, 0.9, True)),
    "rate inside the momentum": optax.rmsprop(SCHEDULE, momentum=0.9),
    "sign apart": optax.chain(optax.scale_by_schedule(SCHEDULE), optax.scale(-1)),
    "adafactor": optax.adafactor(SCHEDULE),
    "injected": optax.inject_hyperparams(optax.sgd)(SCHEDULE),
    "in a branch": optax.apply_if_finite(optax.sgd(SCHEDULE), 3),
    "norm clipped after": optax.chain(optax.adam(SCHEDULE), optax.clip_by_global_norm(0.1)),
    "clipped after": optax.chain(optax.adam(SCHEDULE), optax.clip(0.1)),
    "blocks clipped after": optax.chain(optax.adam(SCHEDULE), optax.clip_by_block_rms(0.1)),
    "units clipped after": optax.chain(optax.adam(SCHEDULE), optax.adaptive_grad_clip(0.1)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_rate_of_an_optax_schedule(tmp_path, seen, name):
    optimizer = OPTIMIZERS[name]
    step = nanhunt.watch(jax.jit(step_of(optimizer)), path=tmp_path)
    train(step, start(), optimizer.init(start()))
    assert seen("learning_rate") == pytest.approx(RATES)


AFTER_THE_RATE = {
    "scaled after a clip": (optax.clip_by_global_norm(0.1), optax.scale(0.5)),
    "averaged": (optax.ema(0.9),),
    "normalised": (optax.normalize_by_update_norm(0.1),),
}


@pytest.mark.parametrize("name", AFTER_THE_RATE)
def test_a_later_factor_is_not_taken_for_the_rate(tmp_path, seen, name):
    optimizer = optax.chain(optax.adam(SCHEDULE), *AFTER_THE_RATE[name])
    step = nanhunt.watch(jax.jit(step_of(optimizer)), path=tmp_path)
    train(step, start(), optimizer.init(start()))
    assert seen("learning_rate") == [None] * STEPS


CLIPPED = {
    "divided last": lambda rate, g, norm: rate * g * 0.5 / jnp.maximum(norm, 0.5),
    "divided first": lambda rate, g, norm: rate * (g / jnp.maximum(norm, 0.5) * 0.5),
    "by a quotient": lambda rate, g, norm: rate * g * (0.5 / jnp.maximum(norm, 0.5)),
    "by a minimum": lambda rate, g, norm: rate * g * jnp.minimum(1, 0.5 / norm),
    "rate in two parts": lambda rate, g, norm: 2 * rate * g * (0.5 / norm),
}


@pytest.mark.parametrize("name", CLIPPED)
def test_the_threshold_of_a_clip_by_hand_is_no_part_of_the_rate(tmp_path, seen, name):
    def step(params, x, rate):
        loss, gradients = jax.value_and_grad(loss_fn)(params, x)
        norm = optax.tree.norm(gradients)
        return jax.tree.map(lambda p, g: p - CLIPPED[name](rate, g, norm), params, gradients), loss

    train(nanhunt.watch(jax.jit(step), path=tmp_path), start(), extra=lambda at: (RATES[at],))
    assert seen("learning_rate") == pytest.approx(RATES)


@pytest.mark.parametrize(
    "wrap",
    [lambda step: jax.jit(step, donate_argnums=(0, 1)), in_python, lambda step: step],
    ids=["donating", "python", "eager"],
)
def test_each_kind_of_step_has_its_numbers(tmp_path, seen, lag, wrap):
    optimizer = optax.sgd(SCHEDULE, 0.9)
    step = nanhunt.watch(wrap(step_of(optimizer)), path=tmp_path, keep_every=2)
    losses = train(step, start(), optimizer.init(start()))
    assert seen("loss") == list(map(float, losses))
    assert seen("learning_rate") == pytest.approx(RATES)
    assert seen("batch_bytes") == [BATCH.nbytes] * STEPS
    settings = read_graph(max(tmp_path.glob("*.h5")))["settings"]
    assert settings == [{"name": "learning_rate", "value": pytest.approx(RATES[2])}]


def test_a_schedule_is_followed_far_and_across_a_jump_of_its_count(tmp_path, seen):
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.02, 20, 2000)
    step = nanhunt.watch(jax.jit(lambda p, x, t: sgd(p, x, schedule(t))), path=tmp_path)
    counts = np.array([*range(300), 1500, 1502, 1504, 7], "int32")
    train(step, start(), extra=lambda number: (counts[number],), steps=len(counts))
    assert seen("learning_rate") == pytest.approx(np.asarray(schedule(counts)), rel=1e-5)


def with_corrected_rate(params, x, count):
    t = count + 1
    return sgd(params, x, 0.01 * t * jnp.sqrt(1 - 0.99**t) / (1 - 0.9**t))


def ascent(params, x, rate):
    reward, gradients = jax.value_and_grad(lambda p: -loss_fn(p, x))(params)
    return jax.tree.map(lambda p, g: p + rate * g, params, gradients), reward


COMPILED = jax.jit(sgd)
BY_HAND = {
    "number": (COMPILED, RATES.__getitem__),
    "numpy": (COMPILED, lambda number: np.float32(RATES[number])),
    "array": (COMPILED, lambda number: jnp.float32(RATES[number])),
    "static": (jax.jit(sgd, static_argnums=2), RATES.__getitem__),
    "table": (jax.jit(lambda p, x, t: sgd(p, x, jnp.array(RATES)[t])), int),
    "python": (lambda p, x, t: COMPILED(p, x, math.fsum([0.01] * (t + 1))), int),
    "corrected rate": (jax.jit(with_corrected_rate), int),
    "ascent": (jax.jit(ascent), RATES.__getitem__),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_the_rate_of_an_update_by_hand(tmp_path, seen, name):
    step, argument = BY_HAND[name]
    train(nanhunt.watch(step, path=tmp_path), start(), extra=lambda number: (argument(number),))
    assert seen("learning_rate") == pytest.approx(RATES)


def test_adam_by_hand_has_no_decay_or_correction_in_its_rate(tmp_path, seen):
    def step(params, moments, x, count):
        loss, gradients = jax.value_and_grad(loss_fn)(params, x)
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], gradients)
        v = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, moments[1], gradients)
        t = count + 1

        def update(p, m, v):
            return p - 0.01 * t * m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.99**t)) + 1e-8)

        return jax.tree.map(update, params, m, v), (m, v), loss

    watched = nanhunt.watch(jax.jit(step), path=tmp_path)
    train(watched, start(), (start(), start()), extra=lambda number: (number,))
    assert seen("learning_rate") == pytest.approx(RATES)


def test_a_schedule_below_zero_is_negative(tmp_path, seen):
    optimizer = optax.sgd(lambda count: 0.01 - 0.01 * count)
    step = nanhunt.watch(jax.jit(step_of(optimizer)), path=tmp_path)
    train(step, start(), optimizer.init(start()))
    assert seen("learning_rate") == pytest.approx([0.01, 0, -0.01])


def test_a_step_size_that_comes_with_its_minus_is_positive(tmp_path, seen):
    step = nanhunt.watch(jax.jit(ascent), path=tmp_path)
    train(step, start(), extra=lambda number: (-0.01 * number,))
    assert seen("learning_rate") == pytest.approx([0, 0.01, 0.02])


def test_a_rate_that_a_static_argument_may_choose_is_not_guessed(tmp_path, seen):
    step = jax.jit(lambda p, x, phase: sgd(p, x, RATES[phase]), static_argnums=2)
    train(nanhunt.watch(step, path=tmp_path), start(), extra=lambda number: (number // 2,))
    assert seen("learning_rate") == [pytest.approx(0.01), pytest.approx(0.01), None]


def among_metrics(params, x):
    params, loss = sgd(params, x)
    return params, {"bits": loss / math.log(2), "mean": x.mean(), "nats": loss}


def computed_again(params, x):
    return descend(params, jax.grad(loss_fn)(params, x)), loss_fn(params, x)


def without_penalty(params, x):
    def total(params):
        loss = loss_fn(params, x)
        return loss + 1e-9 * jnp.sum(params["w"] ** 2), loss

    gradients, loss = jax.grad(total, has_aux=True)(params)
    return descend(params, gradients), loss


def in_micro_batches(params, x):
    def add(sums, part):
        return jax.tree.map(jnp.add, sums, jax.value_and_grad(loss_fn)(params, part)), None

    zeros = 0.0, jax.tree.map(jnp.zeros_like, params)
    (loss, gradients), _ = jax.lax.scan(add, zeros, x.reshape(2, 2, 3))
    return descend(params, gradients, 0.05), loss / 2


RETURNS = {
    "among metrics": jax.jit(among_metrics),
    "computed again": jax.jit(computed_again),
    "without its penalty": jax.jit(without_penalty),
    "micro-batches": jax.jit(in_micro_batches),
    "kept by python": lambda params, x: (COMPILED(params, x)[0], None),
}


def true_losses():
    params, losses = start(), []
    for _ in range(STEPS):
        params, loss = COMPILED(params, BATCH)
        losses.append(float(loss))
    return pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("name", RETURNS)
def test_the_loss_is_the_steps_own(tmp_path, seen, name):
    train(nanhunt.watch(RETURNS[name], path=tmp_path), start())
    assert seen("loss") == true_losses()


def test_a_moving_average_gives_the_loss_until_it_has_no_digits_for_it(tmp_path, seen):
    @jax.jit
    def step(params, average, x):
        params, loss = sgd(params, x)
        return params, 0.9 * average + 0.1 * loss, None

    train(nanhunt.watch(step, path=tmp_path), start(), jnp.float32(0))
    assert seen("loss") == true_losses()
    train(nanhunt.watch(step, path=tmp_path), start(), jnp.float32(1e8))
    assert seen("loss")[STEPS:] == [None] * STEPS


def test_pmap(tmp_path, seen):
    optimizer = optax.sgd(SCHEDULE)

    def step(params, state, x):
        loss, gradients = jax.value_and_grad(loss_fn)(params, x)
        updates, state = optimizer.update(jax.lax.pmean(gradients, "i"), state)
        return optax.apply_updates(params, updates), state, loss

    state = jax.tree.map(lambda x: jnp.stack([x, x]), (start(), optimizer.init(start())))
    watched = nanhunt.watch(jax.pmap(step, "i"), path=tmp_path)
    losses = train(watched, *state, x=BATCH.reshape(2, 2, 3))
    assert seen("loss") == pytest.approx([np.mean(np.asarray(loss)) for loss in losses])
    assert seen("learning_rate") == pytest.approx(RATES)


def test_nnx_with_its_loss_only_in_a_metric(tmp_path, seen):
    model, average = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.metrics.Average()
    optimizer = nnx.Optimizer(model, optax.sgd(SCHEDULE), wrt=nnx.Param)

    @nanhunt.watch(path=tmp_path)
    @nnx.jit
    def step(model, optimizer, average, x):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, gradients)
        average.update(values=loss)

    losses = []
    for _ in range(STEPS):
        losses.append(float(jnp.mean(model(BATCH) ** 2)))
        step(model, optimizer, average, BATCH)
    assert seen("loss") == pytest.approx(losses, rel=1e-5)
    assert seen("learning_rate") == pytest.approx(RATES)


def test_a_norm_that_the_step_returns_is_reported(tmp_path, seen):
    def step(params, x):
        gradients = jax.grad(loss_fn)(params, x)
        return descend(params, gradients), optax.tree.norm(gradients)

    norms = train(nanhunt.watch(jax.jit(step), path=tmp_path), start())
    assert seen("gradient_norm") == list(map(float, norms))


def test_a_new_model_is_told_from_one_that_is_copied_or_edited(tmp_path, seen):
    step, params = nanhunt.watch(COMPILED, path=tmp_path), start()
    changes = {
        2: lambda: jax.device_get(params),
        4: lambda: params | {"w": params["w"] / 2},
        6: lambda: {"w": jnp.full((3, 2), 0.3), "b": jnp.zeros(2)},
    }
    for number in range(8):
        params = changes[number]() if number in changes else params
        params, _ = step(params, BATCH)
    assert seen("is_new_model") == [number == 6 for number in range(8)]


def keras_model(optimizer):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def keras_schedule():
    return keras.optimizers.schedules.CosineDecay(0.01, 9, warmup_target=0.04, warmup_steps=STEPS)


@pytest.mark.parametrize(
    ("optimizer", "rates"),
    [
        (lambda: keras.optimizers.AdamW(keras_schedule()), RATES),
        (lambda: keras.optimizers.SGD(keras_schedule(), 0.9, nesterov=True), RATES),
        (lambda: keras.optimizers.SGD(0.01, gradient_accumulation_steps=2), [0.01] * STEPS),
    ],
    ids=["adamw", "nesterov", "accumulating"],
)
def test_keras_gives_the_loss_of_each_batch_and_not_its_mean(tmp_path, seen, optimizer, rates):
    x, y = normal(11, 3), normal(11, 2)
    callback, model = nanhunt.keras.Watch(path=tmp_path), keras_model(optimizer())
    model.fit(x, y, 4, verbose=0, shuffle=False, callbacks=[callback])
    twin = keras_model(optimizer())
    step = nanhunt.watch(twin.train_on_batch, path=tmp_path, keep_every=1)
    losses = [step(x[at : at + 4], y[at : at + 4])[0] for at in (0, 4, 8)]
    assert seen("loss") == pytest.approx(losses * 2, rel=1e-5)
    assert seen("learning_rate") == pytest.approx(rates * 2)
    assert seen("batch_bytes") == [80, 80, 60] * 2
    np.testing.assert_equal(twin.get_weights(), model.get_weights())
