"""Deforms small meshes so that their faces point along target normals."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(corners, target):
    moved = corners * (1 + 0.1 * model(corners.mean(dim=2, keepdim=True)))
    a, b, c = moved.unbind(dim=2)
    normals = torch.linalg.cross(b - a, c - a)
    normals = normals * normals.square().sum(-1, keepdim=True).rsqrt()
    loss = 1 - (normals * target).sum(-1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    corners = torch.randn(4, 10, 3, 3)
    if step == 2:
        corners[1, 6, 1] = corners[1, 6, 0]  # A face with a repeated corner.
    return corners, F.normalize(torch.randn(4, 10, 3), dim=-1)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
