"""The examples of the causes' pages, in TensorFlow. A page's fix replaces the marked lines."""

from cause_pages import Example

PRELUDE = """\
import keras
import numpy as np
import tensorflow as tf
import nanhunt
"""


def step(setup, body, leaves, **fields):
    """A recorded step whose body makes `loss`."""
    lines = "".join(f"        {line}\n" for line in body)
    source = (
        "\n".join([PRELUDE, *setup])
        + '\nwith nanhunt.record("trace.h5"):\n    with tf.GradientTape() as tape:\n'
        + lines
        + f"    tape.gradient(loss, {leaves})\n"
    )
    return Example(source, **fields)


DIVERGENCE = """
weight = keras.Variable([1.0], name="weight")
optimizer = keras.optimizers.SGD(0.5)  # <-

@nanhunt.watch
def train_step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(weight * x))
    optimizer.apply(tape.gradient(loss, [weight]), [weight])
    return loss

for _ in range(20):
    train_step(tf.fill((4, 1), 10.0))
"""

VALUE_OUT_OF_RANGE = """
weight = tf.Variable([0.25, 1.0000001])

@tf.function
def train_step(target):
    with tf.GradientTape() as tape:
        p = weight * 1.0
        tf.debugging.assert_less_equal(p, 1.0)  # <-
        loss = keras.losses.binary_crossentropy(target, p)
    return tape.gradient(loss, weight)

with nanhunt.record("trace.h5"):
    train_step(tf.constant([0.0, 1.0]))
"""


def training(setup, loss, batch, steps):
    """A run under `watch`. `loss` has the lines that make it from `weight`, `x` and the labels."""
    labels = "metres" if "metres" in batch[-1] else "y"
    lines = [
        "from keras.optimizers import schedules",
        "rng = np.random.default_rng(0)",
        *setup,
        "optimizer.build([weight])",
        "@nanhunt.watch(spikes=True)",
        "@tf.function",
        f"def train_step(x, {labels}):",
        "    with tf.GradientTape() as tape:",
        *(f"        {line}" for line in loss),
        "    optimizer.apply(tape.gradient(loss, [weight]), [weight])",
        "    return loss",
        f"for step in range({steps}):",
        *(f"    {line}" for line in batch),
        f"    train_step(np.float32(x), np.float32({labels}))",
    ]
    return Example("\n".join([PRELUDE, *lines, ""]))


SQUARED_ERROR = ["loss = tf.reduce_mean(tf.square(tf.linalg.matvec(x, weight) - y))"]

EXAMPLES = {
    "attention-logit-growth": training(
        [
            "weight = keras.Variable(0.3 * rng.normal(size=(2, 8, 8)), dtype='float32')",
            "optimizer = keras.optimizers.Adam(beta_2=0.95)",
        ],
        [
            "q, k = x @ weight[0], x @ weight[1]",
            "weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True))  # <-",
            "loss = tf.reduce_mean(tf.square(weights @ x - y))",
        ],
        [
            "optimizer.learning_rate = ((step + 10) / 50) ** 2",
            "x = rng.normal(size=(16, 6, 8))",
            "y = rng.normal(x, 0.3)",
        ],
        100,
    ),
    "learning-rate-jump": training(
        [
            "weight = keras.Variable(tf.ones(4))",
            "schedule = schedules.PiecewiseConstantDecay([44], [0.01, 3.0])  # <-",
            "optimizer = keras.optimizers.SGD(schedule, momentum=0.9)",
        ],
        SQUARED_ERROR,
        ["x = rng.normal(size=(32, 4))", "y = rng.normal(x.sum(1), 0.1)"],
        52,
    ),
    "outlier-rows": training(
        ["weight = keras.Variable(tf.ones(4))", "optimizer = keras.optimizers.SGD(0.01)"],
        ["loss = tf.reduce_mean(tf.square(tf.linalg.matvec(x, weight) - metres))  # <-"],
        [
            "x = rng.random((32, 4))",
            "metres = rng.normal(x.sum(1), 0.1)",
            "metres[[3, 11]] *= 100 if step == 45 else 1",
        ],
        50,
    ),
    "stale-second-moment": training(
        [
            "weight = keras.Variable(tf.zeros(32))",
            "optimizer = keras.optimizers.Adam(0.05)  # <-",
        ],
        SQUARED_ERROR,
        [
            "x = rng.normal(size=(32, 32))",
            "x[:, 1:] *= step >= 150",
            "y = rng.normal(x[:, 0], 0.1)",
        ],
        155,
    ),
    "custom-gradient": step(
        [
            "@tf.custom_gradient",
            "def softplus(x):",
            "    def backward(grad):",
            "        slope = tf.exp(x) / (1 + tf.exp(x))  # <-",
            "        return grad * slope",
            "    return tf.nn.softplus(x), backward",
            "x = tf.Variable([0.0, 100.0])",
        ],
        ["loss = tf.reduce_sum(softplus(x))"],
        "x",
    ),
    "degenerate-spectrum": step(
        ["matrix = tf.Variable(tf.linalg.diag([1.0, 1.0, 2.0]))"],
        [
            "values, vectors = tf.linalg.eigh(matrix)  # <-",
            "loss = tf.abs(tf.reduce_sum(vectors))",
        ],
        "matrix",
        page_says="TensorFlow takes 1 / 0 for 0 there, so its gradient is finite",
    ),
    "divergence": Example(PRELUDE + DIVERGENCE),
    "divide-by-zero": step(
        ["x = tf.constant([[1.0, 3.0], [2.0, 2.0]])", "weight = tf.Variable([1.0, 1.0])"],
        [
            "low, high = tf.reduce_min(x, 1, True), tf.reduce_max(x, 1, True)",
            "scaled = (x - low) / (high - low)  # <-",
            "loss = tf.reduce_sum(scaled * weight)",
        ],
        "weight",
    ),
    "domain-error": step(
        ["cosine = tf.Variable([0.5, 1.0000001])"],
        ["angle = tf.acos(cosine)  # <-", "loss = tf.reduce_sum(angle)"],
        "cosine",
        has_stopgap=True,
    ),
    "empty-reduction": step(
        ["errors = tf.Variable([0.5, 2.0, 1.0])", "positive = tf.zeros(3, tf.bool)"],
        ["loss = tf.reduce_mean(errors[positive])  # <-"],
        "errors",
    ),
    "exp-overflow": step(
        ["scores = tf.Variable([[1.0, 2.0], [100.0, 3.0]])"],
        [
            "weights = tf.exp(scores)  # <-",
            "p = weights / tf.reduce_sum(weights, axis=1, keepdims=True)",
            "loss = tf.reduce_sum(p[:, 0])",
        ],
        "scores",
    ),
    "exploding-gradient": step(
        [
            "weight = 100 * tf.eye(2)  # <-",
            "bias, state = tf.Variable(tf.zeros(2)), tf.zeros((1, 2))",
        ],
        [
            "for _ in range(22):",
            "    state = tf.tanh(state @ weight + bias)",
            "loss = tf.reduce_sum(state)",
        ],
        "bias",
    ),
    "fully-masked-softmax": step(
        [
            "scores = tf.Variable(tf.ones((2, 3)))",
            "padding = tf.constant([[False, False, True], [True, True, True]])",
        ],
        [
            "masked = tf.where(padding, -np.inf, scores)  # <-",
            "weights = tf.nn.softmax(masked, axis=1)  # <-",
            "loss = tf.reduce_sum(weights[:, 0])",
        ],
        "scores",
    ),
    "index-out-of-range": step(
        [
            "table = tf.Variable(tf.ones((5, 2)))",
            "tokens, UNKNOWN = tf.constant([[0, 4, 2], [1, 7, 3]]), 0",
        ],
        ["vectors = tf.gather(table, tokens)  # <-", "loss = tf.reduce_sum(vectors)"],
        "table",
    ),
    "infeasible-alignment": step(
        [
            "logits = tf.Variable(tf.zeros((3, 2, 4)))",
            "labels = tf.constant([[1, 2, 3], [1, 1, 2]])",
            "frames, lengths = tf.constant([3, 3]), tf.constant([3, 3])",
        ],
        [
            "sparse = tf.sparse.from_dense(labels)  # <-",
            "losses = tf.nn.ctc_loss(sparse, logits, None, frames, blank_index=0)  # <-",
            "loss = tf.reduce_mean(losses)",
        ],
        "logits",
    ),
    "infinite-mask-arithmetic": step(
        [
            "logits = tf.Variable(tf.ones((2, 3)))",
            "illegal = tf.constant([[False, False, False], [False, False, True]])",
        ],
        [
            "log_p = tf.nn.log_softmax(tf.where(illegal, -np.inf, logits))",
            "terms = tf.exp(log_p) * log_p  # <-",
            "loss = tf.reduce_sum(terms)",
        ],
        "logits",
    ),
    "kernel-mismatch": step(
        ["z, weight = tf.constant([1e20 + 1e20j] * 16, tf.complex64), tf.Variable(1.0)"],
        ["y = tf.math.log(z)  # <-", "loss = weight * tf.reduce_sum(tf.math.real(y))"],
        "weight",
    ),
    "label-out-of-range": step(
        ["logits = tf.Variable(tf.zeros((4, 3)))", "labels = tf.constant([1, 2, 3, 1])"],
        [
            "losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)  # <-",
            "loss = tf.reduce_mean(losses)",
        ],
        "logits",
    ),
    "log-of-nonpositive": step(
        ["logits = tf.Variable([[0.0, 1.0], [120.0, 0.0]])"],
        [
            "log_p = tf.math.log(tf.nn.softmax(logits, axis=1))  # <-",
            "loss = -tf.reduce_mean(log_p[:, 1])",
        ],
        "logits",
    ),
    "low-precision-overflow": step(
        ["x = tf.Variable([3.0, 300.0], dtype=tf.float16)"],
        ["energy = x * x  # <-", "loss = tf.reduce_mean(energy)"],
        "x",
        has_stopgap=True,
    ),
    "low-precision-underflow": step(
        [
            "x = tf.constant([[1.0, 3.0], [0.0, 0.0]], tf.float16)",
            "weight = tf.Variable(tf.ones(2, tf.float16))",
        ],
        [
            "total = tf.reduce_sum(x, axis=1, keepdims=True)",
            "share = x / (total + 1e-8)  # <-",
            "loss = tf.reduce_sum(share * weight)",
        ],
        "weight",
    ),
    "masked-multiply": step(
        [
            "guess = tf.Variable([0.5, 1.0, 2.0])",
            "target, known = tf.constant([1.0, np.nan, 3.0]), tf.constant([1.0, 0.0, 1.0])",
        ],
        ["error = (guess - target) ** 2 * known  # <-", "loss = tf.reduce_sum(error)"],
        "guess",
    ),
    "nonfinite-input": step(
        [
            "model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])",
            "x = tf.constant([[1.0, 2.0], [3.0, np.nan]])",
        ],
        ["y = model(x)  # <-", "loss = tf.reduce_sum(y)"],
        "model.trainable_weights",
    ),
    "nonfinite-state": step(
        [
            "model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])",
            "state = [np.array([[0.5], [np.nan]]), np.zeros(1)]",
            "model.set_weights(state)  # <-",
        ],
        ["loss = tf.reduce_sum(model(tf.ones((3, 2))))"],
        "model.trainable_weights",
    ),
    "overflow": step(
        ["gains = tf.Variable(tf.fill([40], 10.0))"],
        ["log_gain = tf.math.log(tf.reduce_prod(gains))  # <-", "loss = log_gain"],
        "gains",
    ),
    "prod-gradient-at-zero": step(
        [
            "@tf.custom_gradient",
            "def product(x):",
            "    def backward(grad):",
            "        others = tf.reduce_prod(x) / x  # <-",
            "        return grad * others",
            "    return tf.reduce_prod(x), backward",
            "x = tf.Variable([2.0, 0.0, 3.0])",
        ],
        ["loss = product(x)"],
        "x",
    ),
    "singular-gradient": step(
        [
            "a = tf.Variable([[3.0, 4.0], [1.0, 2.0]])",
            "b = tf.constant([[0.0, 0.0], [1.0, 2.0]])",
        ],
        [
            "squared = tf.reduce_sum((a - b) ** 2, axis=1)",
            "distance = tf.sqrt(squared)  # <-",
            "loss = tf.reduce_mean(distance)",
        ],
        "a",
    ),
    "singular-matrix": step(
        ["points = tf.Variable([0.0, 0.0, 1.0])"],
        [
            "kernel = tf.exp(-((points[:, None] - points) ** 2))",
            "factor = tf.linalg.cholesky(kernel)  # <-",
            "loss = tf.reduce_sum(tf.math.log(tf.linalg.diag_part(factor)))",
        ],
        "points",
    ),
    "uninitialised-memory": step(
        ["x, weight = tf.ones((2, 4)), tf.Variable(tf.ones(4))"],
        [
            "rows = tf.experimental.numpy.empty((3, 4), tf.float32)  # <-",
            "rows = tf.tensor_scatter_nd_update(rows, [[0], [1]], x)  # <-",
            "loss = tf.reduce_sum(rows * weight)",
        ],
        "weight",
        page_says="In TensorFlow, `empty` gives zeros.",
    ),
    "unknown": step(
        ["x, weight = tf.constant([2.0, 0.0]), tf.Variable(tf.ones(2))"],
        [
            "y = tf.py_function(lambda x: 1 / x.numpy(), [x], tf.float32)  # <-",
            "loss = tf.reduce_sum(y * weight)",
        ],
        "weight",
    ),
    "unsafe-where": step(
        ["x = tf.Variable([4.0, -0.25, 1.0])"],
        ["root = x**0.5  # <-", "loss = tf.reduce_sum(tf.where(x > 0, root, 0.0))"],
        "x",
    ),
    "value-out-of-range": Example(
        PRELUDE + VALUE_OUT_OF_RANGE, untried_because="the error is raised outside any op"
    ),
}
