"""As metric_without_positives.py, in TensorFlow: a returned recall is 0 / 0. It is a warning."""

import numpy as np
import tensorflow as tf

import nanhunt

weight = tf.Variable(tf.zeros((4, 1)))


@nanhunt.watch
@tf.function
def train_step(x, labels):
    with tf.GradientTape() as tape:
        logits = x @ weight
        loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
    weight.assign_sub(0.01 * tape.gradient(loss, weight))
    recall = tf.reduce_sum(tf.cast(logits > 0, tf.float32) * labels) / tf.reduce_sum(labels)
    return {"loss": loss, "recall": recall}


generator = np.random.default_rng(0)
for step in range(20):
    labels = np.zeros((8, 1), np.float32)
    if step != 7:
        labels[:3] = 1
    metrics = train_step(generator.random((8, 4), np.float32), labels)
    print(step, float(metrics["recall"]))
np.save("final.npy", weight.numpy())
