"""PyTorch's side of `nanhunt.watch`."""
