import sys
from typing import Any

import numpy as np
import tensorflow as tf

import nanhunt

print(tf.__version__)
weight = tf.Variable(tf.fill((4, 1), 0.1))


@tf.function
def train_step(x: Any) -> Any:
    with tf.GradientTape() as tape:
        drive = x[:, :1] + tf.tanh(x @ weight)
        loss = tf.reduce_mean(tf.where(drive > 0, drive**0.5, 0.0))
    weight.assign_sub(0.01 * tape.gradient(loss, weight))
    return loss


step = nanhunt.watch(train_step, path=sys.argv[1]) if sys.argv[1:] else train_step
for number in range(6):
    batch = np.full((8, 4), 2.0, np.float32)
    batch[2] = -3.0 if number == 3 else 3.0
    step(tf.constant(batch))
