"""How the ranks of one training agree on a failure, and write it. See `docs/distributed.md`."""
