"""Logs the calls that a running program makes to XLA, with their arrays."""
