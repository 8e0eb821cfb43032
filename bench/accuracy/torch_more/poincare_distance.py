"""Embeds items in the Poincare ball, at given distances from its centre."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rotation = nn.Linear(4, 4, bias=False)
nn.init.orthogonal_(rotation.weight)
scale = nn.Parameter(torch.ones(()))
optimizer = torch.optim.Adam([*rotation.parameters(), scale], lr=1e-3)


def train_step(points, depth):
    radius = torch.linalg.vector_norm(rotation(points), dim=1)
    distance = 2 * scale * torch.atanh(radius)
    loss = (distance - depth).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    points = F.normalize(torch.randn(8, 4)) * (0.1 + 0.7 * torch.rand(8, 1))
    if step == 4:
        points[5] = torch.tensor([0.9, 0.6, 0.1, 0.2])  # Never projected into the ball.
    return points, torch.rand(8) * 2


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
