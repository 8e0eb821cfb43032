"""Trains nn.TransformerEncoder to swap the halves of a string, at a constant rate after warm-up."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
SYMBOLS, LENGTH, WIDTH, HEADS, BATCH, STEPS = 12, 8, 32, 2, 32, 360
RATE, WARMUP = 0.12, 100
torch.manual_seed(SEED)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.symbol = nn.Embedding(SYMBOLS, WIDTH)
        self.place = nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(
            WIDTH, HEADS, WIDTH, dropout=0.0, batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(
            layer, 2, norm=nn.LayerNorm(WIDTH), enable_nested_tensor=False
        )
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, symbols):
        return self.head(self.encoder(self.symbol(symbols) + self.place.weight))


model = Tagger()
optimizer = torch.optim.Adam(model.parameters(), RATE, betas=(0.9, 0.95))
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.05, total_iters=WARMUP)


def make_batch():
    symbols = torch.randint(SYMBOLS, (BATCH, LENGTH))
    noisy = torch.rand(BATCH, LENGTH) < 0.1
    swapped = symbols.roll(LENGTH // 2, 1)
    return symbols, torch.where(noisy, torch.randint_like(symbols, SYMBOLS), swapped)


def train_step(symbols, labels):
    loss = F.cross_entropy(model(symbols).flatten(0, 1), labels.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    return loss


def main():
    for step in range(STEPS):
        loss = train_step(*make_batch())
        print(f"step {step} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
