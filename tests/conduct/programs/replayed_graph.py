"""After three eager steps the training goes on where no op is dispatched, as in a CUDA graph;
NumPy stands in for that. The weights go NaN there, so the run must not be called clean."""

import numpy as np
import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
static_x, static_loss = torch.rand(8, 4) + 2, torch.zeros(1)
raw_x, raw_loss, raw_weight = static_x.numpy(), static_loss.numpy(), model.weight.detach().numpy()

for _ in range(3):
    optimizer.zero_grad()
    torch.log(static_x[:, :1] + model(static_x).tanh()).mean().backward()
    optimizer.step()


@nanhunt.watch
def train_step(x):
    static_x.copy_(x)
    raw_loss[0] = np.log(raw_x[:, 0]).mean()
    raw_weight[:] -= 1e-3 * raw_loss[0]
    return static_loss


for step in range(30):
    batch = torch.rand(8, 4) + 2
    if step == 25:
        batch[3] = -3
    print(step, train_step(batch).item())
