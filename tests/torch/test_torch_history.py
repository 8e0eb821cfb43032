"""`nanhunt history` on real PyTorch trainings."""

import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

import nanhunt
from helpers import read_graph
from nanhunt import runlog
from simulated_runs import history, run_until_unstable


def make_training(clips=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    model.wild = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(strength):
        x = torch.randn(64, 4)
        loss = (model[2](model[1](model[0](x))) - x[:, :1].sin()).square().mean()
        loss = loss + float(strength) * model.wild.square().sum()
        optimizer.zero_grad()
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def test_the_parameter_that_diverges_is_named(tmp_path):
    run_until_unstable(make_training(), tmp_path, "wild")


def test_gradient_norms_are_those_from_before_the_clipping(tmp_path):
    step = nanhunt.watch(make_training(clips=True), path=tmp_path)
    for number in range(62):
        step(15 * (number == 61))
    runlog.close_all()
    (move,) = history(tmp_path)["events"][0]["moves"]
    assert (move["measure"], move["step"], move["count"]) == ("gradient_norm", 61, 1)
    (parameter,) = move["parameters"]
    assert parameter["name"].endswith("wild")
    assert parameter["value"] == pytest.approx(30 * 3**0.5, rel=1e-3)


KILLED = """
import os, torch, nanhunt
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
step = nanhunt.watch(lambda: model(torch.ones(4)).square().sum().backward())
for _ in range(200):
    optimizer.zero_grad()
    step()
    optimizer.step()
os.kill(os.getpid(), 9)
"""


def test_a_killed_run_has_its_steps_and_the_rate_of_its_updates_outside_them(tmp_path):
    assert (
        subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path).returncode == -signal.SIGKILL
    )
    run = history(tmp_path)
    measures = run["watchers"][0]["measures"]
    assert not run["complete"] and run["moved_first"] is None
    assert (
        measures["loss"]["steps"][:175] == measures["learning_rate"]["steps"][:175] == [*range(175)]
    )


@pytest.mark.parametrize("culprit", ["encoder.weight", "decoder.weight", "gain"])
def test_parameters_of_several_models_and_of_none_are_told_apart(tmp_path, culprit):
    torch.manual_seed(0)
    encoder, decoder = nn.Linear(4, 4), nn.Linear(4, 4)
    gain, shift = (torch.ones(4, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.SGD(
        [*encoder.parameters(), *decoder.parameters(), gain, shift], lr=0.01
    )

    @nanhunt.watch(path=tmp_path)
    def step(x):
        optimizer.zero_grad()
        (gain * encoder(x) + decoder(x) + shift).square().mean().backward()
        optimizer.step()

    for number in range(41):
        if number == 40:
            {"encoder.weight": encoder.weight, "decoder.weight": decoder.weight, "gain": gain}[
                culprit
            ].data *= 50
        step(torch.randn(64, 4))
    runlog.close_all()
    assert history(tmp_path)["moved_first"] == culprit


def test_a_norm_that_the_program_clips_by_is_the_historys_but_no_check(tmp_path):
    weight = nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([weight], 0.1)

    @nanhunt.watch(path=tmp_path)
    def train_step(x):
        optimizer.zero_grad()
        (weight * x).sqrt().sum().backward()
        nn.utils.clip_grads_with_norm_([weight], max_norm=1.0, total_norm=torch.tensor(20.0))
        optimizer.step()

    train_step(torch.full((4,), 10.0))
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        train_step(torch.zeros(4))
    assert read_graph(caught.value.trace)["history"][0]["gradient_norm"] == 20
