"""Predicts depth from an image, supervised where the lidar had a return."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ELU(), nn.Conv2d(8, 1, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


def train_step(image, depth):
    valid = (depth > 0).float()
    residual = model(image) - depth.log()
    kept = residual.abs() * valid
    loss = kept.sum() / valid.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    depth = torch.rand(4, 1, 8, 8) * 40 + 2
    if step == 5:
        depth[3, 0, :3] = 0  # Sky.
    return torch.rand(4, 3, 8, 8), depth


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
