"""A seeded sample of JAX's own op tests."""

import pytest

from fidelity_runs import assert_sample_has_no_silent_difference


@pytest.mark.full
def test_a_sample_has_no_silent_difference(tmp_path):
    assert_sample_has_no_silent_difference("jax", 30, tmp_path)
