"""The device on which ops run one by one, and what it does differently from the others."""

from typing import Any

import jax

# XLA's kernels need scratch space, and free memory is fragmented.
_MARGIN = 2


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def current() -> Any:
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def keeps_denormals() -> bool:
    return current().platform == "gpu"


def has_tf32() -> bool:
    """NVIDIA's GPUs have it from compute capability 8.0 on."""
    major = str(getattr(current(), "compute_capability", "")).partition(".")[0]
    return current().platform == "gpu" and major.isdigit() and int(major) >= 8


def has_room(nbytes: int) -> bool:
    memory = current().memory_stats() or {}
    limit = memory.get("bytes_limit")
    return not limit or _MARGIN * nbytes <= limit - memory["bytes_in_use"]
