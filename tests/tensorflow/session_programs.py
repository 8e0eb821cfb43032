"""Trainings in the style of TensorFlow 1. Each builds a graph, and gives its loss."""

import contextlib

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


@contextlib.contextmanager
def graph_mode(is_old):
    """With reference variables and the control flow of TensorFlow 1, if `is_old`."""
    if is_old:
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph, v1.variable_scope("", use_resource=not is_old):
            v1.set_random_seed(0)
            yield graph
    finally:
        v1.enable_control_flow_v2()


def weights(name, *shape):
    return v1.get_variable(name, shape, initializer=v1.truncated_normal_initializer(stddev=0.3))


def rows(step, bad=None):
    """Row 2 of the bad step is all zeros."""
    x = np.random.default_rng(step).uniform(1, 2, (4, 6)).astype("float32")
    x[2] *= step != bad
    return x


def regression(x):
    return tf.reduce_mean(tf.square(tf.math.log(x) @ weights("w", 6, 2)))  # log


def convolution(x):
    image = tf.reshape(x, [-1, 2, 3, 1])
    hidden = tf.nn.conv2d(image, weights("kernel", 2, 2, 1, 3), 1, "SAME")
    hidden, mean, _ = v1.nn.fused_batch_norm(hidden, weights("gain", 3), weights("shift", 3))
    average = v1.get_variable("average", [3], trainable=False)
    v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, v1.assign_sub(average, 0.1 * (average - mean)))
    hidden = tf.nn.dropout(tf.nn.max_pool2d(tf.nn.relu(hidden), 2, 2, "SAME"), 0.25)
    chances = tf.nn.softmax(tf.reshape(hidden, [-1, 6]) @ weights("head", 6, 6))
    v1.summary.histogram("chances", chances)
    return -tf.reduce_sum(x * tf.math.log(chances))


def recurrence(x):
    kernel, steps = weights("kernel", 3, 3), tf.transpose(tf.reshape(x, [-1, 2, 3]), [1, 0, 2])

    def cell(state, item):
        mixed = tf.tanh(state @ kernel + item)
        return tf.cond(tf.reduce_sum(item) > 17.5, lambda: mixed * mixed, lambda: mixed - 1)

    states = tf.scan(cell, steps, tf.zeros_like(steps[0]))
    return tf.reduce_mean(tf.square(states))


def nested_loops(x):
    gain = weights("gain", 6)

    def outer(i, total):
        inner = tf.while_loop(
            lambda j, _: j <= i, lambda j, y: (j + 1, tf.sin(y * gain)), (0, total)
        )
        return i + 1, inner[1] + x

    return tf.reduce_sum(tf.while_loop(lambda i, _: i < 3, outer, (0, x))[1])


def embedding(x):
    found = tf.nn.embedding_lookup(weights("table", 12, 3), tf.cast(x * 5, tf.int32))
    return tf.reduce_mean(tf.square(found @ weights("w", 3, 1) - 1))


class Training:
    def __init__(self, model, optimizer=None, source=None):
        self.x = v1.placeholder(tf.float32, [None, 6], "x") if source is None else source
        self.loss = model(self.x)
        with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
            self.update = (optimizer or v1.train.AdamOptimizer(0.01)).minimize(self.loss)
        self.variables = v1.global_variables()
        self.session = v1.Session()
        self.session.run(v1.global_variables_initializer())

    def step(self, x):
        self.session.run(self.update, {self.x: x})

    def state(self):
        return self.session.run(self.variables)
