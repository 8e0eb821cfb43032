"""`nanhunt.keras.Watch` on the JAX backend."""

import os

import numpy as np
import pytest

import nanhunt
from helpers import bisect, by_name, faithful_replay, first_finding, marked_line, read_graph
from jax_helpers import normal

os.environ["KERAS_BACKEND"] = "jax"
import keras

pytestmark = pytest.mark.usefixtures("lag")


def root_error(y, predicted):
    return keras.ops.sqrt(keras.ops.square(y * predicted))  # root


def build(**options):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((3,)), keras.layers.Dropout(0.1), keras.layers.Dense(1, name="head")]
    model = keras.Sequential(layers, name="net")
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5), root_error, **options)
    return model


def fit(model, callbacks=(), bad_row=None):
    y = np.ones((28, 1), "float32")
    if bad_row is not None:
        y[bad_row] = 0
    model.fit(normal(28, 3), y, 4, 2, 0, list(callbacks), shuffle=False)
    return model.get_weights()


@pytest.mark.parametrize(
    "options",
    [{}, {"steps_per_execution": 3}, pytest.param({"run_eagerly": True}, marks=pytest.mark.full)],
    ids=["plain", "several steps", "eager"],
)
def test_fit_is_stopped_at_the_bad_batch(tmp_path, options):
    model = build(**options)
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        fit(model, [nanhunt.keras.Watch(path=tmp_path)], bad_row=4 * 4 + 1)
    assert all(np.isfinite(array).all() for array in model.get_weights())
    assert int(model.optimizer.iterations) == 4
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["step"], finding["samples"]) == ("singular-gradient", 4, [1])
    assert finding["location"]["line"] == marked_line("root")
    graph = read_graph(caught.value.trace)
    assert {"loss", "grad.net/head/kernel", "new.net/head/bias"} <= by_name(graph["outputs"]).keys()
    roles = {entry["role"] for entry in graph["inputs"] if "momentum" in entry["name"]}
    assert roles == {"optimizer"}


def test_healthy_training_computes_the_same_bits(tmp_path):
    watched = fit(build(), [nanhunt.keras.Watch(path=tmp_path, keep_every=13)])
    for got, want in zip(watched, fit(build()), strict=True):
        np.testing.assert_array_equal(got, want)
    assert bisect(tmp_path)["verdict"] == "clean"
    last = faithful_replay(max(tmp_path.glob("*.h5")))
    np.testing.assert_allclose(last.outputs["new.net/head/kernel"], watched[0], 1e-5)


def test_skip_leaves_the_weights_finite(tmp_path):
    callback = nanhunt.keras.Watch(path=tmp_path, on_failure="skip", diagnosis_seconds=0)
    weights = fit(build(), [callback], bad_row=0)
    assert all(np.isfinite(array).all() for array in weights)


def test_a_nan_metric_is_a_warning(tmp_path, capsys, end_program):
    model = build(metrics=[lambda y, predicted: keras.ops.log(-y)])
    watched = fit(model, [nanhunt.keras.Watch(path=tmp_path)])
    assert all(np.isfinite(array).all() for array in watched)
    assert not end_program()
    assert capsys.readouterr().err.count("nanhunt: warning") == 1


def test_the_skips_of_a_loss_scale_optimizer_are_silent(tmp_path, capsys, end_program):
    layers = [keras.Input((3,)), keras.layers.Dense(1, dtype="mixed_float16")]
    model = keras.Sequential(layers)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 2.0**20)
    model.compile(optimizer, "mse")
    fit(model, [nanhunt.keras.Watch(path=tmp_path)])
    assert float(optimizer.dynamic_scale) < 2.0**20
    assert not end_program()
    assert "nanhunt" not in capsys.readouterr().err


def test_predict_is_watched(tmp_path, end_program):
    x = normal(8, 3)
    x[6] = np.nan
    build().predict(x, 4, 0, callbacks=[nanhunt.keras.Watch(path=tmp_path)])
    assert end_program()
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["step"], finding["samples"]) == ("nonfinite-input", 1, [2])
