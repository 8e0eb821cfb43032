"""The side of `nanhunt record` that runs inside the training process."""
