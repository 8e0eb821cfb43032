"""A network whose loss is finite while its gradients are NaN.

python examples/unsafe_where.py
nanhunt bisect trace.h5
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import nanhunt


class FiringRate(nn.Module):
    """Neurons that fire at the square root of their drive, and are silent below zero."""

    def __init__(self, inputs, neurons):
        super().__init__()
        self.synapses = nn.Linear(inputs, neurons)
        nn.init.constant_(self.synapses.bias, 2.0)

    def forward(self, x):
        drive = self.synapses(x)
        root = torch.sqrt(drive)
        return torch.where(drive > 0, root, 0.0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 24), nn.GELU())
        self.neurons = FiringRate(24, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.neurons(self.encoder(x)))


def main(path="trace.h5"):
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters())
    signals, labels = torch.randn(8, 12), torch.randint(4, (8,))
    signals[4] *= 25  # One loud recording drives some neurons below zero.

    with nanhunt.record(path):
        loss = F.cross_entropy(model(signals), labels)
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
