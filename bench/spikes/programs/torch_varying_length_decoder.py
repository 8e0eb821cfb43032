"""Trains a causal decoder on batches of 4 to 32 tokens a row, with each row's loss summed."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
torch.manual_seed(SEED)
VOCAB, LONGEST, WIDTH, BATCH = 20, 32, 24, 8
transitions = (2 * torch.randn(VOCAB, VOCAB)).softmax(-1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.position = nn.Parameter(0.1 * torch.randn(LONGEST, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.embed(tokens) + self.position[:length]
        q, k, v = self.qkv(self.norm(x)).chunk(3, dim=-1)
        bias = torch.full((length, length), -1e9).triu(1)
        return self.head(x + (q @ k.mT / WIDTH**0.5 + bias).softmax(-1) @ v)


model = Decoder()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, step / 25))


def make_batch():
    tokens = torch.randint(VOCAB, (BATCH, int(torch.randint(4, LONGEST + 1, ()))))
    for place in range(1, tokens.shape[1]):
        tokens[:, place] = torch.multinomial(transitions[tokens[:, place - 1]], 1)[:, 0]
    return tokens


def train_step(tokens):
    logits = model(tokens[:, :-1])
    loss = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="sum") / BATCH
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    return loss


def main():
    for step in range(300):
        loss = train_step(make_batch())
        print(f"step {step} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
