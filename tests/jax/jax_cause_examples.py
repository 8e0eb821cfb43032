"""The examples of the causes' pages, in JAX. A page's fix replaces the marked lines."""

from cause_pages import Example

PRELUDE = """\
import jax
import jax.numpy as jnp
import numpy as np
import optax
import nanhunt
"""


def step(setup, body, leaf, **fields):
    """A recorded, compiled step whose body makes `loss` from `leaf`."""
    lines = "".join(f"    {line}\n" for line in body)
    source = (
        "\n".join([PRELUDE, *setup])
        + f"\ndef loss_of({leaf}):\n{lines}    return loss\n"
        + 'with nanhunt.record("trace.h5"):\n'
        + f"    loss, gradient = jax.jit(jax.value_and_grad(loss_of))({leaf})\n"
    )
    return Example(source, **fields)


def by_hand(name, value, slope):
    """A function with a hand-written gradient."""
    return [
        "@jax.custom_vjp",
        "def function(x):",
        f"    return {value}",
        "def backward(x, grad):",
        f"    {name} = {slope}  # <-",
        f"    return (grad * {name},)",
        "function.defvjp(lambda x: (function(x), x), backward)",
    ]


DIVERGENCE = """
optimizer = optax.sgd(0.5)  # <-
weight = jnp.ones(1)
state = optimizer.init(weight)

@nanhunt.watch
@jax.jit
def train_step(weight, state, x):
    loss, gradient = jax.value_and_grad(lambda weight: jnp.square(weight * x).mean())(weight)
    update, state = optimizer.update(gradient, state)
    return optax.apply_updates(weight, update), state, loss

for _ in range(20):
    weight, state, loss = train_step(weight, state, jnp.full((4, 1), 10.0))
"""

KERNEL_MISMATCH = """
weight, tiny = jnp.ones(4), jnp.full(4, 1e-25)

def loss_of(weight, a, b, c):
    y = a / b / c  # <-
    return (weight * y).sum()

with nanhunt.record("trace.h5"):
    loss, gradient = jax.jit(jax.value_and_grad(loss_of))(weight, tiny, tiny + 0, tiny + 0)
"""

NONFINITE_INPUT = """
weight, x = jnp.ones((2, 1)), jnp.array([[1.0, 2.0], [3.0, jnp.nan]])

def loss_of(weight, x):
    model = weight.__rmatmul__
    y = model(x)  # <-
    return y.sum()

with nanhunt.record("trace.h5"):
    loss, gradient = jax.jit(jax.value_and_grad(loss_of))(weight, x)
"""


def training(setup, loss, batch, steps):
    """A run under `watch`. `loss` has the lines that make it from `weight`, `x` and the labels."""
    labels = "metres" if "metres" in batch[-1] else "y"
    lines = [
        "rng = np.random.default_rng(0)",
        *setup,
        "state = optimizer.init(weight)",
        f"def loss_of(weight, x, {labels}):",
        *(f"    {line}" for line in loss),
        "    return loss",
        "@nanhunt.watch(spikes=True)",
        "@jax.jit",
        f"def train_step(weight, state, x, {labels}):",
        f"    loss, gradient = jax.value_and_grad(loss_of)(weight, x, {labels})",
        "    update, state = optimizer.update(gradient, state)",
        "    return optax.apply_updates(weight, update), state, loss",
        f"for step in range({steps}):",
        *(f"    {line}" for line in batch),
        f"    weight, state, loss = train_step(weight, state, *map(jnp.float32, (x, {labels})))",
    ]
    return Example("\n".join([PRELUDE, *lines, ""]))


SQUARED_ERROR = ["loss = jnp.square(x @ weight - y).mean()"]

EXAMPLES = {
    "attention-logit-growth": training(
        [
            "weight = [jnp.float32(0.3 * rng.normal(size=(8, 8))) for _ in range(2)]",
            "optimizer = optax.adam(lambda step: ((step + 10) / 50) ** 2, b2=0.95)",
        ],
        [
            "q, k = x @ weight[0], x @ weight[1]",
            "weights = jax.nn.softmax(q @ k.mT)  # <-",
            "loss = jnp.square(weights @ x - y).mean()",
        ],
        ["x = rng.normal(size=(16, 6, 8))", "y = rng.normal(x, 0.3)"],
        100,
    ),
    "learning-rate-jump": training(
        [
            "weight = jnp.ones(4)",
            "schedule = optax.piecewise_constant_schedule(0.01, {45: 100})  # <-",
            "optimizer = optax.sgd(schedule, momentum=0.9)",
        ],
        SQUARED_ERROR,
        ["x = rng.normal(size=(32, 4))", "y = rng.normal(x.sum(1), 0.1)"],
        52,
    ),
    "outlier-rows": training(
        ["weight = jnp.ones(4)", "optimizer = optax.sgd(0.01)"],
        ["loss = jnp.square(x @ weight - metres).mean()  # <-"],
        [
            "x = rng.random((32, 4))",
            "metres = rng.normal(x.sum(1), 0.1)",
            "metres[[3, 11]] *= 100 if step == 45 else 1",
        ],
        50,
    ),
    "stale-second-moment": training(
        ["weight = jnp.zeros(32)", "optimizer = optax.adam(0.05)  # <-"],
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
            *by_hand("slope", "jax.nn.softplus(x)", "jnp.exp(x) / (1 + jnp.exp(x))"),
            "x = jnp.array([0.0, 100.0])",
        ],
        ["loss = function(x).sum()"],
        "x",
    ),
    "degenerate-spectrum": step(
        ["matrix = jnp.diag(jnp.array([1.0, 1.0, 2.0]))"],
        ["values, vectors = jnp.linalg.eigh(matrix)  # <-", "loss = jnp.abs(vectors.sum())"],
        "matrix",
    ),
    "divergence": Example(PRELUDE + DIVERGENCE),
    "divide-by-zero": step(
        ["x, weight = jnp.array([[1.0, 3.0], [2.0, 2.0]]), jnp.ones(2)"],
        [
            "low, high = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)",
            "scaled = (x - low) / (high - low)  # <-",
            "loss = (scaled @ weight).sum()",
        ],
        "weight",
    ),
    "domain-error": step(
        ["cosine = jnp.array([0.5, 1.0000001])"],
        ["angle = jnp.arccos(cosine)  # <-", "loss = angle.sum()"],
        "cosine",
        has_stopgap=True,
    ),
    "empty-reduction": step(
        ["errors, positive = jnp.array([0.5, 2.0, 1.0]), jnp.zeros(3, bool)"],
        ["loss = errors.mean(where=positive)  # <-"],
        "errors",
    ),
    "exp-overflow": step(
        ["scores = jnp.array([[1.0, 2.0], [100.0, 3.0]])"],
        [
            "weights = jnp.exp(scores)  # <-",
            "loss = (weights / weights.sum(axis=1, keepdims=True))[:, 0].sum()",
        ],
        "scores",
    ),
    "exploding-gradient": step(
        ["weight = 100 * jnp.eye(2)  # <-", "bias = jnp.zeros(2)"],
        [
            "state = jnp.zeros((1, 2))",
            "for _ in range(22):",
            "    state = jnp.tanh(state @ weight + bias)",
            "loss = state.sum()",
        ],
        "bias",
    ),
    "fully-masked-softmax": step(
        [
            "scores = jnp.ones((2, 3))",
            "padding = jnp.array([[False, False, True], [True, True, True]])",
        ],
        [
            "masked = jnp.where(padding, -jnp.inf, scores)  # <-",
            "weights = jax.nn.softmax(masked, axis=1)  # <-",
            "loss = weights[:, 0].sum()",
        ],
        "scores",
    ),
    "index-out-of-range": step(
        ["table, tokens, UNKNOWN = jnp.ones((5, 2)), jnp.array([[0, 4, 2], [1, 7, 3]]), 0"],
        ["vectors = jnp.take(table, tokens, axis=0)  # <-", "loss = vectors.sum()"],
        "table",
    ),
    "infeasible-alignment": step(
        [
            "logits, labels = jnp.zeros((2, 3, 4)), jnp.array([[1, 2, 3], [1, 1, 2]])",
            "frames, lengths = jnp.array([3, 3]), jnp.array([3, 3])",
        ],
        [
            "no_padding = jnp.zeros((2, 3))",
            "losses = optax.ctc_loss(logits, no_padding, labels, no_padding)",
            "loss = losses.mean()  # <-",
        ],
        "logits",
        page_says="Optax gives a large finite loss for them instead of Inf",
    ),
    "infinite-mask-arithmetic": step(
        [
            "logits = jnp.ones((2, 3))",
            "illegal = jnp.array([[False, False, False], [False, False, True]])",
        ],
        [
            "log_p = jax.nn.log_softmax(jnp.where(illegal, -jnp.inf, logits))",
            "terms = jnp.exp(log_p) * log_p  # <-",
            "loss = terms.sum()",
        ],
        "logits",
    ),
    "kernel-mismatch": Example(PRELUDE + KERNEL_MISMATCH),
    "label-out-of-range": step(
        ["logits, labels = jnp.zeros((4, 3)), jnp.array([1, 2, 3, 1])"],
        [
            "losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)  # <-",
            "loss = losses.mean()",
        ],
        "logits",
    ),
    "log-of-nonpositive": step(
        ["logits = jnp.array([[0.0, 1.0], [120.0, 0.0]])"],
        ["log_p = jnp.log(jax.nn.softmax(logits, axis=1))  # <-", "loss = -log_p[:, 1].mean()"],
        "logits",
    ),
    "low-precision-overflow": step(
        ["x = jnp.array([3.0, 300.0], jnp.float16)"],
        ["energy = x * x  # <-", "loss = energy.mean()"],
        "x",
        has_stopgap=True,
    ),
    "low-precision-underflow": step(
        ["x, weight = jnp.array([[1.0, 3.0], [0.0, 0.0]], jnp.float16), jnp.ones(2, jnp.float16)"],
        [
            "total = x.sum(axis=1, keepdims=True)",
            "share = x / (total + 1e-8)  # <-",
            "loss = (share * weight).sum()",
        ],
        "weight",
    ),
    "masked-multiply": step(
        [
            "guess = jnp.array([0.5, 1.0, 2.0])",
            "target, known = jnp.array([1.0, jnp.nan, 3.0]), jnp.array([1.0, 0.0, 1.0])",
        ],
        ["error = (guess - target) ** 2 * known  # <-", "loss = error.sum()"],
        "guess",
    ),
    "nonfinite-input": Example(PRELUDE + NONFINITE_INPUT),
    "nonfinite-state": step(
        [
            'params = {"weight": jnp.ones((2, 1))}',
            'state = {"weight": jnp.array([[0.5], [jnp.nan]])}',
            "params = state  # <-",
        ],
        ['loss = (jnp.ones((3, 2)) @ params["weight"]).sum()'],
        "params",
    ),
    "overflow": step(
        ["gains = jnp.full(40, 10.0)"],
        ["log_gain = jnp.log(gains.prod())  # <-", "loss = log_gain"],
        "gains",
    ),
    "prod-gradient-at-zero": step(
        [*by_hand("others", "x.prod()", "x.prod() / x"), "x = jnp.array([2.0, 0.0, 3.0])"],
        ["loss = function(x)"],
        "x",
    ),
    "singular-gradient": step(
        ["a, b = jnp.array([[3.0, 4.0], [1.0, 2.0]]), jnp.array([[0.0, 0.0], [1.0, 2.0]])"],
        [
            "squared = ((a - b) ** 2).sum(axis=1)",
            "distance = jnp.sqrt(squared)  # <-",
            "loss = distance.mean()",
        ],
        "a",
    ),
    "singular-matrix": step(
        ["points = jnp.array([0.0, 0.0, 1.0])"],
        [
            "kernel = jnp.exp(-((points[:, None] - points) ** 2))",
            "factor = jnp.linalg.cholesky(kernel)  # <-",
            "loss = jnp.log(factor.diagonal()).sum()",
        ],
        "points",
    ),
    "uninitialised-memory": step(
        ["x, weight = jnp.ones((2, 4)), jnp.ones(4)"],
        ["rows = jnp.empty((3, 4)).at[:2].set(x)  # <-", "loss = (rows @ weight).sum()"],
        "weight",
        page_says="In JAX, `empty` gives zeros.",
    ),
    "unknown": step(
        ["x, weight = jnp.array([2.0, 0.0]), jnp.ones(2)"],
        ["y = jax.pure_callback(np.reciprocal, x, x)  # <-", "loss = (y * weight).sum()"],
        "weight",
    ),
    "unsafe-where": step(
        ["x = jnp.array([4.0, -0.25, 1.0])"],
        ["root = jnp.sqrt(x)  # <-", "loss = jnp.where(x > 0, root, 0.0).sum()"],
        "x",
    ),
    "value-out-of-range": step(
        ["p, target = jnp.array([0.25, 1.0000001]), jnp.array([0.0, 1.0])"],
        [
            "pass  # <-",
            "loss = -(target * jnp.log(p) + (1 - target) * jnp.log(1 - p)).mean()",
        ],
        "p",
        instead="log-of-nonpositive",
        page_says="JAX does not check them",
    ),
}
