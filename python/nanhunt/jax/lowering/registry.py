"""The lowering rules of JAX's primitives."""

from nanhunt.jax.lowering import (
    arithmetic,
    attention,
    fourier,
    indexing,
    linalg,
    pooling,
    products,
    reductions,
    shapes,
    sorting,
    special,
)
from nanhunt.lowering.rules import collect_rules

RULES = collect_rules(
    *(arithmetic, attention, fourier, indexing, linalg, pooling, products),
    *(reductions, shapes, sorting, special),
)
# Element-wise rules. They get a constant as a scalar, and their results are broadcast afterwards.
BROADCASTING = frozenset({*arithmetic.rules, *special.rules})
