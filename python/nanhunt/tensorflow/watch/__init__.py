"""`nanhunt.watch` and `nanhunt record` for TensorFlow."""
