"""Float16 training whose loss scale starts far too high, with clipping after unscaling."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=0.25)


def train_step(features, labels):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(model(features), labels)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    return loss.detach()


def make_batch(step):
    return torch.randn(8, 6), torch.randint(3, (8,))


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
