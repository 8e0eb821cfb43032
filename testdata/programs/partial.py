"""The log of a negative number in row 2, behind a weight that is beyond the trace's limit."""

import torch

import nanhunt


def main(path):
    torch.manual_seed(0)
    model = torch.nn.Linear(300, 300, bias=False)
    torch.nn.init.uniform_(model.weight, 0.1, 0.2)
    batch = torch.rand(4, 300)
    batch[2] *= -1
    with nanhunt.record(path, max_trace_bytes=100_000) as trace:
        trace.input("batch", batch)
        model(batch).log().mean().backward()
