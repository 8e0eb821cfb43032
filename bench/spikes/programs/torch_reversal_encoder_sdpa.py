"""Trains an encoder with fused attention to reverse strings of digits, some of them mislabelled."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
torch.manual_seed(SEED)
DIGITS, LENGTH, WIDTH, HEADS, BATCH, STEPS = 10, 10, 32, 2, 32, 300
PEAK_RATE = 0.25


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        h = self.norm(x)
        q, k, v = (
            project(h).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(q, k, v)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.digit = nn.Embedding(DIGITS, WIDTH)
        self.place = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential(Layer(), Layer())
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, digits):
        return self.head(self.norm(self.layers(self.digit(digits) + self.place.weight)))


model = Encoder()
optimizer = torch.optim.Adam(model.parameters(), PEAK_RATE, betas=(0.9, 0.95))
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 5) / 220))


def make_batch():
    digits = torch.randint(DIGITS, (BATCH, LENGTH))
    mislabelled = torch.rand(BATCH, LENGTH) < 0.1
    return digits, torch.where(mislabelled, torch.randint_like(digits, DIGITS), digits.flip(1))


def train_step(digits, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(digits).flatten(0, 1), labels.flatten())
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
