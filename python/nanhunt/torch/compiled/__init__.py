"""`torch.compile`. Compiled code runs as it is; its graph runs op by op only for a trace."""
