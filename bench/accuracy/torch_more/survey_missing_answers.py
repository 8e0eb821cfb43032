"""Imputes unanswered survey questions, which the batch holds as NaN."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(answers):
    missing = answers.isnan()
    filled = torch.where(missing, answers.nanmean(dim=0), answers)
    loss = F.mse_loss(model(filled)[~missing], answers[~missing])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    answers = torch.randn(9, 6)
    answers[1:][torch.rand(8, 6) < 0.3] = torch.nan
    return (answers,)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
