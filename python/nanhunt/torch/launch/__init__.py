"""PyTorch's side of `nanhunt record`."""
