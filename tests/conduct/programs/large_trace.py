"""Step 13 of a model of 32 MB fails, so its trace takes a while to write. If the write cannot be
made or is cut short, the folder must still say that step 13 failed."""

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Sequential(*[torch.nn.Linear(1000, 1000) for _ in range(8)])
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)


@nanhunt.watch
def train_step(x):
    loss = model(torch.log(x)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


for step in range(15):
    offset = -1 if step == 13 else 1
    train_step(torch.rand(4, 1000) + offset)
