"""Reads real tensors and storages, on any device."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from nanhunt.torch import internals
from nanhunt.trace.counts import Counts
from nanhunt.trace.crop import Piece
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Layout

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.value) for dtype in DType}
DTYPES: dict[torch.dtype, DType] = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

_SPARSE_LAYOUTS = (
    torch.sparse_coo,
    torch.sparse_csr,
    torch.sparse_csc,
    torch.sparse_bsr,
    torch.sparse_bsc,
)

# The type of device that runs ahead of the host, and whose memory is scarce.
GPU = "cuda"
# Counting needs up to 9 bytes of device memory for each element, so it goes in chunks.
_CHUNK_ELEMENTS = 1 << 20
# The cache is bounded, since shapes may differ in every batch.
_MAX_METADATA = 16384


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Metadata:
    """A tensor without its memory."""

    layout: Layout
    dtype: torch.dtype
    device: torch.device
    # Cached, since the layout would compute them at each use.
    end: int
    is_dense: bool
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of_layout(cls, layout: Layout, device: torch.device, *flags: bool) -> "Metadata":
        return cls(layout, TORCH_DTYPES[layout.dtype], device, layout.end, layout.is_dense, *flags)


_metadata: dict[tuple[Any, ...], Metadata | None] = {}


def cached_metadata(tensor: torch.Tensor) -> Metadata | None:
    """One shared object for all equal layouts. None for complex and most non-plain tensors."""
    try:
        key = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.device
        return None if tensor.is_neg() or not internals.has_storage(tensor) else _metadata[key]
    except RuntimeError:
        return None
    except KeyError:
        if len(_metadata) >= _MAX_METADATA:
            _metadata.clear()
    is_usual = tensor.dtype in DTYPES and not (tensor.is_complex() or tensor.is_meta)
    found = Metadata.of_layout(_read_layout(tensor), tensor.device) if is_usual else None
    return _metadata.setdefault(key, found)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a trace can hold the tensor: a strided view of memory, of a known type."""
    if tensor.layout is not torch.strided or tensor.dtype not in DTYPES:
        return False
    if tensor.is_meta or tensor.is_nested:
        return False
    is_subclass = type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter
    if is_subclass and (torch.nn.parameter.is_lazy(tensor) or internals.has_python_key(tensor)):
        return False
    if not internals.has_own_memory(tensor) or internals.is_zero_tensor(tensor):
        return False
    return not internals.is_freed(tensor)


def is_on_gpu(item: torch.Tensor | torch.UntypedStorage) -> bool:
    return item.device.type == GPU


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Waiting for the device would break the capture."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_storable(tensor: torch.Tensor) -> bool:
    """Whether it is plain, or sharded with a plain part on this rank."""
    return is_plain(internals.local_part(tensor))


def plain_part(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor, its local shard or its sparse values. None if a trace can hold none of them."""
    tensor = internals.local_part(tensor)
    if tensor.layout in _SPARSE_LAYOUTS:
        tensor = internals.sparse_values(tensor)
    return tensor if is_plain(tensor) else None


def named_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested lists and dicts, each named by its path."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from named_tensors(f"{name}.{key}" if name else str(key), item)
    elif dataclasses.is_dataclass(type(value)) and not callable(value):
        fields = getattr(value, "__dict__", {})
        tensors = {key: item for key, item in fields.items() if isinstance(item, torch.Tensor)}
        yield from named_tensors(name, tensors)


def storage_key_of(tensor: torch.Tensor) -> int:
    return internals.storage_key(internals.local_part(tensor).untyped_storage())


def layout_of(tensor: torch.Tensor) -> Layout:
    metadata = cached_metadata(tensor)
    return _read_layout(tensor) if metadata is None else metadata.layout


def _read_layout(tensor: torch.Tensor) -> Layout:
    dtype, shape = DTYPES[tensor.dtype], tuple(tensor.shape)
    if 0 in shape:
        return Layout.row_major(dtype, shape)
    return Layout(dtype, shape, tensor.stride(), tensor.storage_offset())


def flat_view(storage: torch.UntypedStorage, dtype: DType = DType.UINT8) -> torch.Tensor:
    empty = torch.empty(0, dtype=TORCH_DTYPES[dtype], device=storage.device)
    return empty.set_(storage, 0, (storage.nbytes() // dtype.itemsize,))


def view_of(storage: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    empty = torch.empty(0, dtype=TORCH_DTYPES[layout.dtype], device=storage.device)
    return empty.set_(storage, layout.offset, layout.shape, layout.strides)


def host_copy(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)


def overwrite(live: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    """Puts the saved bytes back into a live storage."""
    if live.nbytes() < saved.nbytes():
        live.resize_(saved.nbytes())
    now, before = flat_view(live)[: saved.nbytes()], flat_view(saved)
    # Data may lie in a file that is mapped read-only, where a write would crash.
    if not (now.is_cpu and before.is_cpu and torch.equal(now, before)):
        now.copy_(before)


def _as_array(data: torch.Tensor) -> NDArray[np.uint8]:
    # `Tensor.numpy` would forbid the program to resize the storage ever after.
    return np.from_dlpack(data).view(np.uint8) if data.numel() else np.empty(0, np.uint8)


def read_piece(storage: torch.UntypedStorage, dtype: DType, piece: Piece) -> NDArray[np.uint8]:
    """Copies only if the piece has gaps or is on another device."""
    unit = dtype.itemsize
    shape, strides = (piece.rows, piece.width * unit), (piece.pitch * unit, 1)
    rows = flat_view(storage).as_strided(shape, strides, piece.start * unit)
    return _as_array(rows.contiguous().cpu().view(-1))


def fingerprint(storage: torch.UntypedStorage) -> int:
    """A hash of the contents, to notice writes from outside PyTorch."""
    data = flat_view(storage)
    if data.is_cpu:
        return xxhash.xxh3_64_intdigest(_as_array(data).data)
    # A sum, taken on the device, misses a mere reordering but spares the transfer.
    whole_words = data.numel() // 8 * 8
    return int(data[:whole_words].view(torch.int64).sum() + data[whole_words:].sum())


def count(tensor: torch.Tensor) -> Counts | None:
    """The tensor's NaN and Inf. None for a type that is always finite."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    if tensor.numel() == 0:
        return Counts(max_abs=0.0)
    if tensor.is_floating_point() and tensor.element_size() > 1:
        lowest, highest = extremes(tensor)
        if math.isfinite(lowest) and math.isfinite(highest):
            return Counts(max_abs=max(abs(lowest), abs(highest)))
    # The partial counts stay on the device, so that there is only one wait.
    tallies, sizes = zip(*map(_count_chunk, _chunks(tensor)), strict=True)
    nan, posinf, neginf = torch.Tensor.tolist(torch.stack(tallies).sum(0))
    max_abs = None if tensor.is_complex() else float(torch.stack(sizes).max())
    return Counts(nan, posinf, neginf, max_abs)


def extremes(tensor: torch.Tensor) -> list[Any]:
    """The least and the greatest element, or NaN twice. It waits for the device once."""
    if tensor.is_cpu and tensor.is_contiguous():
        return [torch.Tensor.item(extreme) for extreme in torch.aminmax(tensor)]
    # `aminmax` copies what is not contiguous.
    parts = [tensor] if tensor.is_contiguous() else _chunks(tensor)
    found = torch.stack([extreme for part in parts for extreme in torch.aminmax(part)])
    return torch.Tensor.tolist(found if len(found) == 2 else torch.stack(torch.aminmax(found)))


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel() <= _CHUNK_ELEMENTS:
        yield tensor
        return
    axis = max((x for x in range(tensor.ndim) if tensor.shape[x] > 1), key=tensor.stride)
    rows = max(_CHUNK_ELEMENTS * tensor.shape[axis] // tensor.numel(), 1)
    for part in tensor.split(rows, axis):
        yield from _chunks(part)


def _count_chunk(chunk: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its NaN, +Inf and -Inf, and the size of its largest finite element."""
    if chunk.is_complex():
        real, imaginary = torch.view_as_real(chunk.resolve_conj()).unbind(-1)
        chunk = torch.where(imaginary.isnan() | real.isfinite(), imaginary, real)
    elif chunk.element_size() == 1:
        chunk = chunk.float()
    tallies = [
        test(chunk).count_nonzero() for test in (torch.isnan, torch.isposinf, torch.isneginf)
    ]
    return torch.stack(tallies), chunk.nan_to_num(0, 0, 0).abs_().max()
