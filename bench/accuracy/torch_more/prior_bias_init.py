"""A classifier whose output bias starts at the log-odds of each tag."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 4))
tagged, seen = torch.tensor([30.0, 5, 0, 12]), torch.tensor([100.0, 80, 0, 90])
with torch.no_grad():
    model[2].bias.copy_(torch.logit(tagged / seen, eps=1e-4))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(features, tags):
    loss = F.binary_cross_entropy_with_logits(model(features), tags)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    return torch.randn(8, 6), torch.randint(2, (8, 4)).float()


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
