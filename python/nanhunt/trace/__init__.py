"""Builds and writes traces, for every framework. `docs/trace-format.md` defines the format."""
