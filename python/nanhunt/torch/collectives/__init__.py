"""The operators and process groups of `torch.distributed`."""
