"""Robust regression with a hand-written log-cosh loss."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class LogCosh(torch.autograd.Function):
    @staticmethod
    def forward(error):
        return error.abs() + F.softplus(-2 * error.abs()) - math.log(2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        (error,) = ctx.saved_tensors
        return grad * error.sinh() / error.cosh()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(features, target):
    loss = LogCosh.apply(model(features) - target).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    target = torch.randn(10, 2) * 3
    if step == 5:
        target[7, 1] = 250  # The outlier that a robust loss is for.
    return torch.randn(10, 7), target


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
