"""Times `nanhunt bisect` where the arithmetic is nothing: a small trace, and long chains of ops.

The fault is in the middle of each chain, and is confirmed and repaired. Times are CPU time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from nanhunt.trace.dtypes import DType
from nanhunt.trace.graph import Graph, Result, View
from nanhunt.trace.layout import Layout
from nanhunt.trace.writer import write_trace

DEMO = Path(__file__).parents[1] / "testdata" / "demo.h5"


def write_chain(path, length):
    batch = np.array([1, 2, 0, 3], np.float32)
    layout = Layout(DType.FLOAT32, batch.shape, (1,), 0)
    graph = Graph()
    value = graph.add_leaf(layout.dtype, batch.size, lambda: batch.view(np.uint8))
    graph.add_input("x", "batch", View(value, layout))
    kinds = {}
    for line, name in enumerate(["abs", "log", "neg"], start=1):
        stack = graph.stacks.add([graph.frames.add({"file": "train.py", "line": line})])
        site = graph.sites.add({"name": name, "phase": "forward", "stack": stack})
        inputs, nodes = [{"dtype": "float32", "shape": [4]}], [{"op": name, "args": [0]}]
        kinds[name] = site, graph.bodies.add({"inputs": inputs, "nodes": nodes, "outputs": [1]})
    for name in ["abs"] * (length // 2) + ["log"] + ["neg"] * (length // 2 - 1):
        _, (value,) = graph.add_op(*kinds[name], [View(value, layout)], [Result(layout)])
    graph.add_output("loss", "loss", View(value, layout), None)
    write_trace(graph, path)


def measure(path):
    """Gives the CPU seconds and the peak bytes."""
    command = ["nanhunt", "bisect", path, "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        finding = json.load(process.stdout)["findings"][0]
        _, _, usage = os.wait4(process.pid, 0)
    if not (finding["confirmed"] and finding["fix"]["verified"]):
        raise SystemExit(f"bisect proved nothing: {finding}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", nargs=2, metavar=("PATH", "OPS"), help="only write a chain")
    options = parser.parse_args()
    if options.write:
        write_chain(options.write[0], int(options.write[1]))
        return

    print(f"the demo trace  {1000 * min(measure(DEMO)[0] for _ in range(20)):6.1f} ms")
    with tempfile.TemporaryDirectory() as folder:
        for length in (100_000, 1_000_000):
            path = f"{folder}/chain.h5"
            # A child starts with its parent's peak memory, so this process must stay small.
            subprocess.run([sys.executable, __file__, "--write", path, str(length)], check=True)
            seconds, peak = measure(path)
            print(f"{length:9,} ops   {seconds:6.2f} s  {peak / 1e9:5.2f} GB")


if __name__ == "__main__":
    main()
