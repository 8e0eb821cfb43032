"""A mixture of experts whose router keeps its two best logits."""

import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
router, experts = nn.Linear(6, 4), nn.Linear(6, 4 * 3)
optimizer = torch.optim.AdamW([*router.parameters(), *experts.parameters()], lr=1e-2)


def train_step(tokens, labels):
    logits = router(tokens)
    best, chosen = logits.topk(2, dim=1)
    gates = torch.full_like(logits, -math.inf).scatter(1, chosen, best).softmax(1)
    mixed = (gates[..., None] * experts(tokens).view(-1, 4, 3)).sum(1)
    loss = F.cross_entropy(mixed, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    return torch.randn(10, 6), torch.randint(3, (10,))


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
