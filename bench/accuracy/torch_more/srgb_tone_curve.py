"""Learns a colour correction, with the loss taken after the sRGB curve."""

import torch
import torch.nn.functional as F
from torch import nn


def to_srgb(linear):
    bright = 1.055 * linear ** (1 / 2.4) - 0.055
    return torch.where(linear <= 0.0031308, 12.92 * linear, bright)


torch.manual_seed(0)
gain = nn.Conv2d(3, 3, 1, groups=3, bias=False)
nn.init.ones_(gain.weight)
optimizer = torch.optim.RMSprop(gain.parameters(), lr=1e-3)


def train_step(raw, photo):
    loss = F.l1_loss(to_srgb(gain(raw)), photo)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    raw = torch.rand(6, 3, 8, 8) * 0.9 + 0.05
    if step == 4:
        raw[2, :, :2] = 0  # The lens hood shades the top of this frame.
    return raw, torch.rand(6, 3, 8, 8)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
