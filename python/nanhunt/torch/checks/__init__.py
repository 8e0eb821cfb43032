"""Checks a step of PyTorch without recording it, for both `watch` and `record`."""
