"""Image retrieval with generalised-mean pooling and a learned exponent."""

import torch
import torch.nn.functional as F
from torch import nn


class GeM(nn.Module):
    def __init__(self):
        super().__init__()
        self.exponent = nn.Parameter(torch.tensor(2.5))

    def forward(self, maps):
        powered = maps.pow(self.exponent)
        return powered.mean(dim=(2, 3)).pow(1 / self.exponent)


torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.GELU(), GeM(), nn.Linear(6, 5))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train_step(images, places):
    loss = F.cross_entropy(model(images), places)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    return torch.randn(3, 3, 8, 8), torch.randint(5, (3,))


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
