"""Trains an LSTM forecaster, and reloads an optimizer state that was saved in float16."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
BATCH, LENGTH, RELOAD_AT = 64, 8, 170
SAVED_AS = torch.float16
torch.manual_seed(SEED)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 24, batch_first=True)
        self.head = nn.Linear(24, 1)

    def forward(self, series):
        return self.head(self.lstm(series)[0][:, -1])


model = Forecaster()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def make_batch():
    pace = 0.3 + 0.5 * torch.rand(BATCH, 1)
    series = 0.3 * (pace * torch.arange(LENGTH + 1) + 6.3 * torch.rand(BATCH, 1)).sin()
    series = series + 0.02 * torch.randn_like(series)
    return series[:, :-1, None], series[:, -1:]


def reload_optimizer():
    for state in optimizer.state.values():
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = state[name].to(SAVED_AS).float()


def train_step(series, following):
    optimizer.zero_grad()
    loss = F.smooth_l1_loss(model(series), following)
    loss.backward()
    optimizer.step()
    return loss


def main():
    for step in range(230):
        if step == RELOAD_AT:
            reload_optimizer()
        print(f"step {step} loss {train_step(*make_batch()).item():.6f}")


if __name__ == "__main__":
    main()
