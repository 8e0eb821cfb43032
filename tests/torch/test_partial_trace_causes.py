"""Whatever a partial trace leaves out, its cause is that of the whole trace, or is left open."""

import pytest

from cause_pages import PROGRAMS
from helpers import bisect
from nanhunt.trace import hdf5_writer, trim, writer
from page_runs import run_program

# In each of these, an excerpt or the kept ops alone would look like another cause.
# The setup, the loss, and the cause on the whole trace.
MISLEADING = {
    "weights that begin with zeros": (
        "k[:8], k[8:12], x[0, 0] = 0, 0.5, -1",
        "((x * w).sqrt() * k).sum()",
        "domain-error",
    ),
    "weights that begin with zeros, in the gradient": (
        "k[:8], k[8:12], x[0, 0] = 0, 0.5, 0",
        "((x * w).sqrt() * k).sum()",
        "singular-gradient",
    ),
    "a mask that keeps a later NaN": (
        "k[:8], x[0, 0], x[15, 3] = 0, -1, -1",
        "((x * w).sqrt() * (k > 0)).sum()",
        "domain-error",
    ),
    "a where that keeps a later zero": (
        "k[:8], x[0, 0], x[15, 3] = 0, 0, 0",
        "torch.where(k > 0, (x * w).sqrt(), 0).sum()",
        "singular-gradient",
    ),
    "data that begins like a mask": (
        "x[:8], x[0, 0] = 0, torch.inf; model.register_buffer('x', x)",
        "model(w).sum()",
        "nonfinite-state",
    ),
    "a masked score that is used": (
        "x[0, 0] = -1",
        "(x * w).masked_fill(x < 0, -torch.inf).log_softmax(1)[:, 0].sum()",
        "infinite-mask-arithmetic",
    ),
    "a masked row of a logsumexp": (
        "k[0] = 0",
        "(x * w).masked_fill(k == 0, -torch.inf).logsumexp(1).sum()",
        "fully-masked-softmax",
    ),
}

PROGRAM = """
import torch
import nanhunt

x, k = torch.rand(16, 64) + 1, torch.ones(16, 64)
w = torch.ones(16, 64, requires_grad=True)
model = torch.nn.Module()
model.forward = lambda w: w * model.x - model.x
{setup}
with nanhunt.record("trace.h5"):
    {loss}.backward()
"""


def causes_by_room(source, rooms, folder, monkeypatch):
    """The causes that are named with each of these numbers of bytes for tensors."""
    write = writer._write_within_limit

    def in_all_sizes(graph, *arguments, **options):
        write(graph, *arguments, **options)
        for room in rooms:
            fixed_bytes = graph.max_bytes - room
            trimmed = trim.around_birth(graph, fixed_bytes, lambda kind, n: n * kind.itemsize)
            hdf5_writer.write_hdf5(trimmed, folder / f"room-{room}.trace")

    monkeypatch.setattr(writer, "_write_within_limit", in_all_sizes)
    run_program(source, folder)
    reports = [bisect(folder / f"room-{room}.trace") for room in rooms]
    assert all(report["verdict"] != "clean" for report in reports)
    return [{finding["cause"] for finding in report["findings"]} for report in reports]


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name.endswith("/example")])
def test_the_examples_of_the_pages(name, tmp_path, monkeypatch):
    source, cause = PROGRAMS[name]
    for named in causes_by_room(source, (1, 16, 48, 128, 512), tmp_path, monkeypatch):
        assert named <= {cause, "unknown"}


@pytest.mark.parametrize("name", MISLEADING)
def test_a_part_that_looks_like_another_cause(name, tmp_path, monkeypatch):
    setup, loss, cause = MISLEADING[name]
    source = PROGRAM.format(setup=setup, loss=loss)
    *partial, ample = causes_by_room(source, (256, 3000, 20_000, 10**6), tmp_path, monkeypatch)
    assert ample == {cause}
    assert partial == [{"unknown"}] * 3


def test_an_excerpt_shows_an_unsafe_where_if_the_loss_is_finite(tmp_path, monkeypatch):
    source = PROGRAM.format(setup="x[::2] = -1", loss="torch.where(x > 0, (x * w).sqrt(), 0).sum()")
    assert causes_by_room(source, (3000,), tmp_path, monkeypatch) == [{"unsafe-where"}]


def test_the_recorded_counts_can_show_that_an_excerpt_is_no_mask(tmp_path, monkeypatch):
    setup = "k[:8], k[8:], x[0, 0] = 0, 2, -1"
    source = PROGRAM.format(setup=setup, loss="((x * w).sqrt() * k).sum()")
    assert causes_by_room(source, (3000,), tmp_path, monkeypatch) == [{"domain-error"}]
