"""Trainings on two replicas. Each is run as a script, since devices are set once in a process.

Row 6 of batch 3, which goes to the second replica, is the bad one.
"""

import keras
import numpy as np
import tensorflow as tf

import nanhunt.keras

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def log_error(y, prediction):
    return tf.square(tf.math.log(y) - prediction)[:, 0]


def label_error(y, prediction):
    labels = tf.cast(y[:, 0] == 0, tf.int32)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, prediction)


def build(is_bad, package=keras, loss=log_error):
    package.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(39, 4)).astype("float32"), rng.uniform(1, 2, (39, 1)).astype("float32")
    y[30] *= not is_bad
    with strategy.scope():
        layers = [package.layers.Dense(3, activation="tanh"), package.layers.Dense(1)]
        model = package.Sequential([package.Input((4,)), *layers])
        model.compile(package.optimizers.Adam(0.01), loss)
        model.optimizer.build(model.trainable_variables)
    return model, tf.data.Dataset.from_tensor_slices((x, y)).batch(8)


def loop(is_bad, options, wrap=tf.function, loss=log_error, takes_iterator=False):
    model, data = build(is_bad)

    def replica_step(x, y):
        with tf.GradientTape() as tape:
            mean = tf.nn.compute_average_loss(loss(y, model(x)), global_batch_size=8)
        weights = model.trainable_variables
        model.optimizer.apply_gradients(zip(tape.gradient(mean, weights), weights, strict=True))
        return mean

    @wrap
    def step(batch):
        batch = next(batch) if takes_iterator else batch
        return strategy.reduce("SUM", strategy.run(replica_step, batch), None)

    step = nanhunt.watch(step, **options) if options else step
    batches = iter(strategy.experimental_distribute_dataset(data))
    for batch in [batches] * 5 if takes_iterator else batches:
        step(batch)
    return model


def fit(is_bad, options, package=keras):
    model, data = build(is_bad, package)
    model.fit(data, verbose=0, callbacks=[nanhunt.keras.Watch(**options)] if options else [])
    return model


def legacy_fit(is_bad, options):
    import tf_keras

    return fit(is_bad, options, tf_keras)


PROGRAMS = {
    "function": loop,
    "eager": lambda *args: loop(*args, wrap=lambda step: step),
    "label": lambda *args: loop(*args, loss=label_error),
    "iterator": lambda *args: loop(*args, takes_iterator=True),
    "fit": fit,
    "legacy_fit": legacy_fit,
}


def weights_of(model):
    return [weight.tobytes() for weight in model.get_weights()]


def watch(name):
    program, options = PROGRAMS[name], {"path": "traces", "diagnosis_seconds": 0}
    kept = program(False, options | {"path": "kept", "keep_every": 4})
    print(
        "the same" if weights_of(kept) == weights_of(program(False, None)) else "other", "weights"
    )
    program(True, options)


def record(name):
    PROGRAMS[name](True, None)
