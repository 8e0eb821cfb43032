"""The policy of `nanhunt.watch`, which all frameworks share. `docs/watch.md` describes it."""
