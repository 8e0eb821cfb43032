"""Keras models with Adam replay with no opaque op, and match TensorFlow."""

import keras
import numpy as np
import pytest
from keras import layers

from helpers import faithful_replay, read_graph, relative_error
from tensorflow_helpers import normal, recording

TOLERANCE = 1e-4


def attention():
    tokens = keras.Input((7,), dtype="int32")
    x = layers.Embedding(11, 16, mask_zero=True)(tokens)
    attended = layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(x + attended)
    x = layers.GlobalAveragePooling1D()(layers.Dense(16, "gelu")(x))
    return keras.Model(tokens, layers.Dense(4)(x))


def stack(shape, *hidden):
    return lambda: keras.Sequential(
        [keras.Input(shape), *(make() for make in hidden), layers.Dense(4)]
    )


MODELS = {
    "mlp": stack(
        (10,),
        lambda: layers.Dense(32, "relu"),
        layers.BatchNormalization,
        lambda: layers.Dropout(0.3),
    ),
    "cnn": stack(
        (12, 12, 3),
        lambda: layers.Conv2D(8, 3, padding="same", activation="relu"),
        layers.MaxPooling2D,
        lambda: layers.SeparableConv2D(8, 3, strides=2),
        layers.BatchNormalization,
        layers.GlobalAveragePooling2D,
    ),
    "lstm": stack((9, 5), lambda: layers.LSTM(12)),
    "attention": attention,
    "gru": stack((6, 5), lambda: layers.Bidirectional(layers.GRU(8))),
}


def batch_for(model):
    rng = np.random.default_rng(0)
    shape = (8, *model.input_shape[1:])
    x = rng.integers(1, 11, shape) if model.inputs[0].dtype == "int32" else normal(*shape).numpy()
    return x, rng.integers(0, 4, 8)


def replay_errors(model, optimizer, path, **options):
    """Of the second step, whose optimizer has a past."""
    keras.utils.set_random_seed(0)
    model = model()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], **options)
    x, y = batch_for(model)
    model.train_on_batch(x, y)
    model.reset_metrics()
    before = {f"new.{each.path}": each.numpy() for each in model.trainable_variables}
    with recording(path):
        logs = model.train_on_batch(x, y, return_dict=True)
    outputs = faithful_replay(path).outputs
    weights = {f"new.{each.path}": each.numpy() for each in model.weights}
    paths = [each.path for each in optimizer.variables]
    slots = {
        f"new.{each.path}": each.numpy()
        for each in optimizer.variables
        if each.ndim and paths.count(each.path) == 1
    }
    assert all((before[name] != weights[name]).any() for name in before if "bias" not in name)
    return {
        "loss": abs(outputs["loss"] / logs["loss"] - 1),
        "weights": relative_error(outputs, weights),
        "optimizer": relative_error(outputs, slots) if slots else 0,
    }


@pytest.mark.parametrize("name", [*list(MODELS)[:4], pytest.param("gru", marks=pytest.mark.full)])
def test_a_model_matches_tensorflow(name, path):
    errors = replay_errors(MODELS[name], keras.optimizers.Adam(), path)
    assert max(errors.values()) < TOLERANCE


@pytest.mark.parametrize(
    "options",
    [pytest.param({"jit_compile": True}, marks=pytest.mark.full), {"run_eagerly": True}],
    ids=str,
)
def test_other_ways_to_run_a_model(options, path):
    errors = replay_errors(MODELS["mlp"], keras.optimizers.Adam(), path, **options)
    assert max(errors.values()) < TOLERANCE
    scopes = {site.get("scope", "").partition("/")[2] for site in read_graph(path)["sites"]}
    assert any(scope.startswith("batch_normalization") for scope in scopes)


OPTIMIZERS = "SGD RMSprop AdamW Adadelta Adagrad Adamax Adafactor Nadam Ftrl Lion Lamb"


@pytest.mark.parametrize(
    "name",
    [
        name if name == "AdamW" else pytest.param(name, marks=pytest.mark.full)
        for name in OPTIMIZERS.split()
    ],
)
def test_an_optimizer_matches_tensorflow(name, path):
    optimizer = getattr(keras.optimizers, name)(0.01, global_clipnorm=0.5)
    errors = replay_errors(stack((5,), lambda: layers.Dense(6, "tanh")), optimizer, path)
    assert max(errors.values()) < TOLERANCE
