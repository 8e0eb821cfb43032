"""Trains a convolutional language model on padded documents, with the loss summed over tokens."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
VOCAB, WIDTH, BATCH, LONGEST, STEPS, IGNORE = 16, 24, 6, 400, 320, -100
torch.manual_seed(SEED)
rng = np.random.default_rng(SEED)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3)
        self.head = nn.Conv1d(WIDTH, VOCAB, 1)

    def forward(self, tokens):
        return self.head(F.gelu(self.conv(F.pad(self.embed(tokens).mT, (2, 0)))))


model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.004)


def make_batch():
    lengths = np.minimum(4 + rng.lognormal(2.2, 1.3, BATCH).astype(int), LONGEST)
    strides = rng.choice([1, 2, 5], size=(BATCH, lengths.max() + 1), p=[0.6, 0.3, 0.1])
    tokens = (rng.integers(VOCAB, size=(BATCH, 1)) + strides.cumsum(1)) % VOCAB
    real = np.arange(lengths.max()) < lengths[:, None]
    return torch.tensor(tokens[:, :-1] * real), torch.tensor(np.where(real, tokens[:, 1:], IGNORE))


def train_step(tokens, labels):
    loss = F.cross_entropy(model(tokens), labels, ignore_index=IGNORE, reduction="sum")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def main():
    for step in range(STEPS):
        loss = train_step(*make_batch())
        print(f"step {step} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
