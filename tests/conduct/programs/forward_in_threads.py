"""Each half of the batch goes forward in a thread, as under DataParallel, and the NaN is born in
one. The update is held back and the step is found."""

from concurrent.futures import ThreadPoolExecutor

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def replica(x):
    return torch.log(x[:, :1] + model(x).tanh())


@nanhunt.watch
def train_step(x):
    with ThreadPoolExecutor(1) as pool:
        loss = torch.cat(list(pool.map(replica, x.chunk(2)))).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


try:
    for step in range(8):
        batch = torch.rand(8, 4) + 2
        if step == 5:
            batch[3] = -3
        train_step(batch)
finally:
    torch.save(model.state_dict(), "final.pt")
