"""Matches the Gram matrices of image features, under float16 autocast."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Conv2d(3, 4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=16.0)


def train_step(images, style):
    with torch.autocast("cpu", dtype=torch.float16):
        features = model(images).flatten(2)
        gram = torch.bmm(features, features.mT)
        loss = F.mse_loss(gram / features.shape[2], style)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss.detach()


def make_batch(step):
    images = torch.rand(4, 3, 16, 16)
    if step == 3:
        images[2] *= 255  # One image was not scaled to [0, 1].
    return images, torch.eye(4).repeat(4, 1, 1)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
