#!/usr/bin/env python3
"""`nanhunt show` on checkpoints, beside the safetensors library with PyTorch.

    python bench/checkpoints.py [MODEL ...] [--gigabytes 4]

A model is a folder, or a name on Hugging Face. Every figure of every tensor must agree, or this
exits 1. --gigabytes adds a made-up bfloat16 file of that size, with planted faults. Both sides use
one thread and a warm page cache. PyTorch's time leaves out its imports.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from helpers import report_and_peak, run_json

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
REPEATS = 5


def each_tensor(folder):
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                yield (path.name, name), file.get_tensor(name)


def figures_of(tensor):
    finite = tensor.isfinite()
    values = tensor[finite]
    return {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "nan": int(tensor.isnan().sum()),
        "posinf": int(tensor.isposinf().sum()),
        "neginf": int(tensor.isneginf().sum()),
        "first_bad": None if finite.all() else (~finite).nonzero()[0].tolist(),
        "float16_overflows": int(values.half().isinf().sum()) if values.is_floating_point() else 0,
        "max_abs": float(values.abs().max()) if values.numel() else None,
    }


def screen(folder):
    """The least that PyTorch must do: one pass, which gives the extremes and shows any NaN."""
    return [tensor.aminmax() for _, tensor in each_tensor(folder) if tensor.numel()]


def best_time(work):
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def compare(label, folder):
    report, peak = report_and_peak("show", folder, "--threads", 1)
    found = {(tensor.pop("file"), tensor.pop("name")): tensor for tensor in report["tensors"]}
    expected = {key: figures_of(tensor) for key, tensor in each_tensor(folder)}
    wrong = [key for key in found | expected if found.get(key) != expected.get(key)]
    ours = best_time(lambda: run_json("show", folder, "--threads", 1))
    theirs = best_time(lambda: screen(folder))
    print(
        f"{label}: {report['bytes'] / 1e9:.2f} GB, {report['message']}\n"
        f"  {len(wrong)} of {len(expected)} tensors differ; {ours:.3f} s, "
        f"{ours / theirs:.2f} times PyTorch's {theirs:.3f} s; peak {peak / 1e6:.0f} MB"
    )
    for key in wrong:
        print(f"  {key}: {json.dumps(found.get(key))}, not {json.dumps(expected.get(key))}")
    return bool(expected) and not wrong


def make_up(folder, gigabytes):
    torch.manual_seed(0)
    layer = torch.randn(4096, 4096).bfloat16()
    count = max(round(gigabytes * 1e9 / layer.nbytes), 4)
    tensors = {f"layers.{number}.weight": layer.clone() for number in range(count)}
    for number, value in enumerate([torch.nan, torch.inf, -torch.inf, 7e4]):
        tensors[f"layers.{number}.weight"][1000 * number, 17] = value
    save_file(tensors, folder / "model.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--gigabytes", type=float)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    agreed = []
    for model in arguments.models:
        folder = Path(model)
        if not folder.is_dir():
            folder = Path(snapshot_download(model, allow_patterns="model*.safetensors*"))
        agreed.append(compare(model, folder))
    if arguments.gigabytes:
        with tempfile.TemporaryDirectory() as folder:
            make_up(Path(folder), arguments.gigabytes)
            agreed.append(compare("made up", Path(folder)))
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
