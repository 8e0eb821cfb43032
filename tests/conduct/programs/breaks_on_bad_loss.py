"""The step skips a bad loss, and the loop then breaks and ends normally. Training did not go on,
so this is a failure, which shows only at exit."""

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


@nanhunt.watch
def train_step(x, price):
    loss = (model(x) - torch.log(price)).square().mean()
    if not torch.isfinite(loss):
        return False
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return True


for step in range(30):
    price = torch.rand(8, 1) + 1
    if step == 17:
        price[2] = 0
    if not train_step(torch.randn(8, 4), price):
        break
torch.save(model.state_dict(), "final.pt")
