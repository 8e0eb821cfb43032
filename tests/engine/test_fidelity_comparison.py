"""The comparison and the waivers by which the fidelity suites judge a replay."""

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


WAIVED = {"dtype": "float32", "result": "result0", "got": "[2, 1, 1]", "inputs": "[nan, 1, 2]"}


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"dtype": "float16"},
        {"result": "result1"},
        {"got": "[2, 2, 2]"},
        {"got": "[0, 1, 1]"},
        {"got": "[inf, 1, 1]"},
        {"inputs": "[inf, 1, 2]"},
    ],
    ids=["as waived", "type", "result", "more elements", "smaller", "class", "no NaN"],
)
def test_a_waiver_covers_only_what_its_reason_explains(change):
    program = (
        "from numpy import array, inf, nan, ones; from compare import compare; "
        "from waivers import WAIVERS; "
        "found = compare(array({got}, float), ones(3), 1e-4); "
        "waivers = [x for x in WAIVERS['tensorflow'] if x.is_for('pool3d')]; "
        "print(any(x.covers('{dtype}', '{result}', found, array({inputs})) for x in waivers))"
    )
    done = run_python("-c", program.format(**WAIVED | change))
    assert done.stdout.strip() == str(not change), done.stderr
