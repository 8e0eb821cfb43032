"""What the frameworks share to lower an op to primitives. `docs/primitives.md` lists them."""
