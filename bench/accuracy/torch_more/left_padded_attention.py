"""Causal self-attention on left-padded sequences, through nn.MultiheadAttention."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
attention = nn.MultiheadAttention(8, 2, batch_first=True)
optimizer = torch.optim.Adam(attention.parameters(), lr=1e-3)
future = torch.ones(5, 5, dtype=torch.bool).triu(1)


def train_step(tokens, padding):
    masks = {"attn_mask": future, "key_padding_mask": padding}
    mixed, _ = attention(tokens, tokens, tokens, **masks)
    loss = F.mse_loss(mixed[:, :-1], tokens[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    padding = torch.zeros(4, 5, dtype=torch.bool)
    if step == 2:
        padding[3, :2] = True
    return torch.randn(4, 5, 8), padding


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
