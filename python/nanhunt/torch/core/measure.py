"""Finds the NaN and Inf among many tensors, by one norm for each."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from nanhunt.torch import internals
from nanhunt.torch.core import tensors
from nanhunt.trace.counts import Counts

_WIDE = (torch.float32, torch.float64)


class Norms(NamedTuple):
    names: list[str]
    norms: list[float]
    bad: dict[str, Counts]

    @property
    def norm(self) -> float | None:
        return math.hypot(*self.norms) if self.norms else None


def measure(named: Iterable[tuple[str, torch.Tensor | None]], is_state: bool = False) -> Norms:
    """`is_state` says that the tensors are gradients or state. It waits once for each device."""
    groups: dict[Any, tuple[list[str], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
    for name, tensor in named:
        if tensor is None:
            continue
        # State is nearly always a plain tensor, and `plain_part` would take too long for each.
        is_usual = is_state and type(tensor) is torch.Tensor and tensor.layout is torch.strided
        part = tensor if is_usual else tensors.plain_part(tensor)
        if part is not None:
            names, parts = groups[part.device, part.dtype]
            names.append(name)
            parts.append(part)
    sizes = Norms([], [], {})
    for (device, dtype), (names, parts) in groups.items():
        if (dtype.is_floating_point or dtype.is_complex) and device.type != "meta":
            norms = _norms(parts)
            sizes.names.extend(names)
            sizes.norms.extend(norms)
            for name, part, norm in zip(names, parts, norms, strict=True):
                # The squares of finite numbers may overflow.
                if not math.isfinite(norm) and (counts := tensors.count(part)) and counts.bad:
                    sizes.bad[name] = counts
    return sizes


def _norms(parts: list[torch.Tensor]) -> list[float]:
    if parts[0].is_cpu and parts[0].dtype in _WIDE:
        # On the CPU a dot product is several times as fast as PyTorch's norm.
        flat = [x if x.ndim == 1 else x.reshape(-1) for x in parts]
        return list(map(math.sqrt, map(torch.Tensor.item, map(torch.dot, flat, flat))))
    parts = [x.float() for x in parts] if parts[0].element_size() == 1 else parts
    wide = torch.float32 if parts[0].dtype is torch.float16 else None
    return torch.Tensor.tolist(torch.stack(internals.norms_of(parts, 2, dtype=wide)))


def number_in(tensor: Any) -> float | None:
    """A Python number, or the sum of this rank's part of a real tensor."""
    if not isinstance(tensor, torch.Tensor):
        return float(tensor) if isinstance(tensor, int | float) else None
    part = tensors.plain_part(tensor)
    if part is None or part.is_complex():
        return None
    return float(torch.Tensor.item(part.sum() if part.ndim else part))


def number_in_async(tensor: torch.Tensor) -> Callable[[], float | None]:
    """Starts `number_in`. Calling the result waits for no kernel that was launched later."""
    part = tensors.plain_part(tensor)
    if part is None or not part.is_cuda:
        return lambda: number_in(tensor)
    on_host = (part.sum() if part.ndim else part).to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(part.device).record_event()

    def read() -> float | None:
        copied.synchronize()
        return number_in(on_host)

    return read
