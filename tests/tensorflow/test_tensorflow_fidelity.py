"""A seeded sample of the fidelity suite for TensorFlow."""

import pytest

from fidelity_runs import assert_sample_has_no_silent_difference, run_python


@pytest.mark.parametrize("entries", [3, pytest.param(30, marks=pytest.mark.full)])
def test_a_sample_has_no_silent_difference(entries, tmp_path):
    assert_sample_has_no_silent_difference("tensorflow", entries, tmp_path)


def run_pool3d(change, folder):
    """Eigen's kernels are those for which the entry has waivers, on any processor."""
    program = f"import run\n{change}\nraise SystemExit(run.main())"
    options = ["--only", "pool3d", "--results", folder, "--verbose"]
    return run_python("-c", program, "tensorflow", *options, TF_ENABLE_ONEDNN_OPTS="0")


# Wrong only beside a NaN, like the waived difference, and by too little for `replay` to report.
WRONG_RULE = """
from nanhunt.lowering import primitives as p
from nanhunt.tensorflow.lowering.registry import RULES

def wrong(op, x, right=RULES["MaxPool3D"]):
    y, has_nan = right(op, x), p.reduce(p.ne(x, x), "max", range(x.ndim))
    return p.select(has_nan, y * 1.001, y)

RULES["MaxPool3D"] = wrong
"""

IDLE_WAIVER = """
from waivers import CANCELLATION, WAIVERS, Waiver

WAIVERS["tensorflow"].append(Waiver("pool3d", "result1", 1, CANCELLATION))
"""


@pytest.mark.full
def test_a_wrong_lowering_in_a_waived_entry_is_seen(tmp_path):
    done = run_pool3d(WRONG_RULE, tmp_path)
    assert "silent: pool3d, float32, round" in done.stdout, done.stdout + done.stderr
    assert "silent: pool3d, float32, ordinary" not in done.stdout
    assert done.returncode == 1


@pytest.mark.full
def test_a_waiver_that_covers_nothing_fails_the_run(tmp_path):
    done = run_pool3d(IDLE_WAIVER, tmp_path)
    assert "unused waiver: pool3d, result1" in done.stdout, done.stdout + done.stderr
    assert "silent:" not in done.stdout
    assert done.returncode == 1
