"""JAX's side of `nanhunt.watch`."""
