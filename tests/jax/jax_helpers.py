"""Sets JAX up for the tests, so import it before the first computation."""

import os

# Nearly all the time of these tests goes into compiling.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
)
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import numpy as np

import nanhunt


def record_call(path, function, *args):
    with nanhunt.record(path, framework="jax"):
        return function(*args)


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def flat(root, tree):
    """The leaves as a trace names them."""
    leaves = jax.tree.leaves_with_path(tree)
    names = (jax.tree_util.keystr(keys, simple=True, separator=".") for keys, _ in leaves)
    return {
        f"{root}.{name}".removesuffix(".").removesuffix(".value"): np.asarray(leaf)
        for name, (_, leaf) in zip(names, leaves, strict=True)
    }
