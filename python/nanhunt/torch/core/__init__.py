"""Reads PyTorch's tensors, operators, models and loaders, for the other folders."""
