"""The gradient is NaN in the last of 400 steps, while the loss is finite, and a checkpoint is due.
The update is held back, no file holds NaN, and the exit status is not 0."""

import torch

import nanhunt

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
    return loss


for step in range(400):
    batch = torch.rand(8, 256) + 2
    if step == 399:
        batch[4] = -3
    train_step(batch)
    if step % 100 == 99:
        torch.save(model.state_dict(), f"step-{step}.pt")
