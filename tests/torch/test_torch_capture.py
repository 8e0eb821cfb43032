"""A recording harms no run, sees the threads of a step, and stores only what was read."""

import json
import math
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode, is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

import nanhunt
from helpers import (
    bisect,
    faithful_replay,
    first_finding,
    marked_line,
    read_graph,
    replay,
    sites_named,
)
from nanhunt.step.recorder import CHEAP, make_recorder
from torch_helpers import assert_same, assert_step_matches

DEEP = """
import gc, sys, threading, weakref
sys.path.insert(0, sys.argv[1])
import nanhunt, nanhunt.torch.capture.recorder, torch

def step():
    drift, position = torch.full([4], 1e-4, requires_grad=True), torch.ones(4)
    with nanhunt.record(sys.argv[2]):
        for number in range(2400):
            position = position + drift
            middle = position if number <= 2000 else middle
        (-position).log().sum().backward()
    return weakref.ref(drift), middle

def main():
    gone, middle = step()
    gc.collect()
    del middle
    gc.collect()
    print("freed" if gone() is None else "kept")

# On so small a stack, the graph is as deep as one of 76,800 ops is on the usual one.
threading.stack_size(2**18)
threading.Thread(target=main).start()
"""


def test_deep_graph_is_freed_without_recursion(path):
    command = [sys.executable, "-c", DEEP, f"{nanhunt.__path__[0]}/..", path]
    assert subprocess.check_output(command, text=True) == "freed\n"
    assert first_finding(path)["cause"] == "log-of-nonpositive"


def twice_differentiated(function):
    def loss(x):
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return slope.square()

    return loss


NEEDS_KERNELS = pytest.mark.xfail(
    not hasattr(torch.library, "get_kernel"), reason="a documented limit of PyTorch 2.8"
)
FORMULAS = {
    "prod": lambda x: x[0, 0].prod(),
    "prod of rows": lambda x: x.prod(1),
    "prod twice": twice_differentiated(lambda x: x.prod(1)),
    "prod in a checkpoint": lambda x: checkpoint(lambda y: y.sin().prod(1), x, use_reentrant=False),
    "cumprod twice": twice_differentiated(lambda x: x.cumprod(1)),
    "masked_fill": lambda x: (x.masked_fill(x > 0, x[0, 0, 0]) * x).sum(),
    "max": lambda x: -x.max(),
    "lstsq": lambda x: torch.linalg.lstsq(x, x.cos(), driver="gels").solution,
    "svdvals": lambda x: x * torch.linalg.matrix_norm(x.detach(), "nuc")[:, None, None],
    "eigvalsh": lambda x: x * torch.linalg.eigvalsh(x.detach(), "U")[:, None],
    "matmul": lambda x: (x[:, :5, :5].contiguous() @ x.detach()[:1, :5, :5]).square(),
}
COMPOSITES = ("svdvals", "eigvalsh", "matmul")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[NEEDS_KERNELS] * (x in COMPOSITES)) for x in FORMULAS]
)
def test_recording_changes_no_bit(name, path):
    x = torch.randn(5, 9, 9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    (expected,) = torch.autograd.grad(FORMULAS[name](x).sum(), x)
    with nanhunt.record(path) as trace:
        FORMULAS[name](x).sum().backward()
        trace.output("slope", x.grad)
    assert x.grad.numpy().tobytes() == expected.numpy().tobytes()
    assert_same(replay(path).outputs["slope"], expected, tolerance=2e-2)


@pytest.mark.parametrize("quantile", [torch.quantile, torch.nanquantile])
@NEEDS_KERNELS
def test_quantile_still_checks_its_levels(quantile, path):
    x, levels = torch.rand(5, requires_grad=True), torch.tensor([0.3, 1.0])
    with nanhunt.record(path):
        recorded = quantile(x, levels)
        recorded.sum().backward()
        with pytest.raises(RuntimeError, match="range"):
            quantile(x, -levels)
        with pytest.raises(RuntimeError, match="range"):
            quantile(x, -levels, out=torch.empty(0))
    assert torch.equal(recorded, quantile(x, levels))


def test_error_that_only_the_usual_formula_raises(path):
    x = torch.randn(4, 4, dtype=torch.complex64, requires_grad=True)
    with nanhunt.record(path) as trace:
        with pytest.raises(RuntimeError, match="ill-defined"):
            torch.linalg.eig(x).eigenvectors.imag.sum().backward()
        trace.output("y", torch.ones(2).exp())
    assert sites_named(path, "aten.exp")


@pytest.mark.parametrize("options", [None, CHEAP])
def test_nan_that_only_the_usual_formula_makes_is_kept_and_traced(options, path):
    x = torch.tensor([1e30, 1e30, 1e-30], requires_grad=True)
    (expected,) = torch.autograd.grad(x.prod().atan(), x)
    recorder = make_recorder("pytorch", options)
    recorder.start()
    x.prod().atan().backward()  # overflows
    recorder.stop()
    recorder.write(path)
    assert expected.isnan().all()
    assert x.grad.isnan().all()
    assert np.isnan(replay(path).outputs["grad.x"]).all()
    assert first_finding(path)["location"]["line"] == marked_line("overflows")


def test_gradient_of_prod_is_replayed_and_not_stored(path):
    x = torch.rand(6, requires_grad=True)
    with nanhunt.record(path):
        (x * 2).prod().backward()
    report, outputs = faithful_replay(path)
    assert report["opaque_ops"] == []
    assert_same(outputs["grad.x"], x.grad)


def test_recording_can_be_abandoned_where_compiled_code_begins():
    def backend(graph, inputs):
        return lambda *args: runs.append(_get_current_dispatch_mode()) or graph(*args)

    runs, stops = [], []
    model = nn.Sequential(nn.Linear(3, 3), torch.compile(nn.Linear(3, 1), backend=backend))
    before = dict(vars(nn.Module))
    recorder = make_recorder("pytorch")
    recorder.step.runs_eagerly = True
    recorder.step.on_compiled = lambda: stops.append(recorder.stop())
    recorder.start()
    for _ in range(2):
        model(torch.ones(2, 3)).sum().backward()
    assert (len(stops), runs) == (1, [None, None])
    assert recorder.op_count() == 2
    assert not recorder.step.ran_compiled_code
    assert vars(nn.Module)["_call_impl"] is before["_call_impl"]


def test_recording_is_not_abandoned_inside_a_backward_pass():
    x = torch.ones(2, requires_grad=True)
    x.register_hook(torch.compile(lambda gradient: gradient * 2, backend="eager"))
    recorder = make_recorder("pytorch")
    recorder.step.runs_eagerly, recorder.step.on_compiled = True, recorder.stop
    recorder.start()
    x.sum().backward()
    recorder.stop()
    assert recorder.step.ran_compiled_code
    assert _get_current_dispatch_mode() is None


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        # Both of its threads are older than the step.
        both = threading.Barrier(2)
        list(pool.map(lambda _: both.wait(), range(2)))
        yield pool


def in_new_threads(functions, batches):
    results = [None] * len(batches)

    def work(number):
        results[number] = functions[number](batches[number])

    threads = [threading.Thread(target=work, args=[number]) for number in range(len(batches))]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    return results


@pytest.fixture(params=["new threads", "old pool"])
def in_threads(request, pool):
    if request.param == "new threads":
        return in_new_threads
    return lambda functions, batches: list(pool.map(lambda f, x: f(x), functions, batches))


def test_threads_replay_as_one_step(in_threads, path):
    model = nn.Sequential(*(x for _ in range(10) for x in (nn.Linear(4, 4), nn.LayerNorm(4))))
    batch = torch.randn(16, 4)
    with nanhunt.record(path):
        loss = torch.cat(in_threads([model] * 4, batch.chunk(4)))[:, 0].square().mean()
        loss.backward()
    assert_step_matches(faithful_replay(path).outputs, model, loss, tolerance=1e-2)
    assert not is_in_torch_dispatch_mode()


@pytest.mark.parametrize("is_first_op", [False, True])
def test_nan_that_is_born_in_a_thread(is_first_op, in_threads, path):
    weight, batch = torch.ones(2, requires_grad=True), torch.tensor([[1.0, 2.0], [3.0, -4.0]])

    def replica(x):
        return (x if is_first_op else x * weight).log() * weight  # in a thread

    with nanhunt.record(path):
        torch.cat(in_threads([replica] * 2, batch.chunk(2))).sum().backward()
    finding = first_finding(path)
    assert finding["cause"] == "log-of-nonpositive"
    assert finding["location"]["line"] == marked_line("in a thread")


@pytest.mark.xfail(
    not hasattr(torch.autograd.graph, "node_creation_hook"), reason="a documented limit"
)
@pytest.mark.parametrize("faulty", [0, 1])
def test_gradient_finds_its_op_in_the_right_thread(faulty, in_threads, path):
    replicas = [
        lambda x: (x * weight).sqrt(),  # replica 0
        lambda x: (x * weight).sqrt(),  # replica 1
    ]
    weight, batch = torch.ones(2, requires_grad=True), torch.ones(2, 2)
    batch[faulty, 0] = 0
    with nanhunt.record(path):
        torch.cat(in_threads(replicas, batch.chunk(2))).sum().backward()
    finding = first_finding(path)
    assert finding["cause"] == "singular-gradient"
    assert finding["location"]["line"] == marked_line(f"replica {faulty}")


# By the line that the finding must have.
REPLICAS = {
    "both replicas": [lambda x: x.sqrt()] * 2,  # both replicas
    "the only root": [
        lambda x: x.cos(),
        lambda x: x.sqrt(),  # the only root
    ],
    "the pass": [
        lambda x: x.sqrt(),
        lambda x: x.sqrt(),
    ],
}


@pytest.mark.parametrize("mark", REPLICAS)
def test_thread_is_not_guessed_without_the_hook(mark, path, monkeypatch):
    """Older releases cannot tell which thread made a node, and the threads' numbers overlap."""
    monkeypatch.delattr(torch.autograd.graph, "node_creation_hook", raising=False)
    weight, batch = torch.ones(2, requires_grad=True), torch.tensor([[1.0, 1.0], [0.0, 1.0]])
    replicas = [lambda x, last=last: last(x * weight) for last in REPLICAS[mark]]

    def step():
        with nanhunt.record(path):
            loss = torch.cat(in_new_threads(replicas, batch.chunk(2))).tanh().exp().sin().sum()
            loss.backward()  # the pass

    # Autograd counts from 0 in a new thread.
    with ThreadPoolExecutor(1) as fresh:
        fresh.submit(step).result()
    finding = first_finding(path)
    assert finding["cause"] == "singular-gradient"
    assert finding["location"]["line"] == marked_line(mark)


def test_loading_and_logging_are_left_alone(pool, path):
    def load():
        batch = nn.Tanh()(torch.ones(3))
        for _ in range(20):
            batch = batch + 1
        return batch, _get_current_dispatch_mode()

    weight = torch.ones(3, requires_grad=True)
    with nanhunt.record(path):
        batch, mode = pool.submit(load).result()
        loss = (batch * weight).sum()
        pool.submit(lambda: (loss.item(), (loss.detach() * math.nan).item())).result()
    assert mode is None
    assert [site["name"] for site in read_graph(path)["sites"]] == ["aten.mul", "aten.sum"]


def test_thread_that_outlives_the_recording_is_set_free(path):
    def work():
        y = weight * 2
        began.set()
        ended.wait()
        modes.append((y * 2).sum().item() and _get_current_dispatch_mode())

    weight, modes = torch.ones(2, requires_grad=True), []
    began, ended, thread = threading.Event(), threading.Event(), threading.Thread(target=work)
    with nanhunt.record(path):
        thread.start()
        began.wait()
    ended.set()
    thread.join()
    assert modes == [None]


class Logarithm(nn.Linear):
    def forward(self, x):
        return (super().forward(x) - 100).log()  # in a module


@pytest.mark.parametrize("is_module", [False, True])
def test_thread_that_takes_its_work_from_a_queue(is_module, path):
    model, requests, answers = Logarithm(2, 2), queue.Queue(), queue.Queue()
    function = model if is_module else model.forward
    thread = threading.Thread(target=lambda: answers.put(function(requests.get())), daemon=True)
    thread.start()
    with nanhunt.record(path):
        requests.put(torch.ones(3, 2))
        answers.get()[1:].sum().backward()
    thread.join()
    if is_module:
        assert first_finding(path)["location"]["line"] == marked_line("in a module")
    else:
        assert [finding["cause"] for finding in bisect(path)["findings"]] == ["unknown"]


def write_a_slice(table):
    return table[2:4].mul_(2).log().log().nan_to_num()


def overwrite_a_slice(table):
    table[:, 2] = 1
    return table[:, 1:4] * 2


READS = {
    "columns on both sides": (lambda x: x[:, :2].sum(1) + x[:, 3:].sum(1), np.s_[:, [0, 1, 3, 4]]),
    "every other row": (lambda x: x[::2] + x[1:2], np.s_[[0, 1, 2, 4]]),
    "written in place": (write_a_slice, np.s_[2:4]),
    "pinned after a write": (lambda x: (x[2:4].neg_()).log().isnan(), np.s_[2:4]),
    "overwritten": (overwrite_a_slice, np.s_[:, [1, 3]]),
    "as another type": (lambda x: (x[:, :1] + 0, x.view(torch.int32)[:, 1] + 0)[1], np.s_[:, :2]),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("options", [None, CHEAP])
def test_elements_that_were_not_read_are_not_stored(name, options, path):
    function, read = READS[name]
    values = np.random.default_rng(0).uniform(1, 2, (6, 5)).astype(np.float32)
    table, path = torch.tensor(values), path.with_suffix(".json")
    recorder = make_recorder("pytorch", options)
    recorder.start()
    y = function(table)
    recorder.stop()
    recorder.input("table", table)
    recorder.output("y", y)
    recorder.write(path)
    tensors = json.loads(path.read_text())["tensors"]
    stored = np.concatenate([np.float32(x["values"]) for x in tensors])
    assert set(values[np.isin(values, stored)]) == set(values[read].ravel())
    assert_same(faithful_replay(path).outputs["y"], y)


def test_parameter_that_is_partly_read_stays_whole(path):
    model = nn.Linear(4, 4)
    with nanhunt.record(path):
        loss = (model.weight[0] * model.weight[2]).sum()
        loss.backward()
    assert_same(faithful_replay(path).outputs["new.weight"], model.weight)
