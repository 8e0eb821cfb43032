"""A failing step that fetches its own batch is not run again on the next one."""

import itertools
import queue

import pytest
import torch

import nanhunt
from helpers import bisect


def batches():
    """Steps 3 and 4 fail for different reasons."""
    for step in range(8):
        x = torch.ones(8, 4) * 2
        x[2] = {3: -1, 4: torch.nan}.get(step, 1)
        yield x


def trainer():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def train(x):
        optimizer.zero_grad()
        model(x.log()).mean().backward()
        optimizer.step()

    return train


def from_queue():
    waiting = queue.Queue()
    for x in batches():
        waiting.put(x)
    return lambda: waiting.get()


def from_generator():
    source = batches()
    return lambda: next(source)


def from_dict():
    sources = {"train": batches()}
    return lambda: next(sources["train"])


@pytest.mark.parametrize(
    ("source", "kind"),
    [(from_generator, "generator"), (from_dict, "generator"), (from_queue, "Queue")],
)
def test_the_fault_of_the_next_batch_is_not_blamed(tmp_path, source, kind):
    fetch, train = source(), trainer()
    step = nanhunt.watch(lambda: train(fetch()), path=tmp_path)
    with (
        pytest.warns(RuntimeWarning, match=f"from a {kind}, which has moved on"),
        pytest.raises(nanhunt.NonFiniteError),
    ):
        for _ in range(8):
            step()
    report = bisect(tmp_path)
    assert (report["verdict"], report["findings"]) == ("inconclusive", [])
    assert fetch().isnan().any()


def test_a_counter_and_a_queue_of_logs_do_not_stop_the_rerun(tmp_path):
    train, counter, logs = trainer(), itertools.count(), queue.Queue()

    @nanhunt.watch(path=tmp_path)
    def step(x):
        logs.put(next(counter))
        train(x)

    with pytest.raises(nanhunt.NonFiniteError, match="(?s)step 3 .*log-of-nonpositive"):
        for x in batches():
            step(x)
