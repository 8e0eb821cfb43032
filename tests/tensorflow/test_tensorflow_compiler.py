"""Failures that only XLA or Grappler makes."""

import os
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from helpers import first_finding, marked_line
from tensorflow_helpers import record_forked, recording, run_forked

# The tests of JAX turn XLA's optimisation off through the environment. TensorFlow reads that once,
# at its first compilation.
with mock.patch.dict(os.environ, XLA_FLAGS=""):
    tf.function(lambda x: x * x, jit_compile=True, autograph=False)(tf.ones(2))

TRAINING = """
import os
os.environ["XLA_FLAGS"] = ""
import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)
slants = rng.uniform(2, 3, (8, 64)).astype("float32")
heights = slants * rng.uniform(0, 0.9, (8, 64)).astype("float32")
heights[BAD:] = slants[BAD:]
gain = tf.Variable(0.5)

@tf.function(jit_compile=True)
def train_step(slant, height):
    with tf.GradientTape() as tape:
        squares = slant * slant - height * height
        loss = tf.reduce_mean((gain * tf.sqrt(squares) - 1) ** 2)
    gain.assign_sub(0.01 * tape.gradient(loss, gain))
    return loss

WATCH
for batch in zip(slants, heights):
    print("bits", train_step(*batch).numpy().tobytes(), gain.numpy().tobytes())
"""
WATCH = "import nanhunt; train_step = nanhunt.watch(train_step, path='traces')"


def train(folder, way, bad):
    script = TRAINING.replace("BAD", str(bad)).replace("WATCH", WATCH if way == "watch" else "")
    status, output = (record_forked if way == "record" else run_forked)(folder, script)
    return status, [line for line in output.splitlines() if line.startswith("bits")]


@pytest.mark.parametrize("way", ["watch", "record"])
def test_a_training_that_fails_only_under_xla(way, tmp_path):
    train(tmp_path, way, bad=5)
    finding = first_finding(tmp_path / "traces")
    assert (finding["cause"], finding["step"]) == ("kernel-mismatch", 5)
    assert (finding["origin"]["kind"], finding["origin"]["name"]) == ("compiler", "train_step")
    assert "slant * slant" in finding["origin"]["location"]["code"]
    assert finding["details"]["what_if"] == "fuse a multiply-add"


def test_a_healthy_training_under_xla_keeps_its_bits(tmp_path):
    alone, *others = (train(tmp_path / way, way, bad=8) for way in ("alone", "watch", "record"))
    assert (alone[0], len(alone[1])) == (0, 8)
    assert others == [alone, alone]


def root_of_difference(a, b, hide):
    return tf.sqrt(hide(a * a) - hide(b * b))  # fused


def root_of_rest(a, b, hide):
    return tf.sqrt(tf.cast(hide(a + b), "float32") - 1)  # unrounded


def quotient(a, b, hide):
    return hide(a / b) / b  # divided


def log_of_rest(p, hide):
    return tf.math.log(hide(1 - p) + 1e-8)  # added


def growth(x, hide):
    return tf.acosh(x / hide(x, 41.0))  # inverted


def unchanged(x, divisor=None):
    return x if divisor is None else divisor


def full(value, dtype="float32"):
    return tf.cast(np.full(64, value), dtype)


SEVENTHS = np.arange(64) / 7
CASES = {
    "fused": (root_of_difference, (SEVENTHS, SEVENTHS), "xla", "fuse a multiply-add"),
    "unrounded": (root_of_rest, (1, -1e-3), "xla", "drop a rounding"),
    "divided": (quotient, (0, 1e-30), "xla", "regroup the arithmetic"),
    "added": (log_of_rest, (1,), "grappler", "regroup the arithmetic"),
    "inverted": (growth, (41,), "xla", "multiply by a reciprocal"),
}


@pytest.mark.parametrize("marker", CASES)
def test_the_what_if_is_named_at_its_line_and_the_advice_cures(marker, path):
    function, values, compiler, what_if = CASES[marker]
    args = [full(x, "bfloat16" if marker == "unrounded" else "float32") for x in values]
    compiled = tf.function(function, jit_compile=compiler == "xla", autograph=False)
    with recording(path) as trace:
        result = compiled(*args, unchanged)
        trace.output("result", result)
    assert np.isfinite(function(*args, unchanged)).all() and not np.isfinite(result).all()
    finding = first_finding(path)
    origin, details = finding["origin"], finding["details"]
    assert (finding["cause"], origin["kind"]) == ("kernel-mismatch", "compiler")
    assert (origin["name"], origin["location"]["line"]) == (function.__name__, marked_line(marker))
    assert (details["compiler"], details["what_if"]) == (compiler, what_if)
    advised = eval("lambda x, divisor=None: " + finding["fix"]["summary"].split("`")[1])
    assert np.isfinite(compiled(*args, advised)).all()
