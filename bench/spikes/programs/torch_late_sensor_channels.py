"""Trains a regressor whose second bank of sensors reads zero until it is connected."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
torch.manual_seed(SEED)
BASIC, EXTRA, BATCH, CONNECTED_AT = 8, 192, 64, 220
response = torch.randn(BASIC, 4) / BASIC**0.5


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.basic = nn.Linear(BASIC, 32)
        self.extra = nn.Linear(EXTRA, 32, bias=False)
        self.head = nn.Linear(32, 4)
        nn.init.zeros_(self.extra.weight)

    def forward(self, basic, extra):
        return self.head(F.gelu(self.basic(basic) + self.extra(extra)))


model = Regressor()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.9, 0.999))


def make_batch(step):
    basic, extra = torch.randn(BATCH, BASIC), torch.randn(BATCH, EXTRA)
    if step < CONNECTED_AT:
        extra.zero_()
    return basic, extra, basic @ response + 0.1 * torch.randn(BATCH, 4)


def train_step(basic, extra, target):
    loss = F.mse_loss(model(basic, extra), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def main():
    for step in range(280):
        loss = train_step(*make_batch(step))
        print(f"step {step} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
