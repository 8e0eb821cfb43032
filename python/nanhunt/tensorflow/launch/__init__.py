"""TensorFlow's side of `nanhunt record`."""
