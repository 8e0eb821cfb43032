"""Lowers JAX's primitives to nanhunt's, with XLA's answers to bad input."""

from nanhunt.jax.lowering.lowerer import lower

__all__ = ["lower"]
