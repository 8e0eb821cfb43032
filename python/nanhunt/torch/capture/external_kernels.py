"""Finds the operands of kernels outside PyTorch's dispatcher: Triton's, and those of extensions.

Memory that such a kernel has written is logged as the result of an opaque op on those operands.
"""

from collections.abc import Iterable

import torch

from nanhunt.torch import internals
from nanhunt.torch.capture.memory import Memory, StorageView
from nanhunt.torch.core.log import CallSite, Ref

# Launches with no op between them look like one. So a result's operands are only the tensors whose
# addresses were taken near its own.
_MAX_NEIGHBOURS = 16


class ExternalKernels:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        # The operands of the current launch, and the length of the log when the last was added.
        self._operands: list[Ref] = []
        self._logged: int | None = None

    def end(self) -> None:
        self._logged = None

    def note_address(self, tensor: torch.Tensor, site: CallSite) -> None:
        """Addresses that are taken with no op or allocation between them belong to one launch."""
        memory = self._memory
        if self._logged != len(memory.calls):
            self._operands = []
        slot, operands = memory.slot(tensor.untyped_storage()), self._operands
        if slot.launch is not operands:
            if slot.allocated_at is None or slot.launch is not None:
                operands.append(memory.read(tensor))
            else:
                # A hash could miss the write: reused memory may hold the same bytes already.
                slot.fingerprint = None
            memory.expose(tensor, site)
            near = slice(max(len(operands) - _MAX_NEIGHBOURS, 0), len(operands) + _MAX_NEIGHBOURS)
            slot.launch, slot.sources = operands, lambda: operands[near]
        self._logged = len(memory.calls)

    def note_allocation(
        self, tensor: torch.Tensor, site: CallSite, held: Iterable[torch.Tensor]
    ) -> None:
        """C++ code takes addresses unseen, so its Python caller's tensors count as its operands."""
        memory, found = self._memory, []
        for candidate in filter(memory.was_used, filter(torch.is_floating_point, held)):
            slot = memory.slot(StorageView.of(candidate).storage)
            # What the same call has allocated is another result, or a workspace.
            is_filled = slot.allocated_at is None or slot.allocated_at.node != site.node
            if slot.awaited is None and (is_filled or internals.is_computed(candidate)):
                found.append(memory.read(candidate))
        if sources := list(dict.fromkeys(found))[: 2 * _MAX_NEIGHBOURS]:
            memory.slot(tensor.untyped_storage()).sources = lambda: sources
