"""Each private name of PyTorch is taken away in turn."""

import pytest

from name_removal import Training, each_name
from nanhunt.torch.internals import COMPILED, names

SCRIPT = """
import torch
import torch.nn.functional as F

class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient

def train(wrap, faulty):
    torch.manual_seed(0)
    table = torch.nn.Embedding(4, 3, sparse=True)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.01), torch.nn.Mish())
    optimizer = torch.optim.SGD([*model.parameters(), *table.parameters()], lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)

    def step(ids, scale):
        y = Twice.apply(model(table(ids))) + F.one_hot(ids, 4)
        loss = (y.square().sum(1) * scale).sqrt().mean()
        optimizer.zero_grad()
        (scaler.scale(loss) / 4).backward()
        optimizer.step()
        scaler.update(4.0)
        return loss

    scales = torch.ones(20)
    scales[13] = not faulty
    data = torch.utils.data.TensorDataset(torch.arange(20) % 4, scales)
    step = wrap(step)
    for number, batch in enumerate(torch.utils.data.DataLoader(data, 4)):
        step(*batch)
        if number == 2:
            print("weights", model[0].weight.detach().numpy().tobytes().hex(), flush=True)
    getattr(step, "check", list)()
"""


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return Training(
        SCRIPT, ["nanhunt.torch"], "singular-gradient", tmp_path_factory.mktemp("plain")
    )


@pytest.fixture(scope="module")
def compiling(tmp_path_factory):
    script = SCRIPT.replace("Twice.apply(", "torch.compile(Twice.apply, backend='eager')(")
    return Training(
        script, ["nanhunt.torch"], "singular-gradient", tmp_path_factory.mktemp("plain")
    )


def test_this_release_has_them_all():
    known_limits = {COMPILED} if names.release < (2, 10) else set()
    assert {loss for loss in names.listed.values() if not names.has(loss)} == known_limits


@each_name(names.listed)
def test_only_what_needs_it_is_lost(gone, loss, request, tmp_path):
    training = request.getfixturevalue("compiling" if loss is COMPILED else "training")
    training.check(gone, loss, tmp_path)
