"""Logs a step of TensorFlow, and writes it as a trace."""
