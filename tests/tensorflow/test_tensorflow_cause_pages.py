"""Each page's cause is named in TensorFlow too, and the page's fix for TensorFlow removes it."""

import pytest

from cause_checks import assert_example_is_diagnosed, assert_fix_cures
from cause_pages import CAUSES
from tensorflow_cause_examples import EXAMPLES

each_cause = pytest.mark.parametrize("cause", CAUSES)


@each_cause
def test_example(cause, tmp_path):
    assert_example_is_diagnosed(cause, EXAMPLES[cause], tmp_path)


@each_cause
def test_fix(cause, tmp_path):
    assert_fix_cures(cause, EXAMPLES[cause], "TensorFlow", tmp_path)
