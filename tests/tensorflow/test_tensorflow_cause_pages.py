"""Each page's cause is named in TensorFlow too, and the page's fix for TensorFlow removes it."""

import pytest

from cause_checks import assert_example_is_diagnosed, assert_fix_cures
from cause_pages import CAUSES, bisect_in, run_source
from tensorflow_cause_examples import EXAMPLES

each_cause = pytest.mark.parametrize("cause", CAUSES)


@each_cause
def test_example(cause, tmp_path):
    assert_example_is_diagnosed(cause, EXAMPLES[cause], tmp_path)


@each_cause
def test_fix(cause, tmp_path):
    assert_fix_cures(cause, EXAMPLES[cause], "TensorFlow", tmp_path)


def test_the_rate_is_no_moment_of_a_parameter_with_one_element(tmp_path):
    source = EXAMPLES["stale-second-moment"].source
    for old, new in {
        "optimizer = ": "bias = keras.Variable([0.0])\noptimizer = ",
        "[weight]": "[weight, bias]",
        "weight) - y": "weight) + bias - y",
    }.items():
        source = source.replace(old, new)
    (finding,) = bisect_in(tmp_path, error=run_source(source, tmp_path)).report["findings"]
    assert finding["cause"] == "stale-second-moment"
    # Adam moves an element by at most 7.3 times its rate, and a settled one by 0.23 times.
    assert 1.8 < finding["details"]["last_update_size"] < 32
