"""A seeded sample of the frameworks' own op tests. `make fidelity` runs them all."""

import subprocess
import sys
from pathlib import Path

import pytest

FIDELITY = Path(__file__).parents[2] / "bench" / "fidelity"

WITH_A_WRONG_RULE = """
import run
from nanhunt.torch.lowering.table import RULES
from nanhunt.trace import primitives as p

RULES["relu"] = lambda op, x: {formula}
raise SystemExit(run.main())
"""


def run_python(*words):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=FIDELITY, capture_output=True, text=True)


@pytest.mark.parametrize("suite", ["torch", "jax", "tensorflow"])
def test_a_sample_has_no_silent_difference(suite, tmp_path):
    done = run_python("run.py", suite, "--entries", 30, "--samples", 4, "--results", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    page = tmp_path / "coverage.md"
    assert run_python("page.py", "--results", tmp_path, "--output", page).returncode == 0
    assert " of 30 entries" in page.read_text()


@pytest.mark.parametrize(
    ("formula", "outcome"),
    [("p.maximum(x, 0) * 1.001", "silent"), ("p.select(x > 0, x, 0)", "not reproduced")],
    ids=["other values", "loses NaN"],
)
def test_a_wrong_lowering_is_seen(formula, outcome, tmp_path):
    options = ["--only", "nn.functional.relu", "--results", tmp_path, "--verbose"]
    done = run_python("-c", WITH_A_WRONG_RULE.format(formula=formula), "torch", *options)
    assert f"{outcome}: nn.functional.relu, float32" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 1 or outcome != "silent"


@pytest.mark.parametrize(
    ("got", "kind"), [("[-inf, nan, 1]", "non-finite"), ("[-inf, 1, nan]", "class")]
)
def test_a_swap_of_nan_and_inf_is_told_from_a_lost_finite_value(got, kind):
    program = (
        "from numpy import array, inf, nan; from compare import compare; "
        f"print(compare(array({got}), array([nan, -inf, 1]), 1e-4).kind)"
    )
    done = run_python("-c", program)
    assert done.stdout.strip() == kind, done.stderr
