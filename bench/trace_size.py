#!/usr/bin/env python3
"""What a failing step costs under `nanhunt.watch`, in host memory and on disk.

    python bench/trace_size.py [memory] [size] [update] [limit] [--faults unsafe-where ...]

The model has 50 million float32 parameters, and trains with AdamW. A missed target exits 1.
"""

import argparse
import json
import math
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import nanhunt

ROWS, BAD_ROW, BAD_STEP = 32, 5, 3
MOST_MEMORY, MOST_ON_DISK, LIMIT = 8, 4.5, 40_000_000
PARTS = ["memory", "size", "update", "limit"]


class Fault(NamedTuple):
    cause: str
    # What the middle of the model adds to its activations `h`. `gate` is 1 but in the bad row.
    term: Callable[[Tensor, Tensor], Tensor] = lambda h, gate: 0 * gate
    gate: float = 1
    # Called with the training just before the bad step.
    spoil: Callable[["Training"], object] = lambda training: None
    options: dict[str, Any] = {}  # noqa: RUF012


def positive(h: Tensor, gate: Tensor) -> Tensor:
    return (h.abs() + 1) * gate


def where_sqrt(h: Tensor, gate: Tensor) -> Tensor:
    drive = positive(h, gate)
    return torch.where(drive > 0, drive.sqrt(), 0.0)


def unit_vector(h: Tensor, gate: Tensor) -> Tensor:
    gated = h * gate
    return gated / gated.norm(dim=1, keepdim=True)


def masked_mean(h: Tensor, gate: Tensor) -> Tensor:
    mask = (gate > 0).expand_as(h)
    return (h * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)


def inflate_gradient(training: "Training") -> None:
    """It is finite, and its square is not."""
    weight = training.model.late[4].weight
    weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor([1500]), 1e25))


def kill_unit(training: "Training") -> None:
    """In one large weight alone, so that no small tensor shows the same fault.

    Its gradient and moments are 0, and epsilon no longer keeps the update from 0 / 0.
    """
    layer = training.model.late[2]
    layer.weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor([900]), 0))
    for name in ("exp_avg", "exp_avg_sq"):
        training.optimizer.state[layer.weight][name][900] = 0
    training.optimizer.param_groups[0]["eps"] = 0


def spoil_weight(training: "Training") -> None:
    training.model.early[6].weight.data[1000, 3] = math.nan


FAULTS = {
    "unsafe-where": Fault("unsafe-where", where_sqrt, -1),
    "singular-gradient": Fault("singular-gradient", lambda h, g: positive(h, g).sqrt(), 0),
    "log": Fault("log-of-nonpositive", lambda h, g: positive(h, g).log(), 0),
    "sqrt": Fault("domain-error", lambda h, g: positive(h, g).sqrt(), -1),
    "exp": Fault("exp-overflow", lambda h, g: positive(h, g).exp() / 100, 200),
    "unit-vector": Fault("divide-by-zero", unit_vector, 0),
    "masked-mean": Fault("empty-reduction", masked_mean, 0),
    "masked-log": Fault("masked-multiply", lambda h, g: positive(h, g).log() * (g > 0), 0),
    "softmax": Fault(
        "fully-masked-softmax", lambda h, g: h.masked_fill(g <= 0, -math.inf).softmax(1), 0
    ),
    "half": Fault("low-precision-overflow", lambda h, g: positive(h, g).half().float(), 1e5),
    "half-norm": Fault(
        "low-precision-underflow", lambda h, g: positive(h, g).half().square().log().float(), 1e-5
    ),
    "batch": Fault("nonfinite-input", lambda h, g: g, math.nan),
    "label": Fault("label-out-of-range", spoil=lambda x: x.labels[BAD_ROW].fill_(x.width)),
    "weight": Fault("nonfinite-state", spoil=spoil_weight),
    "update-square": Fault("overflow", spoil=inflate_gradient),
    "update-epsilon": Fault("divide-by-zero", spoil=kill_unit),
    "update-foreach": Fault("divide-by-zero", spoil=kill_unit, options={"foreach": True}),
}


class Model(nn.Module):
    def __init__(self, width: int, fault: Fault) -> None:
        super().__init__()
        self.early, self.late = (
            nn.Sequential(*(x for _ in range(6) for x in (nn.Linear(width, width), nn.Tanh())))
            for _ in range(2)
        )
        self.term = fault.term

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        h = self.early(x)
        return self.late(h + self.term(h, gate))


class Training:
    def __init__(self, fault: Fault, width: int) -> None:
        torch.manual_seed(0)
        self.fault, self.width, self.model = fault, width, Model(width, fault)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, **fault.options)
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self.labels = torch.randint(width, (ROWS,))

    def step(self, x: Tensor, gate: Tensor, labels: Tensor) -> None:
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(x, gate), labels).backward()
        self.optimizer.step()

    def run(self, folder: str | None, **options: Any) -> None:
        """Without a folder, it goes unwatched."""
        step = self.step
        if folder is not None:
            step = nanhunt.watch(step, path=folder, diagnosis_seconds=0, **options)
        for number in range(BAD_STEP + 1):
            gate = torch.ones(ROWS, 1)
            if number == BAD_STEP:
                gate[BAD_ROW] = self.fault.gate
                self.fault.spoil(self)
            try:
                step(torch.randn(ROWS, self.width), gate, self.labels.clone())
            except (nanhunt.NonFiniteError, IndexError):
                return


def in_child(*arguments: object) -> dict[str, Any]:
    """A process of its own has a peak of its own, and an exit at which a refusal is written."""
    command = [sys.executable, __file__, "--child", json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def child(name: str, width: int, folder: str | None, options: dict[str, Any]) -> None:
    training = Training(FAULTS[name], width)
    training.run(folder, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"peak": peak, "parameters": training.parameters}))


def bisect(folder: str) -> tuple[int, dict[str, Any]]:
    """The size of the folder's trace, and its first finding."""
    (trace,) = Path(folder).glob("*.h5")
    done = subprocess.run(["nanhunt", "bisect", trace, "--format", "json"], capture_output=True)
    findings = json.loads(done.stdout)["findings"]
    return trace.stat().st_size, findings[0] if findings else {}


def update_fault(width: int) -> None:
    """It has no target: the state from before the update must be copied to be recorded."""
    with tempfile.TemporaryDirectory() as folder:
        watched = in_child("update-epsilon", width, folder, {})
        added = watched["peak"] - in_child("update-epsilon", width, None, {})["peak"]
        (trace,) = Path(folder).glob("*.h5")
        count = watched["parameters"]
        print(
            f"a fault of the update: watch adds {added / count:.0f} B for each parameter, and its "
            f"trace has {trace.stat().st_size / count:.0f} B"
        )


def gradient_fault(width: int, parts: list[str]) -> bool:
    is_met = True
    with tempfile.TemporaryDirectory() as folder:
        watched = in_child("unsafe-where", width, folder, {})
        count = watched["parameters"]
        print(f"{count:,} parameters")
        if "memory" in parts:
            plain = in_child("unsafe-where", width, None, {})["peak"]
            added = (watched["peak"] - plain) / count
            print(
                f"host memory: PyTorch alone {plain / 1e6:.0f} MB; watch adds {added:.2f} B for "
                f"each parameter (target: {MOST_MEMORY})"
            )
            is_met = added <= MOST_MEMORY
        if "size" in parts:
            size, finding = bisect(folder)
            print(
                f"trace: {size / count:.2f} B for each parameter (target: {MOST_ON_DISK}); "
                f"{finding['cause']}, confirmed: {finding['confirmed']}, rows {finding['samples']}"
            )
            is_proved = finding["confirmed"] is True and finding["samples"] == [BAD_ROW]
            is_met &= is_proved and size <= MOST_ON_DISK * count
    return is_met


def within_limit(width: int, names: list[str], limit: int) -> bool:
    print(f"\nmax_trace_bytes={limit:,}\n{'fault':18}{'MB':>6}  {'phase':10}{'rows':6}cause")
    right = 0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            in_child(name, width, folder, {"max_trace_bytes": limit})
            size, finding = bisect(folder)
        cause, planted = finding.get("cause"), FAULTS[name].cause
        right += size <= limit and cause == planted
        rows = ",".join(map(str, finding.get("samples") or "-"))
        miss = "" if cause == planted else f", not {planted}"
        print(f"{name:18}{size / 1e6:6.1f}  {finding.get('phase', ''):10}{rows:6}{cause}{miss}")
    print(f"{right} of {len(names)} within the limit, with the right cause")
    return right == len(names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--width", type=int, default=2048, help="of each of the 12 layers")
    parser.add_argument("--limit", type=int, default=LIMIT)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return child(*json.loads(args.child))
    parts = args.parts or PARTS
    if not set(parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    is_met = {"memory", "size"}.isdisjoint(parts) or gradient_fault(args.width, parts)
    if "update" in parts:
        update_fault(args.width)
    is_met &= "limit" not in parts or within_limit(args.width, args.faults, args.limit)
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
