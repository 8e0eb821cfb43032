"""A float16 model with a hand-written RMS norm."""

import torch
import torch.nn.functional as F
from torch import nn


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        power = x.pow(2).mean(-1, keepdim=True) + 1e-8
        return x * torch.rsqrt(power) * self.weight


torch.manual_seed(0)
model = nn.Sequential(RmsNorm(8), nn.Linear(8, 3)).half()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train_step(frames, labels):
    loss = F.cross_entropy(model(frames).float(), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    frames = torch.randn(6, 8)
    if step == 5:
        frames[1] *= 5e-5  # A very quiet frame.
    return frames.half(), torch.randint(3, (6,))


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
