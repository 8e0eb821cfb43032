"""Logs a step of JAX, and writes it as a trace."""
