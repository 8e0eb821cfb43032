"""Takes numbers from tensors without waiting for their device."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from nanhunt.torch import internals, tensors

# To guess what a pass over tensors costs a device, which the host's clock does not see.
_DEVICE_BYTES_PER_SECOND = 5e11


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


class Numbers:
    """Scalars that were asked for, on their way to the host."""

    def __init__(self, scalars: list[torch.Tensor]) -> None:
        self._values: list[float] | None = None
        self._event: Any = None
        if is_on_host(scalars[0]):
            self._values = [scalar.item() for scalar in scalars]
            return
        stacked = torch.stack(scalars)
        self._host = stacked.to("cpu", non_blocking=stacked.is_cuda)
        if stacked.is_cuda:
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(stacked.device))

    def ready(self) -> bool:
        return self._event is None or self._event.query()

    def read(self) -> list[float]:
        if self._values is None:
            if self._event is not None:
                self._event.synchronize()
            self._values = self._host.tolist()
        return self._values


class Size(NamedTuple):
    name: str
    norm: float
    # The largest magnitude, or a finite bound on it. Unlike the norm it cannot overflow.
    peak: float


class Gauge:
    """The checks of one step."""

    def __init__(self) -> None:
        self.device_seconds = 0.0
        self._asked: list[Numbers] = []

    def ready(self) -> bool:
        return all(numbers.ready() for numbers in self._asked)

    def ask(self, scalars: list[torch.Tensor]) -> Numbers:
        """The scalars share a device and a type."""
        self._asked.append(Numbers(scalars))
        return self._asked[-1]

    def measure(self, named: Iterable[tuple[str, torch.Tensor | None]]) -> "Sizes":
        groups: dict[Any, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        for name, tensor in named:
            part = None if tensor is None else tensors.plain_part(tensor)
            if (
                part is not None
                and part.numel()
                and (part.is_floating_point() or part.is_complex())
            ):
                groups[part.device, part.dtype].append((name, part))
        with torch.no_grad():
            return Sizes([self._measure_group(group) for group in groups.values()])

    def _measure_group(
        self, group: list[tuple[str, torch.Tensor]]
    ) -> tuple[list[str], Numbers, Numbers]:
        names, parts = [name for name, _ in group], [part for _, part in group]
        if parts[0].element_size() == 1:
            parts = [part.float() for part in parts]
        wide = torch.float32 if parts[0].dtype is torch.float16 else None
        norms = self.ask(list(internals.norms_of(parts, 2, dtype=wide)))
        if not is_on_host(parts[0]):
            self.device_seconds += 2 * sum(x.nbytes for x in parts) / _DEVICE_BYTES_PER_SECOND
        elif all(map(math.isfinite, norms.read())):
            return names, norms, norms
        return names, norms, self.ask(list(internals.norms_of(parts, math.inf)))


class Sizes:
    def __init__(self, groups: list[tuple[list[str], Numbers, Numbers]]) -> None:
        self._groups = groups

    def read(self) -> list[Size]:
        columns = ((names, norms.read(), peaks.read()) for names, norms, peaks in self._groups)
        return [Size(*row) for group in columns for row in zip(*group, strict=True)]

    def bad(self) -> list[Size]:
        if all(math.isfinite(sum(peaks.read())) for _, _, peaks in self._groups):
            return []
        return [size for size in self.read() if not math.isfinite(size.peak)]

    def norms(self) -> dict[str, float]:
        return {size.name: size.norm for size in self.read()}

    def total_norm(self) -> float | None:
        norms = [norm for _, norms, _ in self._groups for norm in norms.read()]
        return math.hypot(*norms) if norms else None
