"""`nanhunt.keras.Watch`. `test_keras_on_pytorch.py` runs these on that backend too."""

import keras
import numpy as np
import pytest

import nanhunt
from helpers import bisect, first_finding, marked_line, read_graph, read_summary, replay
from nanhunt.keras import internals as keras_internals

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
several_steps = pytest.mark.xfail(
    not ON_TENSORFLOW and keras_internals.names.release < (3, 16),
    reason="Keras refuses several steps for each execution on PyTorch",
    raises=ValueError,
    strict=True,
)


class Root(keras.layers.Layer):
    def call(self, x):
        return keras.ops.sqrt(x)  # root


class Magnitude(keras.layers.Layer):
    def call(self, x):
        return keras.ops.sqrt(keras.ops.sum(x * x, axis=1, keepdims=True))  # magnitude


def build(first=None, **options):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(4, use_bias=False),
        keras.layers.Dropout(0.01),
        Magnitude(name="size"),
    ]
    model = keras.Sequential([keras.Input((3,)), *([first] if first else []), *layers], name="net")
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse", **options)
    return model


def table(row=None, value=0):
    x = np.random.default_rng(0).uniform(1, 2, (28, 3)).astype("float32")
    if row is not None:
        x[row] = value
    return x, np.ones((28, 1), "float32")


def watch(folder, **options):
    return nanhunt.keras.Watch(path=folder, diagnosis_seconds=0, **options)


def fit(model, data, callbacks=(), **options):
    model.fit(*data, 4, 2, 0, list(callbacks), shuffle=False, **options)
    return model.get_weights()


@pytest.mark.parametrize("steps_per_execution", [1, pytest.param(3, marks=several_steps)])
def test_fit_is_stopped_at_the_bad_batch(steps_per_execution, size, tmp_path):
    model = build(steps_per_execution=steps_per_execution)
    with pytest.raises(nanhunt.NonFiniteError):
        fit(model, table(4 * 4 + 1), [watch(tmp_path)])
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["step"], finding["samples"]) == ("singular-gradient", 4, [1])
    assert finding["location"]["line"] == marked_line("magnitude")
    assert finding["op"]["scope"] == "net/size"
    # The callback is gone, although Keras never told it that the training ended.
    fit(model, table(1))


@pytest.mark.parametrize(
    "steps_per_execution",
    [pytest.param(1, marks=pytest.mark.full), pytest.param(3, marks=several_steps)],
)
def test_healthy_training_keeps_its_bits(steps_per_execution, tmp_path):
    options = {"validation_data": table()}
    alone = fit(build(steps_per_execution=steps_per_execution), table(), **options)
    callbacks = [watch(tmp_path, keep_every=9)]
    watched = fit(build(steps_per_execution=steps_per_execution), table(), callbacks, **options)
    assert alone[0].tobytes() == watched[0].tobytes()
    assert [read_summary(trace)["step"] for trace in sorted(tmp_path.rglob("*.h5"))] == [0, 9]
    assert bisect(tmp_path)["verdict"] == "clean"


def test_steps_are_counted_on_from_an_earlier_fit(tmp_path):
    model = build()
    fit(model, table())
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        fit(model, table(5), [watch(tmp_path)])
    assert caught.value.step == 14 + 1
    assert first_finding(tmp_path)["location"]["line"] == marked_line("magnitude")


def test_skip_leaves_the_weights_finite(tmp_path):
    model = build()
    (weights,) = fit(model, table(5), [watch(tmp_path, on_failure="skip")])
    assert np.isfinite(weights).all()
    assert int(model.optimizer.iterations.numpy()) == 12


@several_steps
@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_inference_without_training_fails_at_exit(method, end_program, tmp_path):
    model, (x, y) = build(Root(), steps_per_execution=2), table(4 * 3 + 2, -1)
    options = {"batch_size": 4, "verbose": 0, "callbacks": [watch(tmp_path)]}
    getattr(model, method)(*([x] if method == "predict" else [x, y]), **options)
    assert end_program()
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["step"], finding["samples"]) == ("domain-error", 3, [2])
    assert finding["location"]["line"] == marked_line("root")


def test_bad_validation_is_one_warning(end_program, capsys, tmp_path):
    fit(build(Root()), table(), [watch(tmp_path)], validation_data=table(4 * 3 + 2, -1))
    assert not end_program()
    assert capsys.readouterr().err.count("nanhunt: warning: step 3 ") == 1
    assert bisect(tmp_path)["warnings"]


def test_a_bad_metric_is_a_warning(end_program, tmp_path):
    def recall(y, predicted):
        return keras.ops.sum(y * predicted) / keras.ops.sum(y)

    x, y = table()
    y[8:12] = 0
    alone = fit(build(metrics=[recall]), (x, y))
    assert (
        alone[0].tobytes() == fit(build(metrics=[recall]), (x, y), [watch(tmp_path)])[0].tobytes()
    )
    assert not end_program()
    report = bisect(tmp_path)
    assert report["verdict"] == "clean" and report["warnings"]


def test_no_checkpoint_holds_nan_wherever_watch_stands(size, tmp_path):
    path, model = str(tmp_path / "last.weights.h5"), build()
    saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=1)
    with pytest.raises(nanhunt.NonFiniteError):
        fit(model, table(4 * 4 + 1), [saver, watch(tmp_path / "traces")])
    (left,) = model.get_weights()
    model.load_weights(path)
    assert np.isfinite(left).all() and left.tobytes() == model.get_weights()[0].tobytes()


def test_steps_are_counted_on_from_a_backup(tmp_path):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    def backup():
        return keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))

    with pytest.raises(InterruptedError):
        fit(build(), table(), [backup(), keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)])
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        fit(build(), table(5), [watch(tmp_path / "traces"), backup()])
    assert caught.value.step == 7 + 1


@several_steps
def test_predictions_are_joined_as_keras_joins_them(tmp_path):
    model, (x, _) = build(steps_per_execution=3), table()
    watched = model.predict(x, 4, 0, callbacks=[watch(tmp_path)])
    np.testing.assert_array_equal(watched, model.predict(x, 4, 0))


def test_a_loss_scaler_that_skips_steps_is_quiet(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, dtype="mixed_float16")])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 2.0**20)
    model.compile(optimizer, "mse")
    fit(model, table(), [watch(tmp_path, keep_every=12)])
    assert optimizer.dynamic_scale.numpy() < 2**19
    assert bisect(tmp_path)["verdict"] == "clean"


def test_a_bad_loss_that_a_loss_scaler_skips_is_handled(end_program, capsys, tmp_path):
    model, (x, y) = build(), table()
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01)), "mse")
    y[9] = np.inf
    fit(model, (x, y), [watch(tmp_path)])
    assert not end_program()
    assert "step 2 put NaN or Inf into the loss" in capsys.readouterr().err


def test_a_loss_scale_that_collapses_is_a_failure(tmp_path):
    model = build()
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**-5), "mse")
    with pytest.raises(nanhunt.NonFiniteError):
        fit(model, table(slice(None)), [watch(tmp_path)])
    assert first_finding(tmp_path)["location"]["line"] == marked_line("magnitude")


def test_a_dataset_that_was_built_before_the_callback(tmp_path):
    import tensorflow as tf

    def scale(x, y):
        return x / tf.reduce_max(x), y  # scale

    dataset = tf.data.Dataset.from_tensor_slices(table(9)).shuffle(28, 1).map(scale).batch(4)
    with pytest.raises(nanhunt.NonFiniteError):
        build().fit(dataset, verbose=0, shuffle=False, callbacks=[watch(tmp_path)])
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["phase"]) == ("divide-by-zero", "input")
    assert (finding["location"]["line"], len(finding["samples"])) == (marked_line("scale"), 1)


@pytest.mark.parametrize("way", ["callback", "function"])
def test_a_spike_is_traced_with_its_update(way, tmp_path):
    x, y = (np.tile(each, (6, 1))[:164] for each in table())
    y[162] = 300
    model = build()
    rates = keras.optimizers.schedules.InverseTimeDecay(0.01, 10, 1)
    model.compile(keras.optimizers.Adam(rates), "mse")
    if way == "callback":
        model.fit(x, y, 4, 1, 0, [watch(tmp_path, spikes=True)], shuffle=False)
    else:
        step = nanhunt.watch(lambda *xy: model.train_on_batch(*xy), path=tmp_path, spikes=True)
        for batch in zip(np.split(x, 41), np.split(y, 41), strict=True):
            step(*batch)
    (trace,) = tmp_path.glob("*.h5")
    graph, outputs, (kernel,) = read_graph(trace), replay(trace).outputs, model.trainable_weights
    assert outputs["loss"] == pytest.approx(read_summary(trace)["spike"]["value"], rel=1e-4)
    assert outputs[f"new.{kernel.path}"] == pytest.approx(kernel.numpy(), rel=1e-5)
    roles = {each["name"]: each["role"] for each in graph["inputs"]}
    assert [name for name in roles if roles[name] == "parameter"] == [kernel.path]
    assert {roles[each.path] for each in model.optimizer.variables} == {"optimizer"}
    settings = {each["name"]: each["value"] for each in graph["settings"]}
    assert (settings["learning_rate"], settings["beta_2"]) == pytest.approx((0.002, 0.999))
    assert graph["history"][10]["learning_rate"] == pytest.approx(0.005)
    assert list(graph["history"][0]["parameter_norms"]) == [kernel.path]
