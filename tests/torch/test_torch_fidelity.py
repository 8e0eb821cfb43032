"""A seeded sample of PyTorch's own op tests."""

import pytest

from fidelity_runs import assert_sample_has_no_silent_difference, run_python

pytestmark = pytest.mark.full

WITH_A_WRONG_RULE = """
import run
from nanhunt.torch.lowering.registry import RULES
from nanhunt.lowering import primitives as p

RULES["relu"] = lambda op, x: {formula}
raise SystemExit(run.main())
"""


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


def test_a_sample_has_no_silent_difference(tmp_path):
    assert_sample_has_no_silent_difference("torch", 30, tmp_path)
