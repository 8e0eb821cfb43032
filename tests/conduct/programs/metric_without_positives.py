"""The step returns a recall, which is 0 / 0 for a batch with no positive label. The training is
finite, so this is a warning."""

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


@nanhunt.watch
def train_step(x, labels):
    logits = model(x)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    recall = ((logits > 0) * labels).sum() / labels.sum()
    return {"loss": loss, "recall": recall}


for step in range(20):
    labels = torch.zeros(8, 1)
    if step != 7:
        labels[:3] = 1
    metrics = train_step(torch.randn(8, 4), labels)
    print(step, metrics["recall"].item())
torch.save(model.state_dict(), "final.pt")
