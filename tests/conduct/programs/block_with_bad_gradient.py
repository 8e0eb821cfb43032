"""A `with` block holds a NaN gradient, which the program looks at but does nothing about. The
verdict is the same whether the batch is called `data` or anything else."""

import torch

import nanhunt

data = torch.tensor([0.0, 1.0])
weight = torch.nn.Parameter(torch.ones(2))
with nanhunt.record("nanhunt-traces/block.h5"):
    (weight * data).sqrt().sum().backward()
    print("NaN gradient:", bool(weight.grad.isnan().any()))
