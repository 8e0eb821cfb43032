"""Catching the failing step, for every framework. `docs/watch.md` describes it."""
