"""A policy gradient that standardises the returns of each batch."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(states, actions, returns):
    spread, centre = torch.std_mean(returns)
    advantage = (returns - centre) / (spread + 1e-8)
    log_p = model(states).log_softmax(1).gather(1, actions[:, None]).squeeze(1)
    loss = -(log_p * advantage).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    rows = min(8, 41 - 8 * (step % 6))  # An epoch has 41 transitions.
    return torch.randn(rows, 4), torch.randint(3, (rows,)), torch.randn(rows)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
