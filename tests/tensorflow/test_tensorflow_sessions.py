"""`tf.compat.v1.Session` under `watch` and in a `with` block."""

import numpy as np
import pytest
import tensorflow as tf

import nanhunt
import session_programs as programs
from helpers import (
    bisect,
    faithful_replay,
    first_finding,
    marked_line,
    read_summary,
    relative_error,
)
from nanhunt.catch import exits
from nanhunt.tensorflow import prepare
from nanhunt.tensorflow.core import graph_annotations
from session_programs import Training, graph_mode, rows, v1, weights
from tensorflow_helpers import (
    end_with_an_error,
    names_with_role,
    ops_of,
    quick_only,
    recording,
    same_bits,
)


@pytest.fixture(params=[True, False], ids=["tensorflow 1", "tensorflow 2"])
def graph(request):
    prepare()
    with graph_mode(request.param) as graph:
        yield graph


@pytest.fixture
def old_graph():
    prepare()
    with graph_mode(is_old=True) as graph:
        yield graph


def watch(function, folder, **options):
    return nanhunt.watch(function, path=folder, diagnosis_seconds=0, **options)


def forget_annotations(graph):
    """As if it had been built before nanhunt was set up."""
    graph.nanhunt_annotations = graph_annotations.GraphAnnotations(complete=False)


def failure_of(step, data):
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        for batch in data:
            step(batch)
    return first_finding(caught.value.trace)


def check_replay(training, path):
    training.step(rows(0))
    loss = training.session.run(training.loss, {training.x: rows(1)})
    with recording(path):
        training.step(rows(1))
    outputs = faithful_replay(path).outputs
    new = {f"new.{x.op.name}": y for x, y in zip(training.variables, training.state(), strict=True)}
    assert relative_error(outputs, new) < 1e-5
    return loss, outputs


@pytest.mark.parametrize("has_annotations", [True, False], ids=["annotated", "inferred"])
@pytest.mark.parametrize("model", ["convolution", "recurrence", "nested_loops", "embedding"])
def test_a_replay_gives_the_variables_of_the_run(model, has_annotations, graph, tmp_path):
    training = Training(getattr(programs, model))
    if not has_annotations:
        forget_annotations(graph)
    loss, outputs = check_replay(training, tmp_path / "step.h5")
    assert model == "convolution" or np.allclose(outputs["loss"], loss)
    trained = {f"grad.{each.op.name}" for each in v1.trainable_variables()}
    assert set(names_with_role(tmp_path / "step.h5", "outputs", "gradient")) == trained
    assert "beta1_power" in names_with_role(tmp_path / "step.h5", "inputs", "optimizer")


OPTIMIZERS = {
    "descent": lambda: v1.train.GradientDescentOptimizer(0.1),
    "momentum": lambda: v1.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
    "rmsprop": lambda: v1.train.RMSPropOptimizer(0.1, momentum=0.5),
    "centered": lambda: v1.train.RMSPropOptimizer(0.1, centered=True),
    "adadelta": lambda: v1.train.AdadeltaOptimizer(10.0, epsilon=1e-3),
    "ftrl": lambda: v1.train.FtrlOptimizer(0.1, l1_regularization_strength=0.01),
    "shrinking": lambda: v1.train.FtrlOptimizer(0.1, l2_shrinkage_regularization_strength=0.1),
}


@pytest.mark.parametrize("name", quick_only(OPTIMIZERS, "momentum", "centered", "ftrl"))
def test_dense_and_sparse_updates_are_replayed(name, graph, tmp_path):
    check_replay(Training(programs.embedding, OPTIMIZERS[name]()), tmp_path / "step.h5")


@pytest.mark.parametrize("is_old", [True, False])
def test_a_healthy_training_keeps_its_bits_its_elements_and_its_graph(is_old, tmp_path):
    def train(wrap):
        with graph_mode(is_old) as graph:
            data = tf.data.Dataset.from_tensor_slices(np.concatenate([rows(n) for n in range(6)]))
            elements = v1.data.make_initializable_iterator(data.shuffle(8).batch(4))
            training = Training(programs.convolution, source=elements.get_next())
            summaries = v1.summary.merge_all()
            graph.finalize()
            step, count = wrap(lambda: training.session.run([training.update, summaries])), 0
            for _ in range(2):
                training.session.run(elements.initializer)
                with pytest.raises(tf.errors.OutOfRangeError):
                    while step():
                        count += 1
            return [count, *training.state()]

    assert same_bits(train(lambda step: watch(step, tmp_path, keep_every=5)), train(lambda x: x))
    assert not exits.run_last_checks()
    assert [bisect(trace)["verdict"] for trace in tmp_path.glob("*.h5")] == ["clean"] * 3


@pytest.mark.parametrize("has_annotations", [True, False], ids=["annotated", "inferred"])
def test_a_failure_points_at_the_line_that_built_the_op(has_annotations, graph, tmp_path):
    training, calls = Training(programs.regression), []
    if not has_annotations:
        forget_annotations(graph)

    def step(number):
        calls.append((number, training.state()))
        training.step(rows(number, bad=3))

    finding = failure_of(watch(step, tmp_path), range(5))
    assert (finding["cause"], finding["step"], finding["samples"]) == ("log-of-nonpositive", 3, [2])
    assert finding["location"]["code"].endswith("# log")
    assert [number for number, _ in calls] == [0, 1, 2, 3]
    assert same_bits(training.state(), calls[-1][1])


def test_a_skipped_step_is_undone_in_the_session(tmp_path):
    def train(numbers, wrap):
        with graph_mode(is_old=True):
            training = Training(programs.regression)
        # Its graph is no longer the default one, so the step looks eager.
        step = wrap(training.step)
        for number in numbers:
            step(rows(number, bad=0))
        return training.state()

    skipping = train([0, 1, 0, 2], lambda step: watch(step, tmp_path, on_failure="skip"))
    assert same_bits(skipping, train([1, 2], lambda step: step))


def test_a_bad_loss_that_is_not_fetched_fails_though_its_gradient_is_finite(graph, tmp_path):
    training = Training(lambda x: tf.reduce_sum(tf.math.log(x - 0.5 + 0.01 * weights("w", 6))))
    finding = failure_of(watch(training.step, tmp_path), (rows(n, bad=2) for n in range(4)))
    assert (finding["cause"], finding["step"]) == ("log-of-nonpositive", 2)


def test_an_infinite_gradient_fails_though_it_is_clipped(graph, tmp_path):
    x, weight = v1.placeholder(tf.float32, [4, 6]), weights("w", 6)
    (slope,) = tf.gradients(tf.reduce_sum(tf.sqrt(x + (weight - tf.stop_gradient(weight)))), weight)
    update = v1.assign_sub(weight, tf.clip_by_value(slope, -1, 1))
    with v1.Session():
        weight.initializer.run()
        step = watch(lambda batch: update.op.run({x: batch}), tmp_path)
        finding = failure_of(step, (rows(n, bad=2) for n in range(4)))
    assert (finding["cause"], finding["step"]) == ("singular-gradient", 2)


def test_the_trace_has_the_draws_of_the_run(old_graph, tmp_path):
    v1.set_random_seed(None)
    draws, weight = tf.random.uniform([64]), v1.get_variable("w", initializer=1.0)
    loss = tf.reduce_sum(tf.sqrt(draws - 0.3 * weight))
    update = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
    with v1.Session() as session, recording(tmp_path / "step.h5") as trace:
        session.run(weight.initializer)
        real = session.run({"draws": [draws], "update": update})["draws"][0]
    assert np.array_equal(faithful_replay(trace.path).outputs["result.draws"], real)


def test_a_gradient_in_a_loop_has_the_line_and_the_pass_of_its_forward_op(graph, tmp_path):
    def countdown(x):
        gain = v1.get_variable("gain", initializer=1.0)

        def body(i, total):
            return i + 1, total + tf.sqrt(gain * tf.square(tf.cast(i - 1, tf.float32)))  # root

        return tf.while_loop(lambda i, _: i < 4, body, (0, tf.reduce_sum(x)))[1]

    training = Training(countdown)
    with recording(tmp_path / "step.json") as trace:
        training.step(rows(0))
    finding = first_finding(trace.path)
    assert (finding["cause"], finding["phase"]) == ("singular-gradient", "backward")
    assert finding["location"]["line"] == marked_line("root")
    roots = [op for op in ops_of(trace.path) if op["name"] == "SqrtGrad"]
    assert [op["iteration"] for op in roots if op["results"][0]["recorded"]["posinf"]] == [[1]]


def test_a_nan_in_a_summary_is_followed_to_its_birth(old_graph, tmp_path):
    x = v1.placeholder(tf.float32, [None, 6])
    summary = v1.summary.histogram("shares", x / tf.reduce_sum(x, 1, True))
    call = v1.Session().make_callable(summary, [x])
    with pytest.raises(tf.errors.InvalidArgumentError):
        watch(call, tmp_path)(rows(0, bad=0))
    end_with_an_error()
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["samples"]) == ("divide-by-zero", [2])


def test_an_evaluation_beside_finite_training_is_a_warning(old_graph, tmp_path):
    training = Training(programs.regression)

    def step(number):
        training.step(rows(number))
        return training.session.run(training.loss, {training.x: rows(number, bad=1)})

    for number in map(watch(step, tmp_path, on_failure="continue"), range(3)):
        assert number.shape == ()
    assert not exits.run_last_checks()
    (trace,) = tmp_path.glob("*.h5")
    assert (read_summary(trace)["step"], read_summary(trace)["handled"]) == (1, True)


def test_a_mask_that_is_fetched_is_no_failure(old_graph, tmp_path):
    x = v1.placeholder(tf.float32, [None, 6])
    masked = tf.where(x > 1.5, x, -np.inf)
    with v1.Session():
        step = watch(lambda batch: masked.eval({x: batch}), tmp_path)
        assert np.isinf([step(rows(number)) for number in range(3)]).any()
    assert not exits.run_last_checks()


def iterator_of(kind, data, session):
    """Gives its element, and what each run has to be fed."""
    if kind == "one-shot":
        return v1.data.make_one_shot_iterator(data).get_next(), {}
    iterator = v1.data.make_initializable_iterator(data)
    session.run(iterator.initializer)
    if kind == "initializable":
        return iterator.get_next(), {}
    handle = v1.placeholder(tf.string, [])
    types, shapes = v1.data.get_output_types(data), v1.data.get_output_shapes(data)
    element = v1.data.Iterator.from_string_handle(handle, types, shapes).get_next()
    return element, {handle: session.run(iterator.string_handle())}


def train_on(kind, data, model, folder):
    session = v1.Session()
    element, feeds = iterator_of(kind, data, session)
    update = v1.train.GradientDescentOptimizer(0.01).minimize(model(element))
    session.run(v1.global_variables_initializer())
    step = watch(lambda: session.run(update, feeds), folder)
    for _ in range(5):
        step()


each_iterator = pytest.mark.parametrize("kind", ["one-shot", "initializable", "feedable"])
TABLE = np.concatenate([rows(number, bad=3) for number in range(5)])


@each_iterator
def test_a_nan_is_followed_into_a_map_function(kind, old_graph, tmp_path):
    data = tf.data.Dataset.from_tensor_slices(TABLE).map(lambda x: x / tf.reduce_sum(x))  # shares
    with pytest.raises(nanhunt.NonFiniteError):
        train_on(kind, data.batch(4), lambda x: tf.reduce_sum(x * weights("w", 6)), tmp_path)
    finding = first_finding(tmp_path)
    assert (finding["phase"], finding["step"], finding["samples"]) == ("input", 3, [2])
    assert finding["location"]["line"] == marked_line("shares")


@each_iterator
def test_the_element_of_a_run_that_raised_is_found_again(kind, old_graph, tmp_path):
    def classifier(x):
        labels = tf.cast(x[:, 0], tf.int32) - 1
        logits = tf.nn.dropout(x, 0.5) @ weights("w", 6, 2)
        return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    with pytest.raises(tf.errors.InvalidArgumentError):
        train_on(kind, tf.data.Dataset.from_tensor_slices(TABLE).batch(4), classifier, tmp_path)
    end_with_an_error()
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["step"], finding["samples"]) == ("label-out-of-range", 3, [2])
