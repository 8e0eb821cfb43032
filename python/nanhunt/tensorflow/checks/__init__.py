"""Checks a step of TensorFlow without recording it, for both `watch` and `record`."""
