"""The CUDA backend under the emulator of tests/cpp/emulator. Use it with the `emulator` fixture."""

import shutil
from pathlib import Path

BUILD = Path(shutil.which("nanhunt")).resolve().parent
PLUGIN = BUILD / "tests" / "libemulated_cuda.so"
# As in emulator.h.
PLAIN, REVERSED, SMALL, NAN_KERNEL, FLAKY, IMPRECISE_KERNEL = (f"cuda:{n}" for n in range(6))
