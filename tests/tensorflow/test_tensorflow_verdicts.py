"""What counts as a failure, a handled step, a warning or nothing, under `watch`."""

import contextlib
import os
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import nanhunt
from helpers import bisect, first_finding, marked_line, read_summary
from tensorflow_helpers import same_bits


def wrapped(step):
    traced = tf.function(step)
    return lambda *batch: traced(*batch)


WAYS = {"eager": lambda step: step, "function": tf.function, "wrapped": wrapped}
each_way = pytest.mark.parametrize("wrap", WAYS.values(), ids=WAYS)


def watch(function, folder, **options):
    return nanhunt.watch(function, path=folder, diagnosis_seconds=0, **options)


def prices(count, bad=(), value=0.0):
    return [tf.constant([2.0, value if number in bad else 3.0]) for number in range(count)]


class Training:
    def __init__(self):
        self.weight = tf.Variable([1.0, 2.0], name="weight")

    def gradient(self, price):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.weight - tf.math.log(price)))  # log
        return loss, tape.gradient(loss, self.weight)

    def plain(self, price):
        loss, gradient = self.gradient(price)
        self.weight.assign_sub(0.1 * gradient)
        return loss

    def skips_by_branch(self, price):
        loss, gradient = self.gradient(price)
        if tf.math.is_finite(loss):
            self.weight.assign_sub(0.1 * gradient)
        return loss

    def skips_by_where(self, price):
        loss, gradient = self.gradient(price)
        self.weight.assign(0.99 * self.weight - tf.where(tf.math.is_finite(loss), gradient, 0) / 9)
        return loss

    def skips_in_silence(self, price):
        _, gradient = self.gradient(price)
        if tf.norm(gradient) < 100:
            self.weight.assign_sub(0.1 * gradient)


@each_way
@pytest.mark.parametrize("name", ["skips_by_branch", "skips_by_where", "skips_in_silence"])
def test_a_skipped_step_is_handled(wrap, name, size, end_program, capsys, tmp_path):
    alone, watched = Training(), Training()
    plain, step = wrap(getattr(alone, name)), watch(wrap(getattr(watched, name)), tmp_path)
    for price in prices(9, bad=[2, 3, 6]):
        plain(price), step(price)
    assert not end_program()
    assert same_bits([alone.weight], [watched.weight])
    assert capsys.readouterr().err.count("nanhunt: warning") == 1
    assert bisect(tmp_path)["warnings"]


@pytest.mark.parametrize("way", ["eager", "function"])
def test_the_trace_of_a_handled_step_shows_its_fault(way, end_program, tmp_path):
    step = watch(WAYS[way](Training().skips_by_where), tmp_path, on_failure="continue")
    list(map(step, prices(5, bad=[2])))
    end_program()
    finding = first_finding(tmp_path)
    assert (finding["step"], finding["location"]["line"]) == (2, marked_line("log"))
    assert read_summary(finding["trace"])["handled"]


@each_way
def test_skips_that_never_end_are_a_failure(wrap, tmp_path):
    step = watch(wrap(Training().skips_in_silence), tmp_path)
    with pytest.raises(nanhunt.NonFiniteError):
        list(map(step, prices(70, bad=range(3, 70))))
    assert first_finding(tmp_path)["location"]["line"] == marked_line("log")


@each_way
def test_a_break_on_a_skipped_step_is_a_failure(wrap, size, end_program, tmp_path):
    step = watch(wrap(Training().skips_by_branch), tmp_path)
    for price in prices(9, bad=[4]):
        if not np.isfinite(step(price)):
            break
    assert end_program()
    finding = first_finding(tmp_path)
    assert (finding["step"], finding["location"]["line"]) == (4, marked_line("log"))


def test_an_exit_before_the_gradient_gets_its_trace(end_program, tmp_path):
    weight = tf.Variable(1.0)

    def step(price):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * tf.math.log(price))  # exit
            if not np.isfinite(float(loss)):
                sys.exit(1)
        weight.assign_sub(0.1 * tape.gradient(loss, weight))

    with pytest.raises(SystemExit):
        list(map(watch(step, tmp_path), prices(9, bad=[4])))
    end_program()
    finding = first_finding(tmp_path)
    assert (finding["step"], finding["location"]["line"]) == (4, marked_line("exit"))
    assert read_summary(finding["trace"])["symptom"]["kind"] == "loss"


@each_way
def test_a_bad_loss_with_finite_gradients_is_a_failure(wrap, tmp_path):
    weight = tf.Variable(1.0)

    def step(price):
        with tf.GradientTape() as tape:
            loss = weight**2 + tf.reduce_sum(tf.math.log(price))
        weight.assign_sub(0.1 * tape.gradient(loss, weight))
        return {"anything": loss}

    with pytest.raises(nanhunt.NonFiniteError) as caught:
        list(map(watch(wrap(step), tmp_path), prices(5, bad=[2])))
    assert (caught.value.step, float(weight)) == (2, pytest.approx(0.64))


@each_way
def test_a_metric_is_a_warning_whatever_its_name(wrap, end_program, capsys, tmp_path):
    training = Training()

    def step(price):
        return {"loss": price[1] / price[1], "cost": training.plain(price + 1)}

    list(map(watch(wrap(step), tmp_path), prices(6, bad=[2])))
    assert not end_program()
    assert "result.loss. The training itself is finite" in capsys.readouterr().err


@each_way
def test_placeholders_are_quiet(wrap, end_program, capsys, tmp_path):
    training, calls = Training(), []
    lowest, last = tf.Variable(0.0), tf.Variable(0.0, trainable=False)

    def step(price, labels):
        calls.append(None)
        lowest.assign(np.inf)
        last.assign(tf.reduce_sum(labels))
        loss = training.plain(price + tf.where(tf.math.is_nan(labels), 0.0, labels))
        return loss, labels, tf.where(price > 2, price, -np.inf)

    step = watch(wrap(step), tmp_path)
    for price in prices(6):
        step(price, tf.constant([1.0, np.nan]))
    assert not end_program()
    assert "nanhunt" not in capsys.readouterr().err
    assert len(calls) in (1, 6)
    report = bisect(tmp_path)
    assert report["verdict"] == "clean" and not report.get("warnings")


@each_way
def test_a_running_statistic_that_goes_bad_is_a_failure(wrap, end_program, tmp_path):
    training, mean = Training(), tf.Variable(0.0, trainable=False)

    def step(price):
        mean.assign(0.9 * mean + tf.sqrt(price[1]))  # statistic
        return training.plain(tf.abs(price))

    with pytest.raises(nanhunt.NonFiniteError) as caught:
        list(map(watch(wrap(step), tmp_path), prices(6, bad=[2], value=-1.0)))
    assert caught.value.step == 2
    assert first_finding(tmp_path)["location"]["line"] == marked_line("statistic")


@pytest.mark.parametrize("way", ["eager", "function"])
def test_an_update_outside_the_step_is_held(way, tmp_path):
    training = Training()
    step = watch(WAYS[way](training.gradient), tmp_path)
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        for price in prices(5, bad=[3]):
            training.weight.assign_sub(0.1 * step(price)[1])
    assert caught.value.step == 3 and np.isfinite(training.weight).all()
    assert first_finding(tmp_path)["location"]["line"] == marked_line("log")


@pytest.mark.parametrize("room", [0, 1 << 20], ids=["not copied", "copied"])
def test_a_nan_that_the_update_makes(room, monkeypatch, tmp_path):
    monkeypatch.setattr("nanhunt.tensorflow.watch.snapshots._MAX_SAVED_BYTES", room)
    weight, optimizer = tf.Variable(tf.ones(2000)), keras.optimizers.Adam(epsilon=0)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * x)
        optimizer.apply([tape.gradient(loss, weight)], [weight])  # update

    with pytest.raises(nanhunt.NonFiniteError):
        watch(step, tmp_path)(tf.range(2000.0))
    assert np.isfinite(weight).all()
    assert first_finding(tmp_path)["location"]["line"] == marked_line("update")


@each_way
def test_a_caught_error_is_handled(wrap, end_program, tmp_path):
    training = Training()
    step = watch(wrap(lambda x: training.plain(tf.debugging.check_numerics(x, "x"))), tmp_path)
    for price in prices(5, bad=[2], value=np.nan):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            step(price)
    assert not end_program()
    assert bisect(tmp_path)["warnings"]


@pytest.mark.parametrize("name", ["plain", "skips_in_silence"])
def test_the_side_effects_of_a_graph_happen_once(name, large, end_program, tmp_path):
    update, seen = getattr(Training(), name), []
    log = tmp_path / "log.txt"

    @tf.function
    def step(price):
        tf.print("step", output_stream=f"file://{log}")
        return update(tf.numpy_function(lambda x: (seen.append(x), x)[1], [price], tf.float32))

    with contextlib.suppress(nanhunt.NonFiniteError):
        list(map(watch(step, tmp_path / "traces"), prices(7, bad=[5])))
    end_program()
    assert len(seen) == len(log.read_text().split()) == (6 if name == "plain" else 7)
    assert bisect(tmp_path / "traces")["verdict"] == ("found" if name == "plain" else "clean")


def test_a_rerun_writes_nothing(tmp_path):
    training, folder = Training(), tmp_path / "run"
    checkpoint = tf.train.Checkpoint(weight=training.weight)
    manager = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=2)
    writer = tf.summary.create_file_writer(str(folder))
    contents = []

    def files():
        return {name: (folder / name).read_bytes() for name in os.listdir(folder)}

    def step(price):
        manager.save()
        checkpoint.write(folder / f"plain-{len(contents)}")
        tf.io.write_file(str(folder / f"note-{len(contents)}"), "note")
        with tf.io.gfile.GFile(folder / "log", "a") as log:
            log.write("step")
        with writer.as_default():
            tf.summary.write("price", price[0], 0)
        writer.flush()
        contents.append(files())
        training.plain(price)

    with pytest.raises(nanhunt.NonFiniteError):
        list(map(watch(step, tmp_path / "traces"), prices(5, bad=[3])))
    assert len(contents) == 5 and files() == contents[3]
    assert first_finding(tmp_path / "traces")["location"]["line"] == marked_line("log")
