"""The patches, as JAX spells them."""

import pytest

import jax_helpers  # noqa: F401
from small_programs import (
    JAX,
    LARGE,
    NEGATIVE,
    ZERO_ROW,
    Patched,
    assert_patch_is_the_replayed_cure,
    diagnose,
    program,
)

CASES = {
    "where": Patched(
        NEGATIVE, "return jnp.where(h > 0, jnp.sqrt(h), 0.0)", "jnp.sqrt(jnp.where(h > 0, h, 1.0))"
    ),
    "second_branch": Patched(
        LARGE, "return jnp.where(h > 20, h, jnp.exp(h))", "jnp.exp(jnp.where(h > 20, 1.0, h))"
    ),
    "log_of_softmax": Patched(LARGE, "return -jnp.log(jax.nn.softmax(h))", "jax.nn.log_softmax(h"),
    "softplus_by_hand": Patched(LARGE, "return jnp.log1p(jnp.exp(h))", "jax.nn.softplus(h)"),
    "mask": Patched(ZERO_ROW, "return h * jax.nn.softmax(jnp.where(h > 0, h, -jnp.inf))", "-1e9"),
    "count": Patched(ZERO_ROW, "return h.sum(1) / (h > 0).sum(1)", "jnp.maximum("),
    "norm": Patched(ZERO_ROW, "return jnp.linalg.norm(h, axis=1)", "+ 1e-8"),
    "jitter": Patched([[1.0, 1.0], [1.0, 1.0]], "return jnp.linalg.cholesky(h)", "jnp.eye("),
}


@pytest.mark.parametrize("name", CASES)
def test_patch_cures(name, tmp_path):
    rows, body, written = CASES[name]
    assert_patch_is_the_replayed_cure(program(JAX, rows, body), written, tmp_path)


def test_no_patch_widens_what_one_branch_returns(tmp_path):
    body = """
        def grow(half):
            return half * half

        half = h.astype(jnp.float16)
        grown = jax.lax.cond(half.sum() > 0, grow, lambda half: half, half)
        return grown.astype(jnp.float32) / 1e5
    """
    (finding,) = diagnose(program(JAX, [[250.0, 260.0]], body), tmp_path).report["findings"]
    assert (finding["fix"]["verified"], finding["fix"]["patch"]) == (True, None)
