"""Trainings with one wild label, each in another style. Each gives a function that trains."""

import math

import keras
import numpy as np
import tensorflow as tf
import tf_keras

STEPS, BATCH, BAD_STEP, BAD_ROW = 42, 8, 40, 5
v1 = tf.compat.v1


def table():
    x = np.random.default_rng(0).normal(size=(STEPS * BATCH, 3)).astype("float32")
    y = np.ones((len(x), 1), "float32")
    y[BAD_STEP * BATCH + BAD_ROW] = 300
    return x, y


def batches():
    return zip(*(np.split(each, STEPS) for each in table()), strict=True)


def falling(step):
    return 0.01 / (1 + step / 10)


def cosine(step):
    return (
        0.002 + 0.0008 * step if step < 10 else 0.005 * (1 + math.cos((step - 10) * math.pi / 50))
    )


def cosine_schedule(package=keras):
    schedules = package.optimizers.schedules
    return schedules.CosineDecay(0.002, 50, warmup_target=0.01, warmup_steps=10)


class Falling(keras.optimizers.schedules.LearningRateSchedule):
    """A call for nanhunt's sake would show in its count."""

    def __init__(self):
        self.calls = tf.Variable(0.0, trainable=False)

    def __call__(self, step):
        rate = 0.01 * tf.math.reciprocal(1 + self.calls / 10)
        self.calls.assign_add(1)
        return rate


def make_model(package=keras):
    package.utils.set_random_seed(0)
    layers = package.layers
    # That of `tf_keras` is a stateful op, whose draws must be rebuilt from its seed.
    dropout = layers.Dropout(0.1)
    hidden = layers.Dense(4, kernel_regularizer="l2", name="hidden")
    return package.Sequential([package.Input((3,)), hidden, dropout, layers.Dense(1, name="out")])


def squares(model, x, y):
    return tf.reduce_mean(tf.square(model(x, training=True) - y))


def custom_loop(optimizer, compile_step=lambda step: step, report=lambda loss: loss):
    def train(watch, callbacks):
        model, own = make_model(), optimizer()
        own.build(model.trainable_variables)

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = squares(model, x, y)
                scaled = own.scale_loss(loss)
            own.apply(tape.gradient(scaled, model.trainable_variables), model.trainable_variables)
            return report(loss)

        step = watch(compile_step(step))
        for x, y in batches():
            step(x, y)
        return [*model.variables, *own.variables]

    return train


def into_a_mean(watch, callbacks):
    mean = keras.metrics.Mean()
    train = custom_loop(lambda: keras.optimizers.SGD(Falling()), tf.function, mean)
    return [*train(watch, callbacks), *mean.variables]


def nesterov(weight, speed, gradient, rate):
    speed.assign(-rate * gradient + 0.9 * speed)
    weight.assign_add(-rate * gradient + speed * 0.9)


def clipped_rms(weight, mean, gradient, rate):
    (gradient,), _ = tf.clip_by_global_norm([gradient], 5.0)
    mean.assign(0.9 * mean + 0.1 * tf.square(gradient))
    weight.assign(weight - rate * gradient / (tf.sqrt(mean) + 0.1) - rate * 0.01 * weight)


def by_hand(update, compile_step=lambda step: step):
    def train(watch, callbacks):
        model, count = make_model(), tf.Variable(-1.0, trainable=False)
        weights = [each.value for each in model.trainable_variables]
        slots = [tf.Variable(tf.zeros_like(each), trainable=False) for each in weights]

        def step(x, y):
            count.assign_add(1)
            with tf.GradientTape() as tape:
                loss = squares(model, x, y)
            for parts in zip(weights, slots, tape.gradient(loss, weights), strict=True):
                update(*parts, falling(count))
            return loss

        step = watch(compile_step(step))
        for x, y in batches():
            step(x, y)
        return [*weights, *slots]

    return train


def on_batch(watch, callbacks):
    model = make_model()
    model.compile(keras.optimizers.Adam(), "mse")
    step = watch(lambda x, y: model.train_on_batch(x, y))
    for number, (x, y) in enumerate(batches()):
        model.optimizer.learning_rate.assign(falling(number))
        step(x, y)
    return [*model.variables, *model.optimizer.variables]


def fit(optimizer, package=keras, is_traced=False, strategy=tf.distribute.get_strategy, **options):
    def train(watch, callbacks):
        with strategy().scope():
            model = make_model(package)
            model.compile(optimizer(), "mse", metrics=["mae"], **options)
        if is_traced:
            trace_unseen(model)
        model.fit(*table(), BATCH, 1, 0, callbacks, shuffle=False)
        return model.variables

    return train


def trace_unseen(model):
    """As if it had been trained before nanhunt was set up."""
    model.optimizer.build(model.trainable_variables)
    traced = model.train_step

    graphs = []

    def step(data):
        logs = traced(data)
        graphs.append(v1.get_default_graph())
        graphs[0].nanhunt_annotations.complete = False
        return logs

    model.train_step = step
    model.make_train_function(force=True)


def session(watch, callbacks):
    with tf.Graph().as_default(), v1.Session() as own:
        x, y = v1.placeholder("float32", (None, 3)), v1.placeholder("float32", (None, 1))
        weight = v1.Variable(tf.zeros((3, 1)), name="weight")
        loss, count = tf.reduce_mean(tf.square(x @ weight - y)), v1.train.create_global_step()
        rate = v1.train.inverse_time_decay(0.01, count, 10, 1)
        update = v1.train.AdamOptimizer(rate).minimize(loss, count)
        own.run(v1.global_variables_initializer())
        step = watch(lambda inputs, labels: own.run(update, {x: inputs, y: labels}))
        for batch in batches():
            step(*batch)
        return own.run(v1.global_variables())


def adam():
    return keras.optimizers.Adam(cosine_schedule())


def scaled_adam():
    return keras.optimizers.LossScaleOptimizer(adam(), initial_scale=64.0)


def xla(step):
    return tf.function(step, jit_compile=True)


def two_cpus():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


# Each with the rate that it has at a step.
PROGRAMS = {
    "eager": (custom_loop(lambda: keras.optimizers.Adam(Falling())), falling),
    "function": (custom_loop(adam, tf.function), cosine),
    "xla": (custom_loop(adam, xla), cosine),
    "loss scale": (custom_loop(scaled_adam, tf.function), cosine),
    "only a metric": (into_a_mean, falling),
    "nesterov by hand": (by_hand(nesterov, tf.function), falling),
    "eager nesterov by hand": (by_hand(nesterov), falling),
    "rms by hand": (by_hand(clipped_rms, tf.function), falling),
    "eager rms by hand": (by_hand(clipped_rms), falling),
    "train_on_batch": (on_batch, falling),
    "fit": (fit(adam, steps_per_execution=4), cosine),
    "fit under xla": (
        fit(lambda: keras.optimizers.RMSprop(0.01), jit_compile=True),
        lambda _: 0.01,
    ),
    "eager fit": (fit(scaled_adam, run_eagerly=True), cosine),
    "fit traced earlier": (fit(adam, is_traced=True), cosine),
    "tf_keras": (
        fit(lambda: tf_keras.optimizers.Adam(cosine_schedule(tf_keras)), tf_keras),
        cosine,
    ),
    "legacy optimizer": (
        fit(lambda: tf_keras.optimizers.legacy.Adam(0.01, decay=0.1), tf_keras),
        falling,
    ),
    "session": (session, falling),
}
# It needs a process of its own.
MIRRORED = fit(adam, strategy=two_cpus)
