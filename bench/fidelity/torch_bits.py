#!/usr/bin/env python3
"""Lists the entries of PyTorch's OpInfo database whose bits a recording changes.

Usage: torch_bits.py [ENTRY...]
"""

import sys
from collections import Counter
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import torch_suite
from nanhunt.step.recorder import CHEAP, make_recorder
from suite import Case

SAMPLES = 12


def run(case: Case, arguments: Any, needs_gradients: bool) -> dict[str, Any]:
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor) and not needs_gradients:
            leaf.requires_grad_(False)
    try:
        return {**case.compute(arguments), "generator": torch.get_rng_state()}
    except Exception:
        return {"error": torch.zeros(())}


def bits(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The strides count, since they choose the kernels that follow. The sign of a NaN does not."""
    array = torch_suite.to_array(tensor).copy()
    array[array != array] = float("nan") if array.dtype.kind in "fc" else 0
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return array.tobytes(), [(size, stride) for size, stride in axes if size > 1 and array.size]


def differences(entry: str) -> Counter[str]:
    batches = torch_suite.batches(entry, SAMPLES)
    # MKL crashes on a NaN in the matrix.
    batches = (x for x in batches if not (x.special and entry in ("linalg.eig", "linalg.eigvals")))
    cases = [case for batch in batches if batch.dtype == "float32" for case in batch.cases]
    trials = [(case, needs) for case in cases for needs in (False, True)]
    plain = [run(case, case.arguments(), needs) for case, needs in trials]
    prepared = [(case, case.arguments(), needs) for case, needs in trials]
    recorder = make_recorder("pytorch", CHEAP)
    recorder.start()
    recorded = [run(*trial) for trial in prepared]
    recorder.stop()
    return Counter(
        f"{name.rstrip('0123456789')}{' with special values' * ('round' in case.label)}"
        for (case, _), a, b in zip(trials, plain, recorded, strict=True)
        for name in a.keys() | b.keys()
        if name not in a or name not in b or bits(a[name]) != bits(b[name])
    )


def main() -> int:
    status = 0
    # What `empty` and its kind return is arbitrary.
    for entry in sys.argv[1:] or [x for x in torch_suite.entries(SAMPLES) if "empty" not in x]:
        if found := differences(entry):
            print(entry, dict(found), flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
