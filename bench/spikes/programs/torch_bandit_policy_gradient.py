"""Trains a contextual bandit's policy by REINFORCE, whose loss wanders around 0."""

import torch
from torch import nn

SEED = 0
ARMS, BATCH = 5, 32
torch.manual_seed(SEED)
payoff = torch.randn(6, ARMS)
policy = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, ARMS))
optimizer = torch.optim.Adam(policy.parameters(), lr=0.005)


def train_step(contexts):
    choice = torch.distributions.Categorical(logits=policy(contexts))
    arms = choice.sample()
    reward = (contexts @ payoff).gather(1, arms[:, None])[:, 0] + torch.randn(BATCH)
    advantage = (reward - reward.mean()) / (reward.std() + 1e-6)
    loss = -(choice.log_prob(arms) * advantage).mean() - 0.01 * choice.entropy().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss, reward.mean()


def main():
    for step in range(400):
        loss, reward = train_step(torch.randn(BATCH, 6))
        print(f"step {step} loss {loss.item():.5f} reward {reward.item():.3f}")


if __name__ == "__main__":
    main()
