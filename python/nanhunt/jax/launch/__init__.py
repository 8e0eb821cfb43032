"""JAX's side of `nanhunt record`."""
