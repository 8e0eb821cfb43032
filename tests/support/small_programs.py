"""Records a loss as a user's file in each framework, applies its patch, and runs it again."""

import re
import subprocess
import textwrap
from typing import NamedTuple

import pytest

from cause_pages import bisect_in, run_source
from helpers import replay

PYTORCH = """\
import torch
import torch.nn.functional as F

import nanhunt


def loss_of(h):
{body}


x = torch.tensor({rows})
weight = torch.nn.Parameter(torch.ones(x.shape[1]))
with nanhunt.record("trace.h5", framework="pytorch") as trace:
    trace.input("x", x)
    loss_of(x * weight).sum().backward()
"""
TENSORFLOW = """\
import tensorflow as tf

import nanhunt


def loss_of(h):
{body}


x = tf.constant({rows})
weight = tf.Variable(tf.ones(x.shape[1]))
with nanhunt.record("trace.h5", framework="tensorflow") as trace:
    trace.input("x", x)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(loss_of(x * weight))
    tape.gradient(loss, weight)
"""
JAX = """\
import jax
import jax.numpy as jnp

import nanhunt


def loss_of(h):
{body}


x = jnp.array({rows})
weight = jnp.ones(x.shape[1])
step = jax.jit(jax.value_and_grad(lambda weight, x: loss_of(x * weight).sum()))
with nanhunt.record("trace.h5", framework="jax") as trace:
    trace.input("x", x)
    step(weight, x)
"""
ZERO_ROW = [[1.0, 2.0, 3.0], [0.0, 0.0, 0.0]]
NEGATIVE = [[1.0, 2.0, 3.0], [4.0, -1.0, 2.0]]
LARGE = [[1.0, 2.0, 3.0], [0.0, 120.0, 1.0]]


class Patched(NamedTuple):
    rows: list
    body: str
    # A part of the file once it is patched.
    written: str


def program(template, rows, body):
    return template.format(rows=rows, body=textwrap.indent(textwrap.dedent(body).strip(), "    "))


def diagnose(source, folder):
    return bisect_in(folder, "trace.h5", error=run_source(source, folder))


def printed_patch(folder):
    command = ["nanhunt", "bisect", "trace.h5", "--format", "patch"]
    return subprocess.run(command, cwd=folder, capture_output=True, timeout=120).stdout


def assert_patch_is_the_replayed_cure(source, written, folder):
    fix = diagnose(source, folder).report["findings"][0]["fix"]
    assert fix["verified"] is True, fix
    patch = printed_patch(folder)
    assert patch.decode() == fix["patch"], fix
    loss_before = replay(folder / "trace.h5").outputs["loss"]

    subprocess.run(["git", "apply"], input=patch, cwd=folder, check=True)
    patched = (folder / "example.py").read_bytes().decode()
    assert written in patched
    again = folder / "patched"
    again.mkdir()
    outcome = diagnose(patched, again)
    assert (outcome.error, outcome.report["verdict"]) == (None, "clean"), outcome.text
    if "other findings" not in fix["effect"]:
        promised = re.search(r"with loss ([-+.e\d]+)", fix["effect"])
        loss = replay(again / "trace.h5").outputs["loss"]
        assert loss == pytest.approx(float(promised[1]) if promised else loss_before, rel=1e-3)
