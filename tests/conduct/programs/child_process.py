"""The training runs in a forked child, which never runs exit handlers, and its last gradient is
NaN. The child leaves a trace, saves no NaN and exits with an error."""

import multiprocessing
import sys

import torch

import nanhunt


def train():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.Tanh(), torch.nn.Linear(512, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    @nanhunt.watch
    def train_step(x):
        drive = x[:, :1] + model(x).tanh()
        loss = torch.where(drive > 0, torch.sqrt(drive), 0.0).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for step in range(330):
        batch = torch.rand(8, 256) + 2
        if step == 329:
            batch[4] = -3
        train_step(batch)
    torch.save(model.state_dict(), "final.pt")


if __name__ == "__main__":
    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join()
    sys.exit(child.exitcode)
