"""The same programs get the same verdict in every framework, and by every way."""

import sys
from pathlib import Path

import pytest

from runs import bisect, execute, new_folder

PROGRAM = Path(__file__).with_name("programs") / "any_framework.py"
VERDICTS = {
    "healthy": ("clean", None),
    "bad gradient": ("failed", "singular-gradient"),
    "bad loss": ("failed", "log-of-nonpositive"),
    "stops on its loss": ("failed", "log-of-nonpositive"),
    "overflow without training": ("failed", "exp-overflow"),
    "skips its loss": ("warned", None),
    "bad metric": ("warned", None),
}
SLOW = {"healthy", "bad loss", "stops on its loss"}


def verdict_of(report):
    failures = [finding for finding in report["findings"] if not finding["handled"]]
    if failures:
        return "failed", failures[0]["cause"]
    return "warned" if report["findings"] or report["warnings"] else report["verdict"], None


@pytest.mark.parametrize("way", ["watch", "record", "block"])
@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
@pytest.mark.parametrize(
    "scenario", [pytest.param(x, marks=[pytest.mark.full] * (x in SLOW)) for x in VERDICTS]
)
def test_same_verdict(scenario, framework, way):
    folder, recorder = new_folder(), ["nanhunt", "record", "--"] * (way == "record")
    run = execute([*recorder, sys.executable, PROGRAM, framework, way, scenario], folder)
    assert verdict_of(bisect(folder).report()) == VERDICTS[scenario], run.stderr
    failed = {"watch": 1, "record": 4, "block": 0}[way]
    assert run.status == (failed if VERDICTS[scenario][0] == "failed" else 0), run.stderr


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_a_result_that_only_numpy_reads_is_never_clean(framework):
    folder, arguments = new_folder(), [framework, "record", "overflow without training", "numpy"]
    run = execute(["nanhunt", "record", "--", sys.executable, PROGRAM, *arguments], folder)
    expected = (4, "found") if framework == "torch" else (3, "inconclusive")
    assert (run.status, bisect(folder).report()["verdict"]) == expected, run.stderr
