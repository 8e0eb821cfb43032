"""Logs a step of PyTorch, and writes it as a trace."""
