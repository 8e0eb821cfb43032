"""Checks a step of JAX without recording it, for both `watch` and `record`."""
