"""TensorFlow's side of `nanhunt.watch`."""
