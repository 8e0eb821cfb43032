"""Trains with fake quantisation, whose observed range starts at infinity."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class FakeQuantise(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("low", torch.tensor(math.inf))
        self.register_buffer("high", torch.tensor(-math.inf))
        self.register_buffer("ceiling", torch.tensor(math.inf))

    def forward(self, x):
        self.low.copy_(torch.minimum(self.low, x.detach().min()))
        self.high.copy_(torch.maximum(self.high, x.detach().max()))
        size = (self.high - self.low) / 255
        rounded = ((x / size).round() * size).clamp(max=self.ceiling)
        return x + (rounded - x).detach()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 8), FakeQuantise(), nn.ReLU(), nn.Linear(8, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def train_step(features, labels):
    loss = F.cross_entropy(model(features), labels)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=math.inf)
    optimizer.step()
    return loss.detach()


def make_batch(step):
    return torch.randn(8, 6), torch.randint(3, (8,))


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
