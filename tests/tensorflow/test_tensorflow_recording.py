"""`nanhunt.record` on TensorFlow: names, stacks, links, control flow and devices."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from helpers import (
    bisect,
    by_name,
    faithful_replay,
    first_finding,
    marked_line,
    read_graph,
    read_summary,
    sites_named,
)
from nanhunt.tensorflow import hooks, internals
from nanhunt.tensorflow.capture import recorded_step, selftest
from nanhunt.tensorflow.core import graph_annotations
from nanhunt.tensorflow.lowering import lowerer
from tensorflow_helpers import names_with_role, normal, ops_of, recording, same_bits

WAYS = {
    "eager": lambda function: function,
    "function": tf.function,
    "xla": lambda function: tf.function(function, jit_compile=True),
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.fixture
def text_path(tmp_path):
    return tmp_path / "trace.json"


def root_step(weight):
    def step(x):
        with tf.GradientTape() as tape:
            root = tf.sqrt(weight * x)  # root
            loss = tf.reduce_sum(root)
        weight.assign_sub(0.1 * tape.gradient(loss, weight))  # update
        return loss

    return step


def test_a_step_replays_and_trains_as_it_does_alone(way, path):
    weights = [tf.Variable([1.0, 2.0], name="weight") for _ in range(2)]
    x = tf.constant([3.0, 5.0])
    alone = way(root_step(weights[0]))(x)
    with recording(path):
        loss = way(root_step(weights[1]))(x)
    assert same_bits([alone, weights[0]], [loss, weights[1]])
    outputs = faithful_replay(path).outputs
    assert outputs.keys() == {"loss", "grad.weight", "new.weight"}
    np.testing.assert_allclose(outputs["new.weight"], weights[1], 1e-6)
    assert names_with_role(path, "inputs", "batch") == ["x"]


def test_a_gradient_op_has_the_line_of_its_forward_op(way, text_path):
    with recording(text_path):
        way(root_step(tf.Variable([1.0, 2.0], name="weight")))(tf.constant([3.0, 5.0]))
    ops = ops_of(text_path)
    slope, update = by_name(ops)["SqrtGrad"], by_name(ops)["AssignSubVariableOp"]
    assert (slope["phase"], slope["gradient"]) == ("backward", "rule")
    assert (ops[slope["forward"]]["name"], slope["line"]) == ("Sqrt", marked_line("root"))
    assert (update["phase"], update["scope"]) == ("optimizer", "weight")
    assert update["line"] == marked_line("update")


def test_graph_ops_keep_their_names_and_those_of_their_operands(text_path):
    with recording(text_path):
        tf.function(lambda features: tf.exp(features * 2.5, name="grow"))(normal(3))
    product, power = ops_of(text_path)
    assert (product["operand_names"], product["arguments"]) == (["features:0"], "mul/y:0=2.5")
    assert (power["label"], power["operand_names"]) == ("grow", ["mul:0"])


@pytest.fixture
def before_the_hooks(monkeypatch):
    """Traces a function as if nanhunt had not been set up yet."""

    def trace(function, *args):
        hooks.prepare()
        with monkeypatch.context() as patch:
            patch.setattr(
                graph_annotations.GraphAnnotations,
                "__init__",
                lambda self, complete: init(self, False),
            )
            function(*args)

    init = graph_annotations.GraphAnnotations.__init__
    return trace


def test_a_function_that_was_traced_earlier_is_linked_all_the_same(before_the_hooks, path):
    function = tf.function(root_step(tf.Variable([1.0, 2.0])))
    before_the_hooks(function, tf.constant([1.0, 1.0]))
    with recording(path):
        function(tf.constant([1.0, 0.0]))
    finding = first_finding(path)
    assert (finding["cause"], finding["samples"]) == ("singular-gradient", [1])
    assert finding["location"]["line"] == marked_line("root")


def test_a_keras_model_that_was_trained_earlier_has_its_loss_and_scopes(before_the_hooks, path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, name="head")], name="net")
    model.compile("sgd", "mse")
    batch = normal(4, 3), normal(4, 1)
    before_the_hooks(model.train_on_batch, *batch)
    with recording(path):
        model.train_on_batch(*batch)
    assert {"loss", "grad.net/head/kernel"} <= faithful_replay(path).outputs.keys()
    assert {site["scope"] for site in sites_named(path, "MatMul")} == {"net/head"}


def test_a_function_that_cannot_be_traced_again_says_so(before_the_hooks, path):
    step, calls = root_step(tf.Variable([1.0, 2.0])), iter([1])
    function = tf.function(lambda x: step(x * next(calls)), autograph=False)
    before_the_hooks(function, tf.constant([1.0, 1.0]))
    with recording(path):
        function(tf.constant([1.0, 0.0]))
    assert "nanhunt.tensorflow.prepare()" in read_summary(path)["notes"][0]
    assert first_finding(path)["phase"] == "backward"


def test_a_function_under_an_eager_tape(path):
    model = tf.function(lambda x: tf.sqrt(tf.reduce_sum(x * x, 1)))  # norm
    x = tf.constant([[1.0, 2.0], [0.0, 0.0]])
    with recording(path):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(model(x))
        tape.gradient(loss, x)
    finding = first_finding(path)
    assert (finding["cause"], finding["samples"]) == ("singular-gradient", [1])
    assert finding["location"]["line"] == marked_line("norm")


@pytest.mark.parametrize("uses_tape", [True, False])
def test_the_gradient_of_a_loop_has_the_forward_pass(uses_tape, before_the_hooks, path):
    @tf.function
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = 0.0
            for position in tf.range(4):
                if position > 0:
                    total += tf.sqrt(x[position])  # root in a loop
        return tape.gradient(total, x) if uses_tape else tf.gradients(total, x)

    before_the_hooks(function, tf.ones(5))
    for size in (4, 5):
        with recording(path):
            function(tf.constant([1.0, 0.0, 4.0, 9.0, 2.0][:size]))
        finding = first_finding(path)
        assert (finding["cause"], finding["iteration"]) == ("singular-gradient", [1])
        assert finding["location"]["line"] == marked_line("root in a loop")


def test_nested_loops_count_their_passes(path):
    @tf.function
    def function(x):
        for outer in tf.range(3):
            for inner in tf.range(4):
                x = x / tf.cast(outer * 4 + inner - 6, tf.float32)
        return x

    with recording(path) as trace:
        trace.output("result", function(tf.constant([1.0])))
    assert first_finding(path)["iteration"] == [1, 2]


def test_a_branch_leaves_a_guard(text_path):
    with recording(text_path):
        tf.function(lambda x: tf.cond(x[0] > 0, lambda: tf.exp(x), lambda: -x))(tf.ones(2) * 2)
    kinds = [(op["name"], op.get("kind")) for op in ops_of(text_path)]
    assert kinds[-2:] == [("If", "fetch"), ("Exp", None)]


def test_a_custom_gradient_gets_the_true_slope(way, path):
    @tf.custom_gradient
    def softplus(x):
        def backward(upstream):
            return upstream * tf.exp(x) / (1 + tf.exp(x))  # own rule

        return tf.nn.softplus(x), backward

    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(softplus(x))
        return tape.gradient(loss, x)

    with recording(path):
        way(function)(tf.constant([0.0, 100.0]))
    finding = first_finding(path)
    assert (finding["cause"], finding["details"]["true_gradient"]) == ("custom-gradient", [0.5, 1])
    assert finding["location"]["line"] == marked_line("own rule")


def test_recomputed_ops_belong_to_the_forward_phase(text_path):
    x = normal(3)
    with recording(text_path):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.recompute_grad(lambda x: tf.tanh(x))(x)
        tape.gradient(loss, x)
    ops = ops_of(text_path)
    again = ops[by_name(ops)["TanhGrad"]["forward"]]
    assert (again["name"], again["phase"], again["gradient"]) == ("Tanh", "forward", "recompute")


def test_a_gradient_penalty_is_not_the_loss(path):
    weight, x = tf.Variable([1.0, 2.0], name="weight"), normal(3, 2)
    with recording(path):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = tf.tanh(x * weight)
            penalty = tf.reduce_sum(tf.square(inner.gradient(score, x)))
        gradient = outer.gradient(penalty, weight)
    outputs = faithful_replay(path).outputs
    assert outputs.keys() == {"loss", "grad.weight", "new.weight"}
    np.testing.assert_allclose(outputs["loss"], penalty, 1e-5)
    np.testing.assert_allclose(outputs["grad.weight"], gradient, 1e-4)


def lookup_step(table):
    def step(items):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(tf.nn.embedding_lookup(table, items)))
        gradient = tape.gradient(loss, table)
        table.scatter_sub(gradient)
        return gradient

    return step


def test_a_sparse_gradient_is_saved_dense(way, path):
    table = tf.Variable(normal(5, 3), name="table")
    with recording(path):
        gradient = way(lookup_step(table))(tf.constant([4, 1, 4]))
    outputs = faithful_replay(path).outputs
    np.testing.assert_allclose(outputs["grad.table"], tf.convert_to_tensor(gradient), 1e-6)
    np.testing.assert_allclose(outputs["new.table"], table, 1e-6)


def test_a_bad_index_raises_on_the_cpu(path):
    step = tf.function(lookup_step(tf.Variable(normal(5, 3))))
    with pytest.raises(tf.errors.InvalidArgumentError), recording(path):
        step(tf.constant([4, 5, 0]))
    finding = first_finding(path)
    assert (finding["cause"], finding["samples"]) == ("index-out-of-range", [1])
    assert any("a GPU would silently read zeros" in note for note in finding["notes"])


def test_a_bad_index_is_clamped_under_xla_with_a_warning(path):
    with recording(path):
        WAYS["xla"](lookup_step(tf.Variable(normal(5, 3))))(tf.constant([4, 5, 0]))
    faithful_replay(path)
    report = bisect(path)
    assert report["verdict"] == "clean"
    assert "index 5 is outside [0, 5) and was silently clamped" in report["warnings"][0]["message"]


def test_a_bad_index_gives_zeros_on_a_gpu_with_a_warning(monkeypatch, path):
    # This kernel does on the CPU what every gather does on a GPU.
    def gather(x, index):
        return tf.raw_ops.GatherNd(params=x, indices=index, bad_indices_policy="IGNORE")

    monkeypatch.setattr(lowerer, "_kernels_of", lambda event: "gpu")
    monkeypatch.setattr(lowerer.Context, "text", lambda *_: "")
    with recording(path) as trace:
        trace.output("rows", gather(normal(5, 3), tf.constant([[4], [5]])))
    assert (faithful_replay(path).outputs["rows"][1] == 0).all()
    assert "silently answered with 0" in bisect(path)["warnings"][0]["message"]


@pytest.mark.parametrize("name", ["eager", "function"])
def test_an_epsilon_keeps_its_value_from_before_rounding(name, path):
    with recording(path) as trace:
        scaled = WAYS[name](lambda x: x / (tf.abs(x) + 1e-8))(tf.constant([0.0, 1.0], "float16"))
        trace.output("scaled", scaled)
    finding = first_finding(path)
    assert (finding["cause"], finding["fix"]["verified"]) == ("low-precision-underflow", True)


@pytest.mark.parametrize("name", ["eager", "function"])
def test_gradients_that_a_loss_scaler_discards_are_excused(name, path):
    weight = keras.Variable([1.0, 2.0], name="weight")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**30)
    optimizer.build([weight])

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.cast(tf.reduce_sum(tf.cast(weight, "float16") * x), "float32")
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, [weight]), [weight])

    with recording(path):
        WAYS[name](step)(tf.constant([1.0, 3.0], "float16"))
    assert faithful_replay(path).outputs["loss"] == 7
    assert by_name(read_graph(path)["outputs"])["grad.weight"]["excused"]
    assert bisect(path)["verdict"] == "clean"


def test_unread_state_of_a_model_is_checked(path):
    module = tf.Module()
    module.used, module.unused = tf.Variable(1.0), tf.Variable(np.nan)
    stranger = tf.Variable(np.nan)
    with recording(path):
        module.used.assign_add(1.0)
    assert names_with_role(path, "inputs", "parameter") == ["module.used", "module.unused"]
    assert first_finding(path)["cause"] == "nonfinite-state"
    assert np.isnan(stranger)


def test_a_fetched_nan_is_a_symptom_and_a_fetched_mask_is_not(path):
    x = tf.constant([1.0, -1.0])
    with recording(path):
        tf.where(x > 0, x, -np.inf).numpy()
    assert read_summary(path)["symptom"] is None
    with recording(path):
        tf.sqrt(x).numpy()
    assert read_summary(path)["symptom"]["kind"] == "fetched"
    assert first_finding(path)["cause"] == "domain-error"


def test_check_numerics_is_followed_back_to_the_birth(path):
    with pytest.raises(tf.errors.InvalidArgumentError), recording(path):
        tf.debugging.check_numerics(tf.sqrt(tf.constant([-1.0, 1.0])) * 2, "doubled")
    assert first_finding(path)["cause"] == "domain-error"


def test_dropout_has_the_mask_that_the_program_saw(way, path):
    layer = keras.layers.Dropout(0.5, seed=3)
    with recording(path) as trace:
        dropped = way(lambda x: layer(x, training=True))(normal(64))
        trace.output("dropped", dropped)
    np.testing.assert_allclose(faithful_replay(path).outputs["dropped"], dropped, 1e-6)


def test_seeded_draws_are_rebuilt_and_their_stream_is_left_alone(path):
    def make():
        tf.random.set_seed(1)
        return tf.function(lambda x: tf.nn.dropout(x, 0.5) + tf.random.normal(x.shape))

    hooks.prepare()
    x, function = normal(33), make()
    alone = [function(x) for _ in range(4)]
    function = make()
    watched = [function(x), function(x)]
    with recording(path) as trace:
        watched.append(function(x))
        trace.output("noisy", watched[-1])
    assert same_bits(alone, [*watched, function(x)])
    np.testing.assert_allclose(faithful_replay(path).outputs["noisy"], alone[2], 1e-5)
    assert "repeatable_random" in read_summary(path)["notes"][0]


def test_unseeded_draws_iterators_and_python_calls_happen_once(path):
    tf.random.set_seed(None)
    calls, numbers = [], iter(tf.data.Dataset.range(5))

    @tf.function
    def function():
        tf.py_function(lambda: calls.append(1), [], [])
        return tf.cast(next(numbers), tf.float32) + tf.random.normal([8])

    with recording(path) as trace:
        result = function()
        trace.output("result", result)
    assert (calls, int(next(numbers))) == ([1], 1)
    np.testing.assert_allclose(faithful_replay(path).outputs["result"], result, 1e-6)


def test_a_long_step_is_worked_off_as_it_runs(monkeypatch, path):
    monkeypatch.setattr(recorded_step, "_MAX_WAITING_EVENTS", 3)
    with recording(path):
        root_step(tf.Variable([1.0, 2.0]))(tf.constant([1.0, 0.0]))
    assert first_finding(path)["cause"] == "singular-gradient"


@pytest.mark.parametrize("log", [tf.math.log, tf.function(tf.math.log)], ids=["eager", "function"])
@pytest.mark.parametrize(("x", "verdict"), [(1.0, "clean"), (-1.0, "inconclusive")])
def test_a_block_that_fails_on_another_thread_is_not_clean(log, x, verdict, path):
    with recording(path), ThreadPoolExecutor(1) as pool:
        pool.submit(log, tf.ones(2) * x).result()
    assert bisect(path)["verdict"] == verdict


def test_a_failure_of_the_recorder_only_warns(monkeypatch, path):
    monkeypatch.setattr(recorded_step.VariableTracker, "before_op", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"), recording(path):
        total = tf.reduce_sum(tf.ones(3))
    assert (float(total), path.exists()) == (3, False)


def test_a_changed_private_api_names_the_supported_versions(monkeypatch):
    hooks.prepare()
    selftest.run_selftest()
    monkeypatch.setattr(selftest, "_is_tested", False)
    # As if the tape no longer handed an op's attributes to its gradient rule.
    undo = internals.install_hook(
        "gradient_rule", lambda rule, kind, attrs, *rest: rule(kind, (*attrs,), *rest)
    )
    try:
        with pytest.raises(
            RuntimeError, match=r"ops are linked.*supports TensorFlow 2\.19 to 2\.\d+"
        ):
            selftest.check_hooks()
    finally:
        undo()
