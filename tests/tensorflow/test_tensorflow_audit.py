"""The textbook traps as TensorFlow runs them, and its own functions that hold or avoid one."""

from functools import partial
from types import SimpleNamespace

import keras
import pytest
import tensorflow as tf

import textbook_traps
from tensorflow_helpers import recording
from textbook_traps import COUNT, DIVISION, SLOPE, WEIGHTS, Cases

SAME_NAMES = "abs cosh exp log log1p log_sigmoid log_softmax rsqrt sigmoid softplus sqrt tanh"
TENSORFLOW = SimpleNamespace(
    **{name: getattr(tf.math, name) for name in SAME_NAMES.split()},
    clip=tf.clip_by_value,
    eye=tf.eye,
    float=partial(tf.cast, dtype=tf.float32),
    max=tf.reduce_max,
    mean=tf.reduce_mean,
    norm=partial(tf.norm, axis=1),
    relu=tf.nn.relu,
    rows=tf.gather,
    softmax=tf.nn.softmax,
    std=tf.math.reduce_std,
    sum=tf.reduce_sum,
    transpose=tf.transpose,
    where=tf.where,
)
CASES = Cases(textbook_traps.CASES)
trap, quiet = CASES.trap, CASES.quiet


@trap(SLOPE)
def root_of_squared_differences(net, x, target):
    return tf.sqrt(tf.reduce_sum(tf.math.squared_difference(net(x), target), 1))  # <-


@trap(COUNT, DIVISION)
def mean_over_a_sequence_mask(words, ids, lengths):
    weights = tf.sequence_mask(lengths, 5, tf.float32)[:, :, None]
    return tf.reduce_sum(words(ids) * weights, 1) / tf.reduce_sum(weights, 1)  # <-


@trap(COUNT, DIVISION)
def mean_over_nonzero_ids(words, ids):
    count = tf.math.count_nonzero(ids, 1, keepdims=True, dtype=tf.float32)
    return tf.reduce_sum(words(ids), 1) / count  # <-


@quiet
def losses_that_guard_themselves(net, x, labels, one_hot, target):
    h = net(x)
    return (
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels, h)
        + tf.nn.sigmoid_cross_entropy_with_logits(one_hot, h)[:, 0]
        + keras.losses.categorical_crossentropy(one_hot, tf.nn.softmax(h) * 1.0)
        + keras.losses.binary_crossentropy(one_hot, tf.sigmoid(h) * 1.0)
        + keras.losses.log_cosh(target, h)
        + keras.losses.cosine_similarity(target, h)
    )


@quiet
def functions_that_guard_themselves(net, x, flags):
    h = net(x)
    mean = tf.math.divide_no_nan(tf.reduce_sum(h[:, 0] * flags), tf.reduce_sum(flags))
    return mean + tf.nn.l2_normalize(h, 1) + tf.nn.elu(h) + tf.reduce_logsumexp(h, 1, True)


def record(case, path):
    weights = {name: tf.Variable(value, name=name) for name, value in WEIGHTS.items()}
    batch = {name: tf.constant(value) for name, value in case.batch.items()}
    with recording(path) as trace:
        for name, value in batch.items():
            trace.input(name, value)
        with tf.GradientTape() as tape:
            loss = case.loss(TENSORFLOW, weights, batch)
        for name, gradient in tape.gradient(loss, weights).items():
            if gradient is not None:
                weights[name].assign_sub(0.01 * tf.convert_to_tensor(gradient))


@pytest.mark.parametrize("name", CASES)
def test_textbook_trap(name, path):
    record(CASES[name], path)
    CASES[name].check(path)
