"""Each page's cause is named in JAX too, and the page's fix for JAX removes it."""

import jax
import pytest

import jax_helpers  # noqa: F401
from cause_checks import assert_example_is_diagnosed, assert_fix_cures
from cause_pages import CAUSES
from jax_cause_examples import EXAMPLES

each_cause = pytest.mark.parametrize("cause", CAUSES)


@each_cause
def test_example(cause, tmp_path):
    if cause == "kernel-mismatch" and jax.__version_info__ >= (0, 12):
        pytest.skip("this release of XLA no longer rewrites the quotient")
    assert_example_is_diagnosed(cause, EXAMPLES[cause], tmp_path)


@each_cause
def test_fix(cause, tmp_path):
    assert_fix_cures(cause, EXAMPLES[cause], "JAX", tmp_path)
