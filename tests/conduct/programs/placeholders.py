"""NaN and Inf that mean "nothing here": a buffer that no op reads, an infinity set from a
constant, and missing labels that the step masks and hands back. All stay quiet."""

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
model.register_buffer("best_score", torch.tensor(torch.nan))
model.register_buffer("lowest", torch.tensor(0.0))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


@nanhunt.watch
def train_step(x, labels):
    known = ~labels.isnan()
    loss = (model(x)[known] - labels[known]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    model.lowest.fill_(torch.inf)
    return loss, labels


for step in range(20):
    labels = torch.rand(8, 1)
    labels[step % 8] = torch.nan
    loss, _ = train_step(torch.rand(8, 4), labels)
    print(step, loss.item())
torch.save(model.state_dict(), "final.pt")
