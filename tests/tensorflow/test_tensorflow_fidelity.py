"""A seeded sample of the fidelity suite for TensorFlow."""

import pytest

from fidelity_runs import assert_sample_has_no_silent_difference


@pytest.mark.parametrize("entries", [3, pytest.param(30, marks=pytest.mark.full)])
def test_a_sample_has_no_silent_difference(entries, tmp_path):
    assert_sample_has_no_silent_difference("tensorflow", entries, tmp_path)
