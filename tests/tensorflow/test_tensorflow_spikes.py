"""`spikes=True`, and the losses and rates that it goes by."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import nanhunt
from helpers import faithful_replay, first_finding, read_graph, read_summary
from spiking_programs import (
    BAD_ROW,
    BAD_STEP,
    BATCH,
    PROGRAMS,
    STEPS,
    batches,
    cosine,
    falling,
    table,
)
from tensorflow_helpers import names_with_role, quick_only, record_forked, run_forked, same_bits

SOURCE = (Path(__file__).parent / "spiking_programs.py").read_text()


def unwatched(train):
    return train(lambda step: step, [])


def watched(train, folder):
    options = {"path": folder, "spikes": True}
    return train(lambda step: nanhunt.watch(step, **options), [nanhunt.keras.Watch(**options)])


def check_trace(folder, rate_at):
    (trace,) = folder.glob("*.h5")
    summary, graph = read_summary(trace), read_graph(trace)
    assert (summary["step"], summary["symptom"]["kind"]) == (BAD_STEP, "spike")
    outputs = faithful_replay(trace).outputs
    loss = sum(outputs[name] for name in names_with_role(trace, "outputs", "loss"))
    assert loss == pytest.approx(summary["spike"]["value"], rel=1e-4)
    settings = {each["name"]: each["value"] for each in graph["settings"]}
    rates = [*(each["learning_rate"] for each in graph["history"]), settings["learning_rate"]]
    assert rates == pytest.approx([rate_at(step) for step in range(BAD_STEP + 1)], rel=1e-4)
    assert len(names_with_role(trace, "inputs", "batch")) == 2
    for name in names_with_role(trace, "inputs", "parameter"):
        # A strategy has nameless variables of its own.
        assert {f"grad.{name}", f"new.{name}"} <= outputs.keys() or name.startswith("Variable")
    finding = first_finding(trace)
    assert (finding["cause"], finding["samples"]) == ("outlier-rows", [BAD_ROW])
    return trace


QUICK = ("eager", "loss scale", "only a metric", "nesterov by hand", "eager rms by hand")


@pytest.mark.parametrize("name", quick_only(PROGRAMS, *QUICK, "train_on_batch", "fit", "session"))
def test_the_step_is_traced_with_its_own_loss_and_rate(name, tmp_path):
    train, rate_at = PROGRAMS[name]
    assert same_bits(watched(train, tmp_path), unwatched(train))
    trace = check_trace(tmp_path, rate_at)
    assert names_with_role(trace, "inputs", "optimizer") or "by hand" in name
    assert "session" in name or any(
        "hidden" in x.get("scope", "") for x in read_graph(trace)["sites"]
    )


def test_a_large_eager_step_is_copied_for_a_spike(tmp_path, monkeypatch):
    monkeypatch.setattr("nanhunt.tensorflow.watch.snapshots._MAX_SAVED_BYTES", 0)
    monkeypatch.setattr("nanhunt.tensorflow.watch.snapshots._SMALL_BYTES", 16)
    train, rate_at = PROGRAMS["eager"]
    assert same_bits(watched(train, tmp_path), unwatched(train))
    last = read_graph(check_trace(tmp_path, rate_at))["history"][-1]
    assert last["gradient_norms"].keys() == last["parameter_norms"].keys()


def test_without_a_copy_there_is_no_trace(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("nanhunt.tensorflow.watch.snapshots._SMALL_BYTES", 16)
    train, _ = PROGRAMS["eager"]
    options = {"path": tmp_path, "spikes": True, "snapshot_every": 0}
    weights = train(lambda step: nanhunt.watch(step, **options), [])
    assert same_bits(weights, unwatched(train))
    assert "no copy of the state" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.h5"))


def test_a_rate_that_turns_negative_is_a_spike(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 - 0.006 * epoch)
    x, y = (each[: 2 * BATCH] for each in table())
    model.fit(x, y, BATCH, 3, 0, [scheduler, nanhunt.keras.Watch(path=tmp_path, spikes=True)])
    (trace,) = tmp_path.glob("*.h5")
    summary = read_summary(trace)
    assert (summary["step"], summary["spike"]["value"]) == (4, pytest.approx(-0.002))
    assert first_finding(trace)["cause"] == "learning-rate-jump"


def test_the_next_model_is_no_spike(tmp_path):
    def step(weight):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(weight - 1))
        weight.assign_sub(0.05 * tape.gradient(loss, weight))

    step = nanhunt.watch(step, path=tmp_path, spikes=True)
    for _ in range(2):
        weight = tf.Variable(np.zeros(2, "float32"))
        for _ in range(60):
            step(weight)
    assert not list(tmp_path.glob("*.h5"))


@pytest.mark.parametrize(
    "name", quick_only(["eager", "eager rms by hand", "function", "fit"], "eager")
)
def test_the_command_writes_it_and_ends_well(name, tmp_path):
    script = f"{SOURCE}\nPROGRAMS[{name!r}][0](lambda step: step, [])"
    status, output = record_forked(tmp_path, script, "--spikes")
    assert status == 0, output
    check_trace(tmp_path / "traces", PROGRAMS[name][1])


@pytest.mark.full
def test_the_losses_of_replicas_add_up(tmp_path):
    script = f"""{SOURCE}
import nanhunt
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
watched = MIRRORED(None, [nanhunt.keras.Watch(path="traces", spikes=True)])
assert all(np.array_equal(x, y) for x, y in zip(watched, MIRRORED(None, [])))
"""
    status, output = run_forked(tmp_path, script)
    assert status == 0, output
    check_trace(tmp_path / "traces", cosine)


def test_a_step_that_starts_a_shuffled_dataset_keeps_its_order(tmp_path):
    def train(watch):
        dataset, weight, drawn = (
            tf.data.Dataset.range(100).shuffle(100, seed=1),
            tf.Variable(0.0),
            [],
        )

        def step(target):
            number = next(iter(dataset))
            with tf.GradientTape() as tape:
                loss = tf.square(weight - target) + 1
            weight.assign_sub(0.01 * tape.gradient(loss, weight))
            return number

        step = watch(step)
        for number in range(BAD_STEP + 4):
            drawn.append(int(step(tf.constant(300.0 if number == BAD_STEP else 1.0))))
        return drawn

    drawn = train(lambda step: nanhunt.watch(step, path=tmp_path, spikes=True))
    assert drawn == train(lambda step: step)
    assert len(list(tmp_path.glob("*.h5"))) == 1


TAKERS = {
    "next": (next, lambda step: step),
    "optional": (lambda rows: rows.get_next_as_optional().get_value(), lambda step: step),
    "in a function": (next, tf.function),
}


@pytest.mark.parametrize(("take", "compile_step"), TAKERS.values(), ids=TAKERS)
def test_a_step_may_take_its_own_batch(take, compile_step, tmp_path):
    def train(watch, callbacks):
        rows = iter(tf.data.Dataset.from_tensor_slices(table()).batch(BATCH))
        weight, count = tf.Variable(tf.zeros((3, 1))), tf.Variable(0.0, trainable=False)

        def step():
            x, y = take(rows)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(x @ weight - y))
            weight.assign_sub(falling(count) * tape.gradient(loss, weight))
            count.assign_add(1)
            return loss

        step = watch(compile_step(step))
        return [step() for _ in range(STEPS)]

    assert same_bits(watched(train, tmp_path), unwatched(train))
    history = read_graph(check_trace(tmp_path, falling))["history"]
    assert history[0].get("batch_bytes") == (None if take is not next else BATCH * 4 * 4)


REPORTS = {
    "a mean of the same": lambda errors, loss: tf.reduce_mean(errors),
    "a root": lambda errors, loss: {"root": tf.sqrt(loss / 2)},
}


@pytest.mark.parametrize("report", REPORTS.values(), ids=REPORTS)
def test_the_loss_is_solved_from_what_is_returned(report, tmp_path):
    weight, count = tf.Variable(tf.zeros((3, 1))), tf.Variable(0, trainable=False)
    rates = tf.constant([falling(step) for step in range(400)])

    @nanhunt.watch(path=tmp_path, spikes=True)
    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            errors = tf.square(x @ weight - y)
            loss = tf.reduce_sum(errors) / 4
        weight.assign_sub(tf.gather(rates, count) * tape.gradient(loss, weight))
        count.assign_add(1)
        return report(errors, loss)

    for batch in batches():
        step(*batch)
    check_trace(tmp_path, falling)


def test_a_scale_that_the_step_leaves_out_of_its_result_is_no_spike(tmp_path):
    weight, scale = tf.Variable(tf.ones(4)), tf.Variable(1.0, trainable=False)

    @nanhunt.watch(path=tmp_path, spikes=True)
    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x * weight))
            scaled = loss * scale
        weight.assign_sub(1e-3 * tape.gradient(scaled, weight) / scale)
        return loss

    rng = np.random.default_rng(0)
    for number in range(48):
        scale.assign(1000.0 if number >= 40 else 1.0)
        step(tf.constant(rng.normal(size=(64, 4)), tf.float32))
    step.check()
    assert not list(tmp_path.glob("*.h5"))
