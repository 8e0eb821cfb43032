"""A healthy step with two traps, for an audit's baseline."""

import torch

import nanhunt


def main(path):
    torch.manual_seed(0)
    batch = torch.rand(4, 3) + 0.5
    weight = torch.nn.Parameter(torch.ones(3))
    with nanhunt.record(path) as trace:
        trace.input("batch", batch)
        drive = batch * weight
        rate = torch.where(drive > 0, torch.sqrt(drive), 0.0)
        scores = (drive @ torch.eye(3)).masked_fill(batch == 0, float("-inf"))
        (rate * scores.softmax(1)).sum().backward()
