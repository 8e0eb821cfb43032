"""From JAX's primitives to those of `docs/primitives.md`, with XLA's answers to bad input."""

from nanhunt.jax.lowering import (
    arithmetic,
    attention,
    axes,
    indexing,
    linalg,
    moves,
    products,
    special,
)
from nanhunt.jax.lowering.table import lower

__all__ = [
    "arithmetic",
    "attention",
    "axes",
    "indexing",
    "linalg",
    "lower",
    "moves",
    "products",
    "special",
]
