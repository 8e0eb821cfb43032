"""JAX's test harnesses for its primitives. An entry is one harness, named `group/harness`."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

# Nearly all the time goes into compiling.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import numpy as np
from jax._src.internal_test_util import test_harnesses

from special_values import FLOAT_TYPES, Injector
from suite import Batch, Case, choose, seed_of

VERSION = jax.__version__
KERNELS = "XLA"
REQUIRED_OPS = frozenset()
SPECIAL_ROUNDS = 2


@cache
def _harnesses() -> dict[str, Any]:
    usable = (harness for harness in test_harnesses.all_harnesses if harness.filter("cpu"))
    return {f"{harness.group_name}/{harness.name}": harness for harness in usable}


def entries(samples: int) -> list[str]:
    groups = defaultdict(list)
    for name, harness in sorted(_harnesses().items()):
        groups[harness.group_name].append(name)
    return [
        name for group, names in groups.items() for name in choose(names, samples, seed_of(group))
    ]


def to_array(tensor: Any) -> np.ndarray:
    array = np.asarray(tensor)
    is_unknown_to_numpy = "float" in array.dtype.name and array.dtype.kind != "f"
    return array.astype(np.float32) if is_unknown_to_numpy else array


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _named(results: Any) -> dict[str, Any]:
    """Without PRNG keys, which a trace leaves out."""
    leaves = [leaf for leaf in jax.tree.leaves(results) if not _is_key(leaf)]
    return {f"result{number}": leaf for number, leaf in enumerate(leaves)}


def _is_float(argument: Any) -> bool:
    return hasattr(argument, "dtype") and argument.dtype.name in FLOAT_TYPES


def _widened(argument: Any) -> Any:
    if getattr(argument, "dtype", None) == np.complex64:
        return np.asarray(argument, "complex128")
    return np.asarray(argument, "float64") if _is_float(argument) else argument


def _case(label: str, function: Any, arguments: list[Any]) -> Case:
    def compute_precisely() -> dict[str, Any]:
        with jax.enable_x64(True):
            return _named(function(*jax.tree.map(_widened, arguments)))

    return Case(label, lambda: arguments, lambda given: _named(function(*given)), compute_precisely)


def _spoiled(arguments: list[Any], injector: Injector) -> list[Any]:
    return jax.tree.map(lambda x: injector.spoiled(x) if _is_float(x) else x, arguments)


def _specified_part(harness: Any) -> Any:
    if harness.group_name == "cholesky":
        # The primitive leaves anything in the upper triangle, and `lax.linalg.cholesky` clears it.
        return lambda *arguments: jax.numpy.tril(harness.dyn_fun(*arguments))
    return harness.dyn_fun


def batches(entry: str, samples: int) -> Iterator[Batch]:
    warnings.simplefilter("ignore")
    harness, seed = _harnesses()[entry], seed_of(entry)
    arguments = list(harness.dyn_args_maker(np.random.RandomState(seed)))
    function = jax.jit(_specified_part(harness))
    dtype = np.dtype(harness.dtype).name
    yield Batch(dtype, False, [_case("ordinary", function, arguments)])
    if any(_is_float(leaf) and leaf.size for leaf in jax.tree.leaves(arguments)):
        for number in range(SPECIAL_ROUNDS):
            spoiled = _spoiled(arguments, Injector(number, seed))
            yield Batch(dtype, True, [_case(f"round {number}", function, spoiled)])
