"""A trace without ops, from host memory alone, for when the device or the re-run is lost."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from nanhunt.torch import internals
from nanhunt.torch.capture.recorder import describe_run
from nanhunt.torch.checks.objects import TrainingObjects
from nanhunt.torch.core import tensors
from nanhunt.torch.watch.arguments import batch_of, rebuild_call
from nanhunt.torch.watch.saved_step import SavedStep
from nanhunt.torch.watch.snapshot import Snapshot
from nanhunt.trace.crop import Piece
from nanhunt.trace.graph import Graph, View
from nanhunt.trace.names import UniqueNames
from nanhunt.trace.writer import write_trace


class BatchOnlyTrace:
    def __init__(self, inputs: Iterable[tuple[str, str, torch.Tensor]]) -> None:
        """Each input is a role, a name and a tensor."""
        self._graph = Graph()
        names = UniqueNames()
        for role, name, tensor in inputs:
            if tensors.is_plain(tensor):
                packed = tensor.detach().contiguous()
                layout, size = tensors.layout_of(packed), packed.numel()
                piece = Piece(layout.offset, 1, size, size)
                read = partial(tensors.read_piece, packed.untyped_storage(), layout.dtype, piece)
                leaf = self._graph.add_leaf(layout.dtype, size, read)
                self._graph.add_input(names.take(name), role, View(leaf, piece.relocate(layout)))

    def write(
        self,
        path: str | os.PathLike[str],
        summary: Mapping[str, Any] | None = None,
        history: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self._graph.summary.update(describe_run())
        self._graph.amend(summary, history)
        write_trace(self._graph, path)


def batch_only_trace(
    objects: TrainingObjects, snapshot: Snapshot, saved_step: SavedStep
) -> BatchOnlyTrace:
    batch = batch_of(rebuild_call(saved_step.call, on_host=True), objects.parameter_ids)
    inputs = [("batch", name, tensor) for name, tensor in batch]
    for role, name, tensor in objects.state():
        saved = snapshot.saved_version(tensor)
        saved = tensor if saved is None and not saved_step.has_lost_state else saved
        if saved is not None and saved.is_cpu:
            inputs.append((role, name, internals.local_part(saved)))
    return BatchOnlyTrace(inputs)
