"""What PyTorch needs when a training has several ranks. See `docs/distributed.md`."""
