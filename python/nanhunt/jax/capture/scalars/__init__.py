"""Finds a step's loss, learning rate and gradient norm by the data flow, for the history."""
