"""Runs for the tests of the history. Made-up numbers go through the real policy into a log."""

import math
import random

import numpy as np
import pytest

import nanhunt
from helpers import run_json
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.policy import CheckedStep, Policy
from nanhunt.step.rule import Reading
from schema_checks import assert_valid

NAMES = [f"layers.{layer}.{kind}" for layer in range(3) for kind in ("weight", "bias")]


def start(folder, name="train_step", **options):
    return Policy(WatchOptions(path=folder, **options), "pytorch", name)


def judge(policy, step, loss=1.0, **facts):
    faults = [] if math.isfinite(loss) else [{"kind": "loss", "name": "loss"}]
    reading = Reading(faults, **{"trains": True, "updates": True, "loss": loss, **facts})
    return policy.judge(CheckedStep(step, reading, lambda failure: None))


def simulate(folder, steps, change=lambda step, facts: None, seed=0, names=NAMES, **options):
    """A noisy, healthy training under a warm-up, whose biases start from 0.

    `change` may alter the facts of each step.
    """
    policy, noise = start(folder, **options), random.Random(seed)
    for step in steps:
        warm = min(step / 100, 1)
        facts = {
            "loss": noise.uniform(0.95, 1.05),
            "learning_rate": 0.01 * warm,
            "parameter_norms": {x: 0.01 * step * warm if "bias" in x else 5.0 for x in names},
            "gradient_norms": {x: noise.lognormvariate(0, 0.3) for x in names},
        }
        change(step, facts)
        facts["gradient_norm"] = math.hypot(*facts["gradient_norms"].values()) or None
        judge(policy, step, **facts)
    return policy


def history(*paths):
    """The first run of the JSON report."""
    report = run_json("history", *paths)
    assert_valid(report, "report", "history")
    return report["runs"][0]


def points(curve):
    return list(zip(curve["steps"], curve["values"], strict=True))


def run_until_unstable(step, folder, name, state=None):
    """For a real training at a rate of 0.1, with a penalty of `strength` times the squares of the
    parameter `name`. From step 60 each update overshoots, and doubles it.
    """
    watched = nanhunt.watch(step, path=folder)
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        for number in range(200):
            strength = np.array(15 * (number >= 60), np.float32)
            if state is None:
                watched(strength)
            else:
                state, _ = watched(state, strength)
    run = history(folder)
    assert {event["kind"] for event in run["events"]} == {"spike", "failure"}
    first = run["events"][-1]["moves"][0]
    assert first["after"] <= 61 and first["step"] >= 60 and name in run["moved_first"]
    for move in (move for event in run["events"] for move in event["moves"]):
        assert [x["name"] for x in move["parameters"]] == [run["moved_first"]]
    assert caught.value.report["history"]["moved_first"] == run["moved_first"]
