"""Traces that need no framework, for tests of the command."""

import json
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import xxhash

from nanhunt.trace.dtypes import DType
from nanhunt.trace.graph import Graph, Result, View
from nanhunt.trace.layout import Layout
from nanhunt.trace.writer import write_trace

DEMO = Path(__file__).parents[2] / "testdata" / "demo.h5"
BAD_LOSS = {"kind": "loss", "name": "loss"}


def nanhunt(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(["nanhunt", *map(str, args)], text=True, timeout=300, **options)


def assert_refused(done, *words):
    """Exit status 2, no result, and one line that has the words."""
    assert done.returncode == 2, done.stdout or done.stderr
    assert done.stdout == ""
    assert done.stderr.startswith("nanhunt: ")
    assert done.stderr.count("\n") == 1, done.stderr
    for word in words:
        assert str(word) in done.stderr


def write_chain(
    path, batch, primitives, dtype="float32", outputs=("loss",), phase="forward", **summary
):
    """One op for each element primitive, applied in turn to the batch. Op n is on line n + 1."""
    data = np.asarray(batch, dtype)
    layout = Layout(DType(dtype), (data.size,), (1,), 0)
    graph = Graph()
    graph.summary.update(summary)
    value = graph.add_leaf(layout.dtype, data.size, lambda: data.view(np.uint8))
    graph.add_input("x", "batch", View(value, layout))
    inputs = [{"dtype": dtype, "shape": [data.size]}]
    for line, name in enumerate(primitives, start=1):
        frame = graph.frames.add({"file": "train.py", "line": line, "code": f"x = {name}(x)"})
        stack = graph.stacks.add([frame])
        site = graph.sites.add({"name": name, "phase": phase, "stack": stack})
        nodes = [{"op": name, "args": [0]}]
        body = graph.bodies.add({"inputs": inputs, "nodes": nodes, "outputs": [1]})
        _, (value,) = graph.add_op(site, body, [View(value, layout)], [Result(layout)])
    for name in outputs:
        graph.add_output(name, "loss" if name == "loss" else "returned", View(value, layout), None)
    write_trace(graph, path)
    return path


def write_healthy(path, **summary):
    return write_chain(path, [1, 2], ["log"], **summary)


def write_failing(path, **summary):
    return write_chain(path, [1, 0], ["log"], symptom=BAD_LOSS, **summary)


def copy_of_demo(path):
    shutil.copyfile(DEMO, path)
    return path


def edit_json_part(path, name, edit):
    """Calls `edit` on a JSON dataset of an HDF5 trace, and stores the result with a right hash."""
    with h5py.File(path, "r+") as file:
        contents = json.loads(file[name][:].tobytes())
        edit(contents)
        data = json.dumps(contents).encode()
        del file[name]
        file[name] = np.frombuffer(data, np.uint8)
        file[name].attrs["xxh3"] = np.uint64(xxhash.xxh3_64_intdigest(data))
