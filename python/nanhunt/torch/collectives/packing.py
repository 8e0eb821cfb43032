"""FSDP2's ops that pack tensors for a collective, rewritten as copies that blame can follow."""

from collections.abc import Callable
from typing import Any

import torch

from nanhunt.torch.core.operators import OperatorInfo


def _pack_shards(
    all_gather_inputs: list[torch.Tensor],
    all_gather_output: torch.Tensor,
    inp_split_sizes: list[int],
    all_gather_input_numel: int,
    rank: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    own = all_gather_output.narrow(0, all_gather_input_numel * rank, all_gather_input_numel)
    for place, shard in zip(own.split(inp_split_sizes), all_gather_inputs, strict=True):
        place.copy_(shard)
    return own, all_gather_output


def _unpack(
    all_gather_output: torch.Tensor,
    all_gather_input_split_sizes: list[int],
    out: list[torch.Tensor],
    dim: int = 0,
) -> None:
    parts = all_gather_output.split(all_gather_input_split_sizes, dim)
    for place, part in zip(out, parts, strict=True):
        place.copy_(part)


def _pack_gradients(
    tensors: list[torch.Tensor], num_chunks: int, out: torch.Tensor, **_: Any
) -> None:
    rows, start = out.view(num_chunks, -1), 0
    for tensor in tensors:
        width = -(-len(tensor) // num_chunks) * tensor.shape[1:].numel()
        flat, padding = tensor.reshape(-1), width * num_chunks - tensor.numel()
        padded = torch.cat([flat, flat.new_zeros(padding)]) if padding else flat
        rows.narrow(1, start, width).copy_(padded.view(num_chunks, width))
        start += width


_EXPANSIONS: dict[str, Callable[..., Any]] = {
    "fsdp.all_gather_copy_in": _pack_shards,
    "fsdp.split_with_sizes_copy": _unpack,
    "fsdp.chunk_cat": _pack_gradients,
    "fsdp.chunk_cat_mixed_dtype": _pack_gradients,
}


def as_copies(info: OperatorInfo, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    """A function that does what the op does, from its named arguments. None if it stays opaque."""
    expansion = _EXPANSIONS.get(info.name)
    if expansion is _pack_gradients and (arguments["dim"] or arguments.get("num_leading_dims")):
        return None
    return None if expansion is _pack_shards and len(arguments) != 5 else expansion
