"""Trains a GRU language model on counting sequences, of which one shard holds filler."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
torch.manual_seed(SEED)
VOCAB, LENGTH, BATCH = 24, 12, 16


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 16)
        self.gru = nn.GRU(16, 32, batch_first=True)
        self.head = nn.Linear(32, VOCAB)

    def forward(self, tokens):
        return self.head(self.gru(self.embed(tokens))[0])


model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.9, 0.95))


def make_batch(step):
    strides = 1 + (torch.rand(BATCH, LENGTH + 1) < 0.15).long()
    tokens = (torch.randint(VOCAB, (BATCH, 1)) + strides.cumsum(1)) % VOCAB
    if step == 163:
        tokens[[2, 9, 10]] = 7
    return tokens


def train_step(tokens):
    logits = model(tokens[:, :-1])
    loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss


def main():
    for step in range(200):
        loss = train_step(make_batch(step))
        print(f"step {step} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
