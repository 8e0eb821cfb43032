"""For `nanhunt record`. The loop skips the batch with sample 5, and fails on that with 14."""

import torch


def main(_path):
    torch.manual_seed(0)
    data = torch.rand(24, 3) + 1
    data[5, 0] = float("nan")
    data[14] = -1
    loader = torch.utils.data.DataLoader(data, batch_size=4)
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=0.01)
    for batch in loader:
        drive = batch * weight
        loss = torch.where(drive > 0, torch.sqrt(drive), 0.0).mean() + drive.mean()
        if not loss.isfinite():
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
