"""The library's line, the sample and the member of a map, as a trace gives them."""

import json

import pytest

from helpers import first_finding
from small_traces import assert_refused, nanhunt
from text_traces import write_log_of_zero

INSTALLED = "/env/lib/site-packages/"


def write(tmp_path, batch=(1, 1, 0, 1), frames=(), site=(), **fields):
    path = write_log_of_zero(tmp_path / "trace.json", batch=batch)
    trace = json.loads(path.read_text())
    trace["inputs"][0].update(fields)
    trace["sites"][0].update(site)
    trace["frames"] += [{"file": x, "line": 9, "code": "y = f(x)", "user": False} for x in frames]
    trace["stacks"] = [[*range(1, len(frames) + 1), 0]]
    path.write_text(json.dumps(trace))
    return path


def test_library_location_is_the_innermost_line_above_the_framework(tmp_path):
    files = [INSTALLED + x for x in ("torch/nn/functional.py", "zoo/layer.py", "zoo/trainer.py")]
    path = write(tmp_path, frames=["/env/lib/functools.py", *files])
    finding = first_finding(path)
    assert finding["location"]["file"] == "train.py"
    assert [finding["library_location"][x] for x in ("file", "code")] == [files[1], "y = f(x)"]
    text = nanhunt("bisect", path).stdout
    assert f"::: {files[1]}:9" in text and "^^^^^^^^ log(0) is -Inf" in text


def test_the_framework_is_no_library(tmp_path):
    path = write(tmp_path, frames=[INSTALLED + "jax/_src/numpy.py"])
    assert first_finding(path)["library_location"] is None


@pytest.mark.parametrize(
    ("fields", "samples", "ids", "text"),
    [
        ({"sample_ids": [9, 4, 70, 2]}, [2], [70], "row 2 of the batch (sample 70 of the data"),
        ({"sample_ids": [9, 4, 5], "sample_rows": [2, 0, 2]}, [2], [5], "sample 2 of the batch"),
        ({"sample_ids": [9, 4]}, None, None, "op 0 (log): "),
        ({"guessed": True}, [2], None, "row 2 of `x` (taken for the batch)"),
    ],
)
def test_samples(tmp_path, fields, samples, ids, text):
    path = write(tmp_path, **fields)
    finding = first_finding(path)
    assert (finding["samples"], finding["sample_ids"]) == (samples, ids)
    assert text in nanhunt("bisect", path).stdout


@pytest.mark.parametrize("rows", [[2, 3], [1, 1], [5, -1], [1, 1, 2]])
def test_samples_must_fill_the_rows(tmp_path, rows):
    path = write(tmp_path, sample_ids=[1, 2], sample_rows=rows)
    assert_refused(nanhunt("bisect", path), "sample")


def test_members(tmp_path):
    maps = [{"kind": "pmap", "index": 5}, {"kind": "vmap", "axis": 0}, {"kind": "vmap", "axis": 4}]
    path = write(tmp_path, batch=(0, 1, 0, 1), site={"maps": maps})
    expected = [{"kind": "pmap", "indexes": [5]}, {"kind": "vmap", "indexes": [0, 2]}]
    assert first_finding(path)["members"] == expected
    assert "forward, device 5, vmap members 0 and 2, head" in nanhunt("bisect", path).stdout


def test_an_infinity_in_unwritten_memory_is_no_mask(tmp_path):
    one, two = ({"dtype": "float32", "shape": [size]} for size in (1, 2))
    written, zeros, product = ({"value": value, "shape": [2]} for value in (3, 2, 4))
    trace = {
        "summary": {"format": 1, "symptom": {"kind": "loss", "name": "loss"}},
        "tensors": [{"dtype": "float32", "values": x} for x in ([1], [1, 0], [-1, "-inf"])],
        "leaves": [{"dtype": "float32", "size": 2}]
        + [{"dtype": "float32", "size": n + 1, "tensor": n} for n in (0, 1)],
        "outputs": [{"name": "loss", "role": "loss", "view": product}],
        "stored": [{"value": 3, "tensor": 2}],
        "sites": [{"name": name, "phase": "forward"} for name in ("neg", "mul")],
        "bodies": [
            {"inputs": [one], "nodes": [{"op": "neg", "args": [0]}], "outputs": [1]},
            {"inputs": [two, two], "nodes": [{"op": "mul", "args": [0, 1]}], "outputs": [2]},
        ],
        "ops": [
            {
                "site": 0,
                "body": 0,
                "operands": [{"value": 1, "shape": [1]}],
                "results": [{**one, "base": 0}],
            },
            {"site": 1, "body": 1, "operands": [written, zeros], "results": [two]},
        ],
    }
    (path := tmp_path / "trace.json").write_text(json.dumps(trace))
    assert first_finding(path)["cause"] == "uninitialised-memory"
