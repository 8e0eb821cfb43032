"""Time and peak memory of `nanhunt bisect` on long attention and on large logits, beside PyTorch.

Each case plants one fault, which `bisect` must name and confirm. PyTorch's figures are those of the
same step in a process of its own: its warm time, and the memory that it adds to the imports' own.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HEADS, FEATURES, VOCABULARY = 8, 64, 32_000
WIDTH = HEADS * FEATURES

# What each case must be diagnosed as, and the op at which.
CASES = {
    "before": ("log-of-nonpositive", "log"),
    "scores": ("overflow", "attention"),
    "gradient": ("overflow", "attention"),
    "after": ("unsafe-where", "div"),
    "mask": ("nonfinite-input", "attention"),
    "grouped": ("overflow", "attention"),
    "logits": ("fully-masked-softmax", "softmax"),
    "logits-gradient": ("unsafe-where", "div"),
}


def attention_step(torch, case, length, options):
    """One causal layer, on a batch of one sequence."""
    layer = torch.nn.Linear(WIDTH, 3 * WIDTH, **options)
    x = torch.rand(1, length, WIDTH, **options) + 0.5
    token = length // 3
    mask = None
    if case == "before":
        x[0, token, 5] = -1
    if case in ("scores", "grouped"):
        x[0, token] *= 1e20
    if case == "mask":
        mask = torch.zeros(1, 1, 1, length, **options)
        mask[..., -length // 8 :] = -torch.inf
        mask[..., token] = torch.nan
    offset = torch.ones(1, 1, length, 1, **options)
    if case == "after":
        offset[0, 0, token] = -1e4
    if case == "gradient":
        offset[0, 0, token] = 1e38

    def step():
        layer.zero_grad()
        parts = layer(x.log() if case == "before" else x).view(1, length, 3, HEADS, FEATURES)
        q, k, v = parts.permute(2, 0, 3, 1, 4)
        if case == "grouped":
            k, v = k[:, :2], v[:, :2]
        if case == "gradient":
            v = v + 1
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=case == "grouped"
        )
        if case == "gradient":
            loss = ((out - out.detach()) * offset).sum()
        elif case == "after":
            drive = out.abs() + offset
            loss = torch.where(drive > 0, torch.sqrt(drive), 0.0).mean()
        else:
            loss = out.tanh().mean()
        loss.backward()

    return {"x": x} if mask is None else {"x": x, "mask": mask}, step


def logits_step(torch, case, length, options):
    head = torch.nn.Linear(FEATURES, VOCABULARY, **options)
    scale = torch.nn.Parameter(torch.ones(FEATURES, **options))
    x = torch.rand(length, FEATURES, **options) + 0.5
    labels = torch.randint(VOCABULARY, (length,), device=options["device"])
    hidden = torch.zeros(length, 1, dtype=torch.bool, device=options["device"])
    if case == "logits":
        hidden[length // 3] = True
    else:
        x[length // 3, 5] = -1

    def step():
        head.zero_grad()
        scale.grad = None
        drive = x * scale
        logits = head(torch.where(drive > 0, torch.sqrt(drive), 0.0))
        logits.masked_fill_(hidden, -torch.inf)
        torch.nn.functional.cross_entropy(logits, labels).backward()

    return {"x": x, "labels": labels, "hidden": hidden}, step


def train(case, length, path, options):
    """Runs in a process of its own, so that its peak is the step's."""
    import torch

    import nanhunt

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    on_gpu = options.device != "cpu"
    torch.ones(2, requires_grad=True).sum().backward()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    make = logits_step if case.startswith("logits") else attention_step
    batch, step = make(
        torch, case, length, {"device": options.device, "dtype": getattr(torch, options.dtype)}
    )
    clock = time.process_time if options.cpu_time else time.perf_counter
    for _ in range(2):
        start = clock()
        step()
        if on_gpu:
            torch.cuda.synchronize()
        seconds = clock() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    if on_gpu:
        peak = torch.cuda.max_memory_allocated()
    with nanhunt.record(path) as trace:
        for name, tensor in batch.items():
            trace.input(name, tensor)
        step()
    print(json.dumps([seconds, peak]))


def bisect(path, options):
    """Gives the first finding, the seconds and the peak memory of the host in bytes."""
    words = ["--format", "json", "--threads", str(options.threads), "--device", options.device]
    start = time.perf_counter()
    with subprocess.Popen(["nanhunt", "bisect", path, *words], stdout=subprocess.PIPE) as command:
        report = command.stdout.read()
        usage = os.wait4(command.pid, 0)[2]
    seconds = usage.ru_utime + usage.ru_stime if options.cpu_time else time.perf_counter() - start
    return json.loads(report)["findings"][0], seconds, usage.ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; the default is all")
    parser.add_argument("--lengths", type=int, nargs="+", help="4096, or 1024 for logits")
    parser.add_argument("--device", default="cpu", help="of both PyTorch and the replay")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--cpu-time", action="store_true", help="for a machine with other work")
    parser.add_argument("--keep", type=Path, help="a folder to leave the traces in")
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        case, length, path = options.train
        return train(case, int(length), path, options)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")

    print(f"{'':16}{'length':>7}{'PyTorch':>21}{'bisect':>21}")
    wrong = 0
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases or CASES:
            for length in options.lengths or [1024 if case.startswith("logits") else 4096]:
                path = (options.keep or Path(scratch)) / f"{case}-{length}.h5"
                child = [sys.executable, *sys.argv, "--train", case, str(length), path]
                done = subprocess.run(child, stdout=subprocess.PIPE, check=True)
                own_seconds, own_peak = json.loads(done.stdout)
                finding, seconds, peak = bisect(path, options)
                cause, op = CASES[case]
                found = finding["cause"], finding["op"]["name"]
                right = found[0] == cause and op in found[1] and finding["confirmed"]
                wrong += not right
                print(
                    f"{case:16}{length:7}{own_seconds:10.2f} s{own_peak / 1e9:6.2f} GB"
                    f"{seconds:10.2f} s{peak / 1e9:6.2f} GB   {found[0]}, "
                    + ("confirmed" if right else f"WRONG: {found[1]}, {finding['confirmed']}"),
                    flush=True,
                )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
