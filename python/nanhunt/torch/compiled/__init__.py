"""`torch.compile`: it runs natively, and its graph runs op by op only if the step is written."""
