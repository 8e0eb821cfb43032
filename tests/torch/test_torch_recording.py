"""What the recorder stores, and how it copes with views, outside writes and errors."""

import copy
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nanhunt
from helpers import (
    bisect,
    by_name,
    faithful_replay,
    first_finding,
    marked_line,
    read_graph,
    read_summary,
    replay,
    sites_named,
)
from nanhunt.step.recorder import CHEAP, make_recorder
from nanhunt.torch.core import tensors
from torch_helpers import assert_same, assert_step_matches


def test_importing_nanhunt_imports_no_framework():
    folder = str(nanhunt.__path__[0] + "/..")
    script = f"import sys; sys.path.insert(0, {folder!r}); import nanhunt; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "nanhunt" in modules
    assert not {"torch", "tensorflow", "jax"} & set(modules)


@pytest.mark.parametrize("suffix", [".h5", ".json"])
def test_views_and_writes_in_place(suffix, path):
    path = path.with_suffix(suffix)
    x = torch.randn(4, 6, requires_grad=True)
    with nanhunt.record(path) as trace:
        y = x * 1
        y[1:3].t().mul_(2)
        y[:, 0] = x[:, 1].exp()
        y.diagonal().add_(1)
        y[y > 1] = 0.5
        bits = y.detach().clone()
        bits.view(torch.int32)[1:].bitwise_and_(0x7FFFFFFF)
        halves = torch.zeros(8)
        torch._foreach_add_([halves[:4], halves[4:]], [bits[0, :4], bits[1, :4]])
        resized = torch.empty(0)
        torch.add(halves, 1, out=resized)
        pieces = torch.empty(2, 8)
        pieces[0], pieces[1] = halves, resized
        y.sum().backward()
        x.data.mul_(0.5)
        expected = {"y": y, "bits": bits, "pieces": pieces, "x": x, "slope": x.grad}
        trace.output("", expected)
    outputs = faithful_replay(path).outputs
    for name, tensor in expected.items():
        assert_same(outputs[name], tensor, name=name)


def test_write_through_numpy_is_an_op_and_not_an_input(path):
    x = torch.ones(4)
    with nanhunt.record(path) as trace:
        before = x * 2
        x.numpy()[1] = np.nan  # outside write
        trace.output("", {"before": before, "after": x * 3})
    outputs = replay(path).outputs
    assert_same(outputs["before"], torch.full([4], 2.0))
    assert_same(outputs["after"], x * 3)
    finding = first_finding(path)
    assert finding["cause"] != "nonfinite-input"
    assert finding["location"]["line"] == marked_line("outside write")


@pytest.fixture
def nan_in_new_memory():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("is_partly_written", [False, True])
def test_uninitialised_memory_is_not_blamed_on_the_data(path, is_partly_written, nan_in_new_memory):
    weight = torch.ones(4, requires_grad=True)
    with nanhunt.record(path):
        rows = torch.empty(3, 4)  # allocates
        if is_partly_written:
            rows[:2] = weight
        (rows * weight).sum().backward()
    finding = first_finding(path)
    assert finding["cause"] == "uninitialised-memory"
    assert finding["location"]["line"] == marked_line("allocates")
    assert finding["origin"]["confirmed"] is finding["fix"]["verified"] is True


def test_uninitialised_memory_that_is_overwritten_is_clean(path, nan_in_new_memory):
    image = torch.ones(1, 1, 4, 4, requires_grad=True)
    with nanhunt.record(path):
        F.pad(image, (1, 1, 1, 1), mode="circular").sum().backward()
    assert bisect(path)["verdict"] == "clean"


def test_ties_of_a_sort_stay_as_the_kernel_broke_them(path):
    scores = (torch.arange(8000) * 7919 % 5).float()
    with nanhunt.record(path) as trace:
        places = scores.topk(3000).indices
        trace.output("", {"top": places, "all": scores.sort().indices})
    outputs = faithful_replay(path).outputs
    assert_same(outputs["top"], places)
    assert_same(outputs["all"], scores.sort().indices)


def test_two_tensors_over_one_array(path):
    array = np.ones(4, np.float32)
    whole, tail = torch.from_numpy(array), torch.from_numpy(array[1:])
    with nanhunt.record(path) as trace:
        before = tail * 1
        whole.mul_(3)
        trace.output("total", tail + before)
    assert replay(path).outputs["total"].tolist() == [4, 4, 4]


@torch.library.custom_op("nanhunt_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


def test_op_without_a_lowering_is_opaque(path):
    with nanhunt.record(path) as trace:
        trace.output("y", triple(torch.ones(2)).add_(1))
    report, outputs = replay(path)
    assert report["opaque_ops"] == [{"name": "nanhunt_test.triple", "count": 1}]
    assert outputs["y"].tolist() == [4, 4]


def test_sparse_gradient_is_kept(path):
    table = nn.Embedding(5, 3, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    with nanhunt.record(path):
        table(torch.tensor([1, 3])).sum().backward()
        optimizer.step()
    assert_same(replay(path).outputs["new.weight"], table.weight)


@pytest.mark.parametrize("rows", [2_000, 200_000])
def test_only_the_part_of_a_dataset_that_is_read_is_stored(rows, path):
    dataset, model = torch.randn(rows, 32), nn.Linear(4, 1)
    features, target = dataset[1000:1008, :4], dataset[1000:1008, 4]
    with nanhunt.record(path):
        loss = F.mse_loss(model(features)[:, 0], target)
        loss.backward()
    graph = read_graph(path)
    assert max(leaf["size"] for leaf in graph["leaves"]) == 8 * 5
    batch = [entry["name"] for entry in graph["inputs"] if entry["role"] == "batch"]
    assert batch == ["features", "target"]
    assert_step_matches(faithful_replay(path).outputs, model, loss)


def test_named_batch_replaces_the_guess(path):
    x, weights = torch.ones(3), torch.ones(3)
    with nanhunt.record(path) as trace:
        trace.output("y", x * weights)
        trace.input("batch", {"x": x})
    assert list(by_name(read_graph(path)["inputs"])) == ["batch.x"]


def test_dropout_masks_are_stored_as_bool(path):
    x = torch.ones(100)
    with nanhunt.record(path):
        F.dropout(x)
    graph = read_graph(path)
    (mask,) = [entry for entry in graph["inputs"] if entry["role"] == "random"]
    assert graph["leaves"][mask["view"]["value"]]["dtype"] == "bool"


@pytest.mark.parametrize("in_place", [False, True])
def test_operands_are_pinned_where_nan_is_born(in_place, path):
    path, x = path.with_suffix(".json"), torch.tensor([0.5, 1.0])
    with nanhunt.record(path):
        cosine = x * 1.5
        (cosine.acos_() if in_place else cosine.acos()).exp().sum()
    trace = json.loads(path.read_text())
    assert [trace["tensors"][pin["tensor"]]["values"] for pin in trace["stored"]] == [[0.75, 1.5]]
    assert trace["ops"][1]["results"][0]["recorded"]["nan"] == 1


def test_deliberate_infinity_is_not_pinned(path):
    x = torch.randn(3, 3)
    with nanhunt.record(path):
        (x * 2).masked_fill(torch.eye(3) > 0, -math.inf).softmax(1)
    assert read_graph(path)["stored"] == []


def test_reads_by_python_are_fetches(path):
    x = torch.zeros(2)
    with nanhunt.record(path):
        x.tolist()
        bool(x[0])
        (x / x).sum().item()
    assert sum(site.get("kind") == "fetch" for site in read_graph(path)["sites"]) == 3
    assert read_summary(path)["symptom"]["kind"] == "fetched"


def test_caught_exception_leaves_no_trace(path):
    with nanhunt.record(path), pytest.raises(IndexError):
        torch.ones(2)[torch.tensor([5])]
    assert "raised" not in read_graph(path)
    assert bisect(path)["verdict"] == "clean"


def test_exception_outside_any_op_is_never_clean(path):
    with pytest.raises(KeyError), nanhunt.record(path):
        raise KeyError(torch.ones(2).sum())
    assert bisect(path)["verdict"] == "inconclusive"


def test_nan_that_python_rejects_is_traced(path):
    x = torch.tensor([-1.0, 1.0])
    with pytest.raises(ValueError, match="constraint"), nanhunt.record(path):
        centre = x.sqrt()  # rejected later
        torch.distributions.Normal(centre, 1.0, validate_args=True)
    assert first_finding(path)["location"]["line"] == marked_line("rejected later")


def test_frames_tell_user_code_from_libraries(path):
    x = torch.ones(2)
    with nanhunt.record(path):
        _ = 1 + F.relu(x)
    graph, (site,) = read_graph(path), sites_named(path, "aten.relu")
    frames = [graph["frames"][number] for number in graph["stacks"][site["stack"]]]
    user = next(frame for frame in frames if frame.get("user", True))
    assert frames[0]["function"] == "relu"
    assert user["code"].strip() == "_ = 1 + F.relu(x)"
    if sys.version_info >= (3, 11):
        assert user["code"][slice(*user["columns"])] == "F.relu(x)"


def test_inference_mode_and_compiled_code(path):
    model, x = torch.compile(nn.Linear(4, 2), backend="eager", fullgraph=True), torch.randn(3, 4)
    with nanhunt.record(path) as trace, torch.inference_mode():
        y = model(x).t().reshape(-1).softmax(0)
        trace.output("y", y)
    assert_same(faithful_replay(path).outputs["y"], y)


def test_cheap_mode_copies_a_leaf_before_it_is_written(path):
    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    recorder = make_recorder("pytorch", CHEAP)
    recorder.start()
    loss = model(x).square().sum()
    loss.backward()
    optimizer.step()
    recorder.stop()
    recorder.write(path, {"step": 7}, [{"step": 6, "loss": math.inf}])
    assert_step_matches(faithful_replay(path).outputs, model, loss)
    assert read_summary(path)["step"] == 7
    assert read_graph(path)["history"] == [{"step": 6, "loss": "inf"}]


def test_unwritable_path_warns_and_leaves_torch_as_it_was(path):
    path.write_text("a file, not a folder")
    before = dict(vars(torch.Tensor)), dict(vars(nn.Module))
    with pytest.warns(RuntimeWarning, match="could not write"), nanhunt.record(path / "trace.h5"):
        torch.ones(2).sum()
    assert (dict(vars(torch.Tensor)), dict(vars(nn.Module))) == before


def test_error_in_the_recorder_does_not_reach_the_step(path, monkeypatch):
    monkeypatch.setattr(tensors, "count", lambda tensor: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"), nanhunt.record(path):
        total = torch.ones(2).sum()
    assert total == 2
    assert not path.exists()


def test_a_deep_copy_passes_a_result_on_and_leaves_the_state_its_names(path):
    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    with nanhunt.record(path) as trace:
        copy.deepcopy(model.state_dict())
        y = copy.deepcopy((model(x).detach() - 100).log()) + 1  # copied
        trace.output("y", y)
    assert by_name(read_graph(path)["inputs"])["weight"]["role"] == "parameter"
    finding = first_finding(path)
    assert (finding["op"]["name"], finding["op"]["line"]) == ("aten.log", marked_line("copied"))
