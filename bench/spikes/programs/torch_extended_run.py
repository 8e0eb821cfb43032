"""Trains one attention layer to swap neighbouring symbols, with a warm-up and a linear decay."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
SYMBOLS, LENGTH, WIDTH, BATCH, STEPS = 10, 8, 32, 32, 310
WARMUP, DECAY_END = 10, 220
torch.manual_seed(SEED)


class Swapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.symbol = nn.Embedding(SYMBOLS, WIDTH)
        self.place = nn.Embedding(LENGTH, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, symbols):
        x = self.symbol(symbols) + self.place.weight
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return self.head(self.norm(x + F.scaled_dot_product_attention(q, k, v, scale=0.5)))


def rate_factor(step):
    return min((step + 1) / WARMUP, (DECAY_END - step) / (DECAY_END - WARMUP))


model = Swapper()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)


def make_batch():
    symbols = torch.randint(SYMBOLS, (BATCH, LENGTH))
    swapped = symbols[:, torch.arange(LENGTH) ^ 1]
    noisy = torch.rand(BATCH, LENGTH) < 0.05
    return symbols, torch.where(noisy, torch.randint_like(symbols, SYMBOLS), swapped)


def train_step(symbols, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(symbols).transpose(1, 2), labels)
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
