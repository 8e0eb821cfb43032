"""The program's own check refuses a finite value in row 1."""

import contextlib

import tensorflow as tf

import nanhunt


def main(path):
    weight = tf.Variable([1.0, 2.0])
    batch = tf.constant([[1.0, 1.0], [1.0, -3.0], [2.0, 1.0]])
    with contextlib.suppress(ValueError), nanhunt.record(path) as trace:
        trace.input("batch", batch)
        scale = batch * weight
        if tf.reduce_any(scale <= 0):
            raise ValueError("the scale must be positive")
