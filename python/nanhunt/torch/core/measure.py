"""Finds the NaN and Inf among many tensors, by one norm for each."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from nanhunt.torch import internals
from nanhunt.torch.core import tensors
from nanhunt.trace.counts import Counts
from nanhunt.trace.source import is_user_file, local_variables

_WIDE = (torch.float32, torch.float64)
_MAX_FRAMES = 4
_MAX_ITEMS = 64


class Sizes(NamedTuple):
    names: list[str]
    norms: list[float]
    bad: dict[str, Counts]

    @property
    def norm(self) -> float | None:
        return math.hypot(*self.norms) if self.norms else None


def measure(named: Iterable[tuple[str, torch.Tensor | None]], is_state: bool = False) -> Sizes:
    """It waits for each device once."""
    groups: dict[Any, tuple[list[str], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
    for name, tensor in named:
        if tensor is None:
            continue
        # Most are gradients or statistics, for which the full test would take too long.
        is_usual = is_state and type(tensor) is torch.Tensor and tensor.layout is torch.strided
        part = tensor if is_usual else tensors.plain_part(tensor)
        if part is not None:
            names, parts = groups[part.device, part.dtype]
            names.append(name)
            parts.append(part)
    sizes = Sizes([], [], {})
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
        # BLAS is several times as fast there as PyTorch's own norm.
        flat = [x if x.ndim == 1 else x.reshape(-1) for x in parts]
        return list(map(math.sqrt, map(torch.Tensor.item, map(torch.dot, flat, flat))))
    parts = [x.float() for x in parts] if parts[0].element_size() == 1 else parts
    wide = torch.float32 if parts[0].dtype is torch.float16 else None
    return torch.Tensor.tolist(torch.stack(internals.norms_of(parts, 2, dtype=wide)))


def number_in(tensor: Any) -> float | None:
    """The sum of this rank's part of a real tensor."""
    if not isinstance(tensor, torch.Tensor):
        return float(tensor) if isinstance(tensor, int | float) else None
    part = tensors.plain_part(tensor)
    if part is None or part.is_complex():
        return None
    return float(torch.Tensor.item(part.sum() if part.ndim else part))


def number_soon(tensor: torch.Tensor) -> Callable[[], float | None]:
    """`number_in` for later. It then waits for none of the kernels that were launched since."""
    part = tensors.plain_part(tensor)
    if part is None or not part.is_cuda:
        return lambda: number_in(tensor)
    on_host = (part.sum() if part.ndim else part).to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(part.device).record_event()

    def read() -> float | None:
        copied.synchronize()
        return number_in(on_host)

    return read


def variables_near(frame: FrameType | None) -> Iterator[torch.Tensor]:
    """The tensors that the user's innermost functions hold, whatever they are called."""
    frames = 0
    while frame is not None and frames < _MAX_FRAMES:
        if frame.f_globals.get("__package__", None) in ("nanhunt.catch", "nanhunt.torch.watch"):
            # What lies beyond is outside the step.
            return
        if is_user_file(frame.f_code.co_filename):
            frames += 1
            for _, value in local_variables(frame):
                yield from tensors_held_by(value)
        frame = frame.f_back


def tensors_held_by(value: Any) -> Iterator[torch.Tensor]:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(dict.values(value))
    elif issubclass(kind, list | tuple):
        items = list(value[-_MAX_ITEMS:])
    elif issubclass(kind, torch.Tensor) or kind.__module__ == "builtins":
        items = [value]
    else:
        items = (
            list(object.__getattribute__(value, "__dict__").values()) if kind.__dictoffset__ else []
        )
    return (item for item in items[-_MAX_ITEMS:] if issubclass(type(item), torch.Tensor))
