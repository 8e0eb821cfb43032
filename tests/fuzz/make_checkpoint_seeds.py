"""Writes small checkpoints, and their headers alone, as seeds for the checkpoint fuzzer."""

import sys
from pathlib import Path

import numpy as np

from checkpoints import save, save_sharded

folder = Path(sys.argv[1])
save_sharded(folder)
arrays = {
    "matrix": np.zeros((2, 3), np.float16),
    "scalar": np.zeros((), np.int64),
    "empty": np.zeros((0, 2), np.complex64),
    "packed": ("float4_e2m1fn_x2", np.zeros(2, np.uint8)),
}
save(folder / "mixed.safetensors", arrays, {"format": "pt"})
for path in list(folder.glob("*.safetensors")):
    path.with_suffix(".header").write_bytes(path.read_bytes()[8:])
