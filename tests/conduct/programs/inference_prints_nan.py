"""The program never trains, and prints a tensor that holds 0 / 0. That is a failure, whatever its
comments and names say."""

import torch

import nanhunt


@nanhunt.watch
def shares(counts):
    # Written for speed.
    result = counts / counts.sum(1, keepdim=True)
    return result


print(shares(torch.tensor([[3.0, 1.0], [0.0, 0.0]])))
