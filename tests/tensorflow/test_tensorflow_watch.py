"""`nanhunt.watch` on TensorFlow, and NaN that is born in a tf.data pipeline."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import nanhunt
from helpers import bisect, faithful_replay, first_finding, marked_line, read_graph, read_summary
from nanhunt.catch import exits
from nanhunt.tensorflow.capture import repeatable_random
from tensorflow_helpers import end_with_an_error, normal, same_bits

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])


def watch(function, folder, **options):
    return nanhunt.watch(function, path=folder, diagnosis_seconds=0, **options)


class Training:
    """The slope of its loss is infinite for a row of zeros, and the loss stays finite."""

    def __init__(self, noise=lambda x: x):
        self.weight = tf.Variable(normal(3), name="weight")
        self.optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
        self.noise = noise

    def step(self, x):
        with tf.GradientTape() as tape:
            squares = tf.square(self.noise(x) * self.weight)
            loss = tf.reduce_mean(tf.sqrt(tf.reduce_sum(squares, 1)))  # norm
        self.optimizer.apply([tape.gradient(loss, self.weight)], [self.weight])
        return loss


def batches(count, bad=()):
    for number in range(count):
        x = normal(4, 3, seed=number).numpy()
        x[2] *= number not in bad
        yield x


def failure_of(step, data):
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        for batch in data:
            step(batch)
        step.check()
    return first_finding(caught.value.trace)


def failure_at_exit(step, data, folder):
    for batch in data:
        step(batch)
    assert exits.run_last_checks()
    return first_finding(folder)


@both_ways
def test_the_step_of_birth_is_found(wrap, size, tmp_path):
    finding = failure_of(watch(wrap(Training().step), tmp_path), batches(9, bad=[5]))
    assert (finding["cause"], finding["step"], finding["samples"]) == ("singular-gradient", 5, [2])
    assert finding["location"]["line"] == marked_line("norm")


def test_the_history_has_the_norms_and_the_learning_rate(tmp_path):
    finding = failure_of(watch(Training().step, tmp_path), batches(4, bad=[3]))
    last = read_graph(finding["trace"])["history"][-1]
    assert last.keys() >= {"loss", "gradient_norm", "parameter_norm"}
    assert (last["step"], last["learning_rate"]) == (2, pytest.approx(0.01))


@both_ways
def test_healthy_training_keeps_its_bits_and_its_random_stream(wrap, tmp_path):
    def train(watcher):
        tf.random.set_seed(3)
        training = Training(lambda x: x + tf.random.normal(x.shape))
        step = watcher(wrap(training.step))
        return [*map(step, batches(5)), training.weight]

    assert same_bits(train(lambda f: f), train(lambda f: watch(f, tmp_path, keep_every=2)))
    traces = sorted(tmp_path.rglob("*.h5"))
    assert [read_summary(trace)["step"] for trace in traces] == [0, 2, 4]
    faithful_replay(traces[-1])


@both_ways
@pytest.mark.parametrize("on_failure", ["skip", "continue"])
def test_a_rerun_leaves_the_random_stream_alone(wrap, on_failure, tmp_path):
    def draws(watcher):
        tf.random.set_seed(3)
        total = tf.Variable(0.0)

        def step(x):
            total.assign(total + tf.math.log(x))
            return tf.math.log(x), tf.random.normal([2], seed=1), tf.random.uniform([2])

        step = watcher(wrap(step))
        return [step(tf.constant(x))[1:] for x in (1.0, 2.0, -1.0, 3.0)]

    assert same_bits(draws(lambda f: f), draws(lambda f: watch(f, tmp_path, on_failure=on_failure)))
    assert first_finding(tmp_path)["step"] == 2


@both_ways
def test_skip_undoes_the_bad_step(wrap, tmp_path):
    alone, watched = Training(), Training()
    plain, step = wrap(alone.step), watch(wrap(watched.step), tmp_path, on_failure="skip")
    for number, batch in enumerate(batches(5, bad=[2])):
        step(batch)
        if number != 2:
            plain(batch)
    assert same_bits(
        [alone.weight, *alone.optimizer.variables], [watched.weight, *watched.optimizer.variables]
    )


def fails_on_a_rare_draw():
    weight = tf.Variable(1.0)

    def step(x):
        weight.assign_add(1.0)
        return tf.reduce_sum(tf.math.log(tf.random.uniform([4]) - 0.02 + 0 * x))

    return step


def test_eager_draws_are_given_again(tmp_path, large):
    tf.random.set_seed(None)
    finding = failure_of(watch(fails_on_a_rare_draw(), tmp_path), [1.0] * 2000)
    assert finding["cause"] == "log-of-nonpositive"


def test_the_option_makes_a_functions_draws_repeatable(tmp_path, large, monkeypatch):
    tf.random.set_seed(None)
    monkeypatch.setattr(repeatable_random, "_is_on", False)
    nanhunt.tensorflow.repeatable_random()
    step = watch(tf.function(fails_on_a_rare_draw()), tmp_path)
    finding = failure_of(step, [tf.constant(1.0)] * 2000)
    assert finding["cause"] == "log-of-nonpositive"
    assert read_summary(finding["trace"])["notes"] == []


def test_draws_that_cannot_be_repeated_are_disclosed(tmp_path):
    tf.random.set_seed(None)
    training = Training(lambda x: tf.nn.dropout(x, 1e-6))
    finding = failure_of(watch(tf.function(training.step), tmp_path), batches(3, bad=[1]))
    assert "other draws than the run had" in read_summary(finding["trace"])["notes"][0]


@both_ways
def test_a_step_that_takes_from_an_iterator(wrap, large, tmp_path):
    training = Training()
    data = iter(tf.data.Dataset.from_tensor_slices(np.stack(list(batches(9, bad=[3])))).prefetch(2))
    finding = failure_of(watch(wrap(lambda it: training.step(next(it))), tmp_path), [data] * 6)
    assert (finding["cause"], finding["step"], finding["samples"]) == ("singular-gradient", 3, [2])


def test_a_function_that_loops_over_a_dataset(tmp_path):
    training = Training()

    @tf.function
    def epoch(dataset):
        total = 0.0
        for x in dataset:
            total += training.step(x)
        return total

    epochs = [np.stack(list(batches(4, bad))) for bad in ([], [2])]
    finding = failure_of(watch(epoch, tmp_path), map(tf.data.Dataset.from_tensor_slices, epochs))
    assert (finding["step"], finding["iteration"], finding["samples"]) == (1, [2], [2])
    assert finding["location"]["line"] == marked_line("norm")


@pytest.mark.parametrize("size", [1, 5000], ids=["kept with the step", "forces a snapshot"])
def test_a_change_between_steps_is_part_of_the_rerun(size, large, tmp_path):
    divisor, total = tf.Variable(tf.ones(size)), tf.Variable(tf.zeros(size))
    step = watch(tf.function(lambda: total.assign_add(1 / (divisor - total))[0]), tmp_path)
    divisor.assign(divisor * 8)
    step(), step(), step()
    divisor.assign(total)
    with pytest.raises(nanhunt.NonFiniteError):
        step()
    assert (first_finding(tmp_path)["cause"], first_finding(tmp_path)["step"]) == (
        "divide-by-zero",
        3,
    )


@both_ways
def test_a_hand_written_loss_scaler_is_quiet(wrap, tmp_path):
    weight, scale = tf.Variable([1.0, 2.0]), tf.Variable(2.0**18)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.cast(tf.reduce_sum(tf.cast(weight, "float16") * x), "float32")
            scaled = loss * scale
        gradient = tape.gradient(scaled, weight) / scale
        is_finite = tf.reduce_all(tf.math.is_finite(gradient))
        weight.assign_sub(tf.where(is_finite, 0.01 * gradient, 0.0))
        scale.assign(tf.where(is_finite, scale, scale / 2))
        return loss, tf.norm(gradient)

    watched = watch(wrap(step), tmp_path, keep_every=2)
    for _ in range(6):
        watched(tf.ones(2, "float16"))
    assert float(scale) == 2**15
    assert bisect(tmp_path)["verdict"] == "clean"


def test_the_positions_in_a_ragged_batch_are_not_taken_for_rows(tmp_path):
    table = tf.Variable(normal(5, 2))
    step = watch(lambda items: tf.reduce_sum(tf.gather(table, items.values)), tmp_path)
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(tf.ragged.constant([[0, 1, 2], [7]]))
    end_with_an_error()
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["samples"]) == ("index-out-of-range", None)


def test_a_returned_mask_is_quiet_until_it_holds_nan(tmp_path):
    step = watch(lambda x: tf.where(x > 0, tf.sqrt(x - 1), -np.inf), tmp_path)
    finding = failure_at_exit(
        step, [tf.constant([-1.0, x]) for x in (2.0, 3.0, 0.5, 2.0)], tmp_path
    )
    assert (finding["cause"], finding["step"]) == ("domain-error", 2)


def test_one_more_infinity_than_a_returned_mask_has_is_a_fault(tmp_path):
    masked = tf.function(lambda x: tf.where([True, True, False], tf.math.log(x), -np.inf))
    data = [tf.constant([1.0, x, 3.0]) for x in (2.0, 2.0, 2.0, 0.0, 2.0)]
    finding = failure_at_exit(watch(masked, tmp_path), data, tmp_path)
    assert (finding["cause"], finding["step"]) == ("log-of-nonpositive", 3)


@both_ways
@pytest.mark.parametrize("period", [3, 40], ids=["known-count", "many-counts"])
def test_a_mask_that_varies_hides_no_infinity(wrap, period, tmp_path):
    masked = wrap(lambda batch: tf.where(batch[1], tf.math.log(batch[0]), -np.inf))
    at = tf.range(64)
    data = [
        (tf.cast((at > 0) | (step != 25), tf.float32), at < 50 - step % period)
        for step in range(30)
    ]
    finding = failure_at_exit(watch(masked, tmp_path), data, tmp_path)
    assert (finding["cause"], finding["step"]) == ("log-of-nonpositive", 25)


def test_without_snapshots_an_eager_step_is_caught_before_its_update(tmp_path):
    finding = failure_of(watch(Training().step, tmp_path, snapshot_every=0), batches(5, bad=[3]))
    assert (finding["cause"], finding["step"]) == ("singular-gradient", 3)


def test_without_snapshots_a_compiled_step_leaves_its_batch(tmp_path):
    step = watch(tf.function(Training().step), tmp_path, snapshot_every=0)
    with (
        pytest.warns(RuntimeWarning, match="again"),
        pytest.raises(nanhunt.NonFiniteError) as caught,
    ):
        for batch in batches(5, bad=[1]):
            step(batch)
    assert [entry["role"] for entry in read_graph(caught.value.trace)["inputs"]] == ["batch"]
    assert bisect(caught.value.trace)["verdict"] == "inconclusive"


def trained_on(measure):
    weight = tf.Variable(1.0)

    def step(batch):
        with tf.GradientTape() as tape:
            loss = weight * measure(batch)
        weight.assign_sub(0.01 * tape.gradient(loss, weight))

    return step


def table_with_a_zero():
    table = np.random.default_rng(0).uniform(1, 2, (40, 3)).astype("float32")
    table[23, 1] = 0
    return tf.data.Dataset.from_tensor_slices(table)


def logarithm(x):
    return tf.math.log(x)  # logarithm


def jittered(x):
    return logarithm(x * tf.random.uniform([], 1, 2))


PIPELINES = {
    "shuffled": lambda rows: rows.shuffle(40).map(logarithm, tf.data.AUTOTUNE).batch(8).prefetch(2),
    "two maps": lambda rows: rows.map(logarithm).cache().map(lambda x: x + 1).batch(8).repeat(),
    "after batching": lambda rows: rows.shuffle(40).batch(8).map(logarithm),
    "random": lambda rows: rows.map(jittered).shuffle(40).batch(8),
    "zipped": lambda rows: tf.data.Dataset.zip(rows.map(logarithm), rows).batch(8),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_nan_from_a_map_function_is_blamed_on_its_line(name, tmp_path):
    tf.random.set_seed(None)  # With a seed, the draws could be repeated.
    seen = []

    def step(batch):
        seen.append(tf.nest.flatten(batch)[0])
        return tf.reduce_mean(seen[-1])

    finding = failure_of(watch(trained_on(step), tmp_path), PIPELINES[name](table_with_a_zero()))
    assert (finding["cause"], finding["phase"]) == ("log-of-nonpositive", "input")
    assert finding["location"]["line"] == marked_line("logarithm")
    assert finding["samples"] == np.flatnonzero(np.isinf(seen[-1]).any(1)).tolist()
    assert finding["confirmed"]
    assert ("another element" in str(read_summary(finding["trace"])["notes"])) == (name == "random")


def test_a_nan_in_the_source_is_not_blamed_on_a_map_function(tmp_path):
    rows = tf.data.Dataset.from_tensor_slices(np.float32([[1], [2], [3], [np.nan]]))
    finding = failure_of(watch(lambda x: tf.reduce_mean(x), tmp_path), rows.map(logarithm).batch(2))
    assert (finding["cause"], finding["samples"]) == ("nonfinite-input", [1])


@pytest.mark.parametrize(
    ("on_failure", "cause", "reads"),
    [("raise", "log-of-nonpositive", 2), ("skip", "nonfinite-input", 1)],
)
def test_a_generator_is_read_again_only_if_the_training_ends(on_failure, cause, reads, tmp_path):
    started = []

    def generate():
        started.append(True)
        yield from (1.0, 2.0, 0.0, 3.0)

    rows = tf.data.Dataset.from_generator(generate, output_signature=tf.TensorSpec([]))
    step = watch(trained_on(tf.reduce_mean), tmp_path, on_failure=on_failure)
    with contextlib.suppress(nanhunt.NonFiniteError):
        for batch in rows.map(logarithm).batch(2):
            step(batch)
    assert (first_finding(tmp_path)["cause"], len(started)) == (cause, reads)


def test_an_unrelated_pipeline_is_not_blamed(tmp_path):
    other = iter(table_with_a_zero().map(logarithm).batch(8))
    batch = np.ones((8, 3), "float32")
    batch[5, 1] = -np.inf
    finding = failure_of(watch(trained_on(tf.reduce_mean), tmp_path), [batch])
    assert finding["cause"] == "nonfinite-input"
    assert next(other).shape == (8, 3)


def test_a_step_that_takes_from_a_generator_is_run_again_on_its_element(tmp_path):
    training, given = Training(), []

    def source():
        for batch in batches(6, bad=[3]):
            given.append(batch)
            yield batch

    spec = tf.TensorSpec([4, 3])
    elements = iter(tf.data.Dataset.from_generator(source, output_signature=spec))
    function = tf.function(lambda iterator: training.step(next(iterator)))
    finding = failure_of(watch(function, tmp_path, keep_every=2), [elements] * 6)
    assert (finding["cause"], finding["step"], finding["samples"]) == ("singular-gradient", 3, [2])
    assert same_bits([*elements], given[4:]) and len(given) == 6
    assert "grad.weight" in faithful_replay(min(tmp_path.glob("*.h5"))).outputs
