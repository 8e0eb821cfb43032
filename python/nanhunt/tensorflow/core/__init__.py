"""TensorFlow's tensors and ops, in the form that the other folders use."""
