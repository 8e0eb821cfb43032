"""The comparison by which the fidelity suites judge a replay."""

import pytest

from fidelity_runs import run_python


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
