"""The schemas accept what the PyTorch recorder writes, and the reports on it."""

import json

import pytest
import torch
from torch import nn

import nanhunt
from helpers import read_graph, read_summary, run_json
from nanhunt.step.recorder import make_recorder
from schema_checks import assert_valid


def training_step():
    model = nn.Sequential(nn.Conv1d(2, 2, 2), nn.BatchNorm1d(2), nn.Dropout(), nn.Flatten())
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=3e38)
    with torch.autocast("cpu", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(torch.randn(2, 2, 3)), torch.tensor([0, 3]))
    scaler.scale(loss * 100).backward()
    scaler.step(optimizer)


def unusual_ops():
    x = torch.tensor([[2.0, -torch.inf], [1.0, 3.0]])
    x.numpy()[0, 1] = 1
    x[0] = torch.fft.fft(x[1] * 1j).abs().sort(descending=True).values.cumsum(0)
    torch.linalg.solve(x, torch.normal(x)).to(torch.float8_e5m2).float()
    (x[x > 0] / 0).sum().item()


def op_that_raises():
    nn.functional.embedding(torch.tensor([5]), torch.ones(2, 2))


def program_that_raises():
    torch.ones(2).sum()
    raise IndexError("no such batch")


@pytest.mark.parametrize("step", [training_step, unusual_ops, op_that_raises, program_that_raises])
def test_recorded_traces_and_their_reports_are_valid(step, tmp_path):
    text, hdf5 = tmp_path / "trace.json", tmp_path / "trace.h5"
    for path in (text, hdf5):
        torch.manual_seed(0)
        try:
            with nanhunt.record(path, framework="pytorch"):
                step()
        except IndexError:
            assert step in (op_that_raises, program_that_raises)
    assert_valid(json.loads(text.read_text()), "trace")
    assert_valid(read_summary(hdf5), "trace", "summary")
    assert_valid(read_graph(hdf5), "trace", "hdf5_graph")
    for command in ("bisect", "replay", "show"):
        report = run_json(command, hdf5)
        assert_valid(report, "report", command)
        assert report.get("verdict") == run_json(command, text).get("verdict")


def test_a_history_is_valid(path):
    recorder = make_recorder("pytorch")
    recorder.start()
    torch.ones(2).sum()
    recorder.stop()
    step = {"step": 4, "loss": torch.inf, "learning_rate": 0.1, "parameter_norms": {"w": 2.0}}
    recorder.write(path, {"run": "a", "started": 1.5, "step": 5}, [step])
    assert read_graph(path)["history"][0]["loss"] == "inf"
    assert_valid(read_summary(path), "trace", "summary")
    assert_valid(read_graph(path), "trace", "hdf5_graph")
