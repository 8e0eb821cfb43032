"""Aligns scaled point sets to their targets by the SVD of their covariance."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(context, points, target):
    scaled = points * model(context).exp()[:, None]
    u, _, vh = torch.linalg.svd(scaled.mT @ target)
    loss = F.mse_loss(scaled @ u @ vh, target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    points, target = torch.randn(5, 4, 2), torch.randn(5, 4, 2)
    if step == 4:
        points[1] = target[1] = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    return torch.randn(5, 4), points, target


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
