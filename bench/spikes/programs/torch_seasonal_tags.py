"""Trains a model of demand from an item's features and the sum of its tags' embeddings."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
FEATURES, TAGS, EVERYDAY_TAGS, TAGS_PER_ITEM, WIDTH, BATCH, STEPS = 8, 48, 24, 8, 64, 64, 340
torch.manual_seed(SEED)
response = torch.randn(FEATURES) / FEATURES**0.5


class Demand(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(FEATURES, WIDTH)
        self.tags = nn.EmbeddingBag(TAGS, WIDTH, mode="sum")
        self.head = nn.Linear(WIDTH, 1)
        nn.init.zeros_(self.tags.weight)

    def forward(self, x, tags):
        return self.head(self.features(x) + self.tags(tags))[:, 0]


model = Demand()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005, betas=(0.8, 0.9999))


def make_batch(step):
    x = torch.randn(BATCH, FEATURES)
    tags = torch.randint(TAGS if step >= 270 else EVERYDAY_TAGS, (BATCH, TAGS_PER_ITEM))
    return x, tags, x @ response + 0.1 * torch.randn(BATCH)


def train_step(x, tags, demand):
    loss = F.mse_loss(model(x, tags), demand)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def main():
    for step in range(STEPS):
        loss = train_step(*make_batch(step))
        print(f"step {step} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
