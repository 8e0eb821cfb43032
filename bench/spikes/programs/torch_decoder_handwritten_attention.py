"""Trains a two-block decoder, with a long warm-up, on tokens that follow the one two back."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
torch.manual_seed(SEED)
VOCAB, LENGTH, WIDTH, HEADS, BATCH, STEPS = 16, 12, 32, 2, 32, 300
PEAK_RATE = 0.25
transitions = (6 * torch.randn(VOCAB, VOCAB)).softmax(-1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.position = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) + self.position))


model = Decoder()
optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, betas=(0.9, 0.95), weight_decay=0.0)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.03, total_iters=200)


def make_batch():
    tokens = torch.randint(VOCAB, (BATCH, LENGTH + 1))
    for place in range(2, LENGTH + 1):
        tokens[:, place] = torch.multinomial(transitions[tokens[:, place - 2]], 1)[:, 0]
    return tokens


def train_step(tokens):
    logits = model(tokens[:, :-1])
    loss = F.cross_entropy(logits[:, 1:].transpose(1, 2), tokens[:, 2:])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    return loss


def main():
    for step in range(STEPS):
        loss = train_step(make_batch())
        print(f"step {step} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
