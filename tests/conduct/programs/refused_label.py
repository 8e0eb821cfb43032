"""A label lies outside the classes, and PyTorch's exception ends the program. It goes on unchanged,
and there is a trace. The token on the caller's line stays out of the report."""

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


@nanhunt.watch
def train_step(x, labels):
    loss = torch.nn.functional.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main(upload_token):
    for step in range(30):
        labels = torch.randint(3, (8,))
        if step == 23:
            labels[5] = 3
        train_step(torch.randn(8, 4), labels)


main(upload_token="not-a-real-token-7f3a")
