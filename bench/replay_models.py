"""Times `nanhunt replay` and `bisect`, as whole processes, against PyTorch's warm eager step.

They take turns, with the same number of threads. `bisect` gets a gradient fault in the middle of
the model, and must confirm it and verify its fix. It needs 10 GB of memory and 4 GB of disk.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchvision
import transformers
from torch.utils.flop_counter import FlopCounterMode

import nanhunt


def gpt2():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    tokens = torch.randint(model.config.vocab_size, (4, 256))
    return model, "transformer.h.6.mlp", tokens, lambda: model(tokens, labels=tokens).loss


def resnet18():
    model = torchvision.models.resnet18()
    images, labels = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    cross_entropy = torch.nn.functional.cross_entropy
    return model, "layer2.1", images, lambda: cross_entropy(model(images), labels)


def llama_bfloat16():
    """Small, since PyTorch's bfloat16 products are very slow on a processor that lacks the type."""
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=4,
        num_attention_heads=8,
    )
    model = transformers.LlamaForCausalLM(config)
    tokens = torch.randint(config.vocab_size, (2, 128))

    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            return model(tokens, labels=tokens).loss

    return model, "model.layers.2.mlp", tokens, loss


MODELS = {make.__name__: make for make in (gpt2, resnet18, llama_bfloat16)}


def add_gradient_fault(module, args, output):
    """An unsafe `where` on a few elements, which leaves the loss finite."""
    offset = torch.ones(output.shape[:3] + (1,) * (output.dim() - 3))
    offset[1, 2, 3] = -1e4
    drive = output.abs() + offset
    return output + torch.where(drive > 0, torch.sqrt(drive), 0.0)


class Training:
    def __init__(self, name):
        torch.manual_seed(0)
        self.model, self.middle, self.batch, self.loss = MODELS[name]()
        self.optimizer = torch.optim.AdamW(self.model.train().parameters())

    def step(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()

    def record(self, path):
        with nanhunt.record(path) as trace:
            trace.input("batch", self.batch)
            self.step()

    def record_fault(self, path):
        self.model.get_submodule(self.middle).register_forward_hook(add_gradient_fault)
        self.record(path)


def clock(cpu_time):
    if not cpu_time:
        return time.perf_counter()
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def run_command(*words):
    """Gives the report and the peak memory in bytes."""
    # A child starts with its parent's peak, so the measuring parent must be small.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    )
    command = [sys.executable, "-S", "-c", measure, "nanhunt", *map(str, words), "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(done.stdout), int(done.stderr) * 1024


def replay(path, threads):
    report, _ = run_command("replay", path, "--threads", threads)
    if not report["reproduced"] or report["ops"]["opaque"]:
        raise SystemExit(f"the replay did not recompute the step: {report}")


def bisect(path, threads):
    report, peak = run_command("bisect", path, "--threads", threads)
    finding = report["findings"][0]
    if not (finding["confirmed"] and finding["fix"]["verified"]):
        raise SystemExit(f"bisect proved nothing: {finding}")
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine with other work")
    parser.add_argument("--keep", type=Path, help="a folder to leave the two traces in")
    options = parser.parse_args()

    def seconds(work, *args):
        start = clock(options.cpu_time)
        work(*args)
        return clock(options.cpu_time) - start

    torch.set_num_threads(options.threads)
    training = Training(options.model)
    with FlopCounterMode(display=False) as flops:
        training.step()
    training.step()
    eager_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    square = torch.ones(2048, 2048)
    blas_peak = 2 * 2048**3 / min(seconds(torch.mm, square, square) for _ in range(5))

    times = {"step": [], "replay": [], "bisect": []}
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        healthy, faulty = (folder / f"{options.model}-{kind}.h5" for kind in ("healthy", "faulty"))
        training.record(healthy)
        for _ in range(options.repeats):
            times["step"].append(seconds(training.step))
            times["replay"].append(seconds(replay, healthy, options.threads))
        training.record_fault(faulty)
        peaks = []
        for _ in range(options.repeats):
            times["bisect"].append(seconds(lambda: peaks.append(bisect(faulty, options.threads))))

    step = statistics.median(times["step"])
    print(f"{options.model}, {options.threads} threads, median of {options.repeats}")
    times["float32 products at the BLAS peak"] = [flops.get_total_flops() / blas_peak]
    for name, samples in times.items():
        median = statistics.median(samples)
        print(f"{name:34} {median:6.2f} s  {median / step:5.2f}x")
    print(
        f"{'peak memory of bisect':34} {max(peaks) / 1e9:6.2f} GB {max(peaks) / eager_peak:5.2f}x"
    )


if __name__ == "__main__":
    main()
