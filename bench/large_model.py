#!/usr/bin/env python3
"""Catches and bisects a fault that is planted in a Llama with random weights.

    python bench/large_model.py                      # 1.1 billion parameters, on the CPU
    python bench/large_model.py --device cuda --hidden 4096 --layers 32 --mlp 11008 --tokens 1024

One row of the batch makes a `where` in the middle layer discard the root of a negative number. The
script states the time, the peak memory and the size of each part, for a whole trace and for one
within `--limit`. Each part runs in a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

BAD_ROW, BAD_STEP, HEAD = 1, 2, 64
UNLIMITED = 1 << 60


def build(args: argparse.Namespace) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=args.vocabulary,
        hidden_size=args.hidden,
        intermediate_size=args.mlp,
        num_hidden_layers=args.layers,
        num_attention_heads=args.hidden // HEAD,
        num_key_value_heads=max(args.hidden // HEAD // 8, 1),
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(args.device):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, args.dtype))
    if args.frozen:
        # As with LoRA, nearly all weights are frozen and the gradient passes through every layer.
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("norm" in name)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[args.optimizer]
    return model, kind(trained, lr=1e-5)


def train(args: argparse.Namespace, folder: str | None, limit: int) -> dict[str, Any]:
    import torch

    import nanhunt

    model, optimizer = build(args)
    gates = []

    def gated(module: Any, inputs: Any, hidden: Any) -> Any:
        drive = (hidden.abs() + 1) * gates[-1]
        return hidden + torch.where(drive > 0, torch.sqrt(drive), 0.0) / 64

    model.model.layers[args.layers // 2].mlp.register_forward_hook(gated)

    def step(tokens: Any, gate: Any) -> None:
        gates[:] = [gate]
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    if folder is not None:
        step = nanhunt.watch(step, path=folder, diagnosis_seconds=0, max_trace_bytes=limit)
    seconds = []
    for number in range(BAD_STEP + 1):
        tokens = torch.randint(args.vocabulary, (args.rows, args.tokens), device=args.device)
        gate = torch.ones(args.rows, 1, 1, dtype=model.dtype, device=args.device)
        gate[BAD_ROW] = -1 if number == BAD_STEP else 1
        start = time.perf_counter()
        try:
            step(tokens, gate)
        except nanhunt.NonFiniteError:
            assert number == BAD_STEP
        if args.device != "cpu":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "healthy": seconds[-2],
        "failing": seconds[-1],
        "device_peak": 0 if args.device == "cpu" else torch.cuda.max_memory_allocated(),
    }


def measured(command: list[Any]) -> dict[str, Any]:
    """The JSON that the command prints, with its time and its peak of resident memory."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    if not printed:
        sys.exit(f"{command[0]} gave no result")
    took = time.perf_counter() - start
    return {**json.loads(printed), "seconds": took, "peak": usage.ru_maxrss * 1024}


def run_training(folder: str | None, limit: int) -> dict[str, Any]:
    child = json.dumps([folder, limit])
    return measured([sys.executable, __file__, *sys.argv[1:], "--child", child])


def memory_of(run: dict[str, Any], plain: dict[str, Any] | None = None) -> str:
    parts = []
    for name, key in (("host", "peak"), ("GPU", "device_peak")):
        if run.get(key):
            added = (
                f" ({(run[key] - plain[key]) / plain['parameters']:+.2f} B each)" if plain else ""
            )
            parts.append(f"{name} {run[key] / 1e9:.2f} GB{added}")
    return ", ".join(parts)


def report(args: argparse.Namespace, plain: dict[str, Any], limit: int) -> bool:
    print("\nwhole trace" if limit == UNLIMITED else f"\nmax_trace_bytes={limit:,}")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        run = run_training(folder, limit)
        (trace,) = Path(folder).glob("*.h5")
        size = trace.stat().st_size
        print(
            f"  watch: a good step {run['healthy']:.2f} s, the failing one {run['failing']:.1f} s"
        )
        print(f"  peak memory: {memory_of(run, plain)}")
        print(f"  trace: {size / 1e9:.3f} GB ({size / plain['parameters']:.2f} B each)", flush=True)
        device = ["--device", args.replay_device]
        found = measured(["nanhunt", "bisect", trace, "--format", "json", *device])
    finding = found["findings"][0]
    print(f"  bisect on {args.replay_device}: {found['seconds']:.1f} s, {memory_of(found)}")
    print(
        f"  {finding['cause']}, rows {finding['samples']}, confirmed: {finding['confirmed']}, "
        f"fix verified: {finding['fix']['verified']}",
        flush=True,
    )
    return finding["cause"] == "unsafe-where" and finding["samples"] == [BAD_ROW] and size <= limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {
        "hidden": 2048,
        "layers": 22,
        "mlp": 5632,
        "vocabulary": 32000,
        "rows": 2,
        "tokens": 64,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--optimizer", choices=["sgd", "adamw"], default="sgd")
    parser.add_argument("--frozen", action="store_true", help="train only the norms' weights")
    parser.add_argument("--device", default="cpu", help="where to train")
    parser.add_argument("--replay-device", default="cpu", help="where to bisect")
    parser.add_argument("--limit", type=lambda text: int(float(text)), default=200_000_000)
    parser.add_argument("--only", choices=["whole", "limit"], help="make only one of the traces")
    parser.add_argument("--folder", help="for the traces (default: a temporary one)")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return print(json.dumps(train(args, *json.loads(args.child))))
    if args.rows <= BAD_ROW:
        parser.error(f"--rows must be above {BAD_ROW}")
    plain = run_training(None, UNLIMITED)
    print(
        f"{plain['parameters']:,} parameters in {args.dtype}, {args.optimizer}, "
        f"{args.rows} x {args.tokens} tokens on {args.device}\n"
        f"  PyTorch alone: a step {plain['healthy']:.2f} s, {memory_of(plain)}",
        flush=True,
    )
    limits = {"whole": UNLIMITED, "limit": args.limit}
    results = [report(args, plain, limits[name]) for name in limits if args.only in (None, name)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
