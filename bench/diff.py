"""Times `nanhunt diff` against `nanhunt replay` of the same step, as whole processes.

`gpt2` compares a GPT-2 step with variants of it. It needs 12 GB of memory and 4 GB of disk.
`ops` compares chains of small ops, in which one run adds in another order and ends differently.
"""

import argparse
import json
import math
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import nanhunt
from nanhunt.trace.dtypes import DType
from nanhunt.trace.graph import Graph, Result, View
from nanhunt.trace.layout import Layout
from nanhunt.trace.writer import write_trace

# What B changes, and the verdict that it must get.
VARIANTS = {
    "nothing": ({}, "same"),
    "plain attention": ({"attn_implementation": "eager"}, "rounding"),
    "the norms' epsilon": ({"layer_norm_epsilon": 1e-6}, "different"),
    "the learning rate": ({"lr": 2e-4}, "different"),
}


def timed(*words):
    start = time.perf_counter()
    done = subprocess.run(["nanhunt", *map(str, words), "--format", "json"], capture_output=True)
    return time.perf_counter() - start, json.loads(done.stdout)


def compare(first, second, verdict, repeats):
    """Gives the median seconds of a replay and of the diff, which take turns."""
    replays, diffs = [], []
    for _ in range(repeats):
        replays.append(timed("replay", first)[0])
        seconds, report = timed("diff", first, second)
        diffs.append(seconds)
        if report["verdict"] != verdict or (report["first"] or {}).get("kind", "graph") != "graph":
            raise SystemExit(f"the verdict should be {verdict}: {report}")
    return statistics.median(replays), statistics.median(diffs)


def record_gpt2(path, lr=1e-4, **options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **options)
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    tokens = torch.randint(config.vocab_size, (4, 256))
    with nanhunt.record(path) as trace:
        trace.input("tokens", tokens)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return path


def time_gpt2(folder, repeats):
    first = record_gpt2(folder / "a.h5")
    for name, (options, verdict) in VARIANTS.items():
        replay, diff = compare(first, record_gpt2(folder / "b.h5", **options), verdict, repeats)
        print(f"{name:20} {verdict:10} {diff:6.1f} s, {diff / replay:4.1f}x a replay", flush=True)


def write_chain(path, length, is_other):
    """Passes of `x = sin(x + weight + batch)`. The other run's last is a `tanh`."""
    layout = Layout(DType.FLOAT32, (16,), (1,), 0)
    graph = Graph()
    leaves = []
    for seed, (name, role) in enumerate([("weight", "parameter"), ("batch", "batch")]):
        data = np.random.default_rng(seed).random(16, np.float32).view(np.uint8)
        leaves.append(graph.add_leaf(layout.dtype, 16, lambda data=data: data))
        graph.add_input(name, role, View(leaves[-1], layout))

    def apply(name, *values):
        inputs = [{"dtype": "float32", "shape": [16]}] * len(values)
        nodes = [{"op": name, "args": list(range(len(values)))}]
        body = graph.bodies.add({"inputs": inputs, "nodes": nodes, "outputs": [len(values)]})
        site = graph.sites.add({"name": name, "phase": "forward"})
        views = [View(value, layout) for value in values]
        return graph.add_op(site, body, views, [Result(layout)])[1][0]

    x = count = leaves[1]
    first, second = leaves[::-1] if is_other else leaves
    for _ in range(length // 5):
        # The count keeps the chain from settling on one value.
        count = apply("add", count, leaves[0])
        x = apply("sin", apply("add", apply("add", apply("add", x, first), second), count))
    x = apply("tanh" if is_other else "sin", x)
    graph.add_output("loss", "loss", View(x, layout), None)
    write_trace(graph, path)
    return path


def time_ops(folder, repeats):
    for length in (1_000, 10_000, 100_000):
        pair = [write_chain(folder / f"{name}.h5", length, name == "b") for name in "ab"]
        replay, diff = compare(*pair, "different", repeats)
        each = 1e6 * diff / (length * math.log2(length))
        print(
            f"{length:7} ops {diff:6.2f} s, {diff / replay:4.1f}x a replay, {each:.2f} µs/(n log n)"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=["gpt2", "ops"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"gpt2": time_gpt2, "ops": time_ops}[options.subject](Path(folder), options.repeats)


if __name__ == "__main__":
    main()
