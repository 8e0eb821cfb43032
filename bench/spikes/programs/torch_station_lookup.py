"""Trains an attention layer to look up one weather station's reading among several."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
STATIONS, LISTED, CHANNELS, WIDTH, BATCH, STEPS = 12, 6, 3, 32, 40, 300
torch.manual_seed(SEED)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.station = nn.Embedding(STATIONS, WIDTH)
        self.value = nn.Linear(CHANNELS, WIDTH)
        self.head = nn.Linear(WIDTH, CHANNELS)

    def forward(self, wanted, stations, readings):
        scores = torch.einsum("bd,bsd->bs", self.station(wanted), self.station(stations))
        mixed = torch.einsum("bs,bsd->bd", scores.softmax(-1), self.value(readings))
        return self.head(mixed)


model = Lookup()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)


def make_batch(step):
    stations = torch.rand(BATCH, STATIONS).argsort(1)[:, :LISTED]
    readings = torch.randn(BATCH, LISTED, CHANNELS)
    rows, place = torch.arange(BATCH), torch.randint(LISTED, (BATCH,))
    target = readings[rows, place] + 0.3 * torch.randn(BATCH, CHANNELS)
    if step == 204:
        readings[[0, 17, 18, 33], :, 1] = -99.0
    return stations[rows, place], stations, readings, target


def train_step(wanted, stations, readings, target):
    loss = F.smooth_l1_loss(model(wanted, stations, readings), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def main():
    for step in range(STEPS):
        loss = train_step(*make_batch(step))
        print(f"step {step} loss {loss:.5f}")


if __name__ == "__main__":
    main()
