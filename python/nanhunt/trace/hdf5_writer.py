"""The HDF5 form of a trace."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash
from numpy.typing import NDArray

from nanhunt.trace.graph import Graph, StoredTensor
from nanhunt.trace.json_numbers import to_json_bytes
from nanhunt.trace.sync import sync

_ALIGNMENT = 64


class _ErrorCatchingFile(io.FileIO):
    """Catches write errors and keeps them in `error`, since HDF5 may crash when it sees one."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        size = len(remaining)
        try:
            while remaining and self.error is None:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0


def write_hdf5(graph: Graph, path: Path) -> None:
    layout = {
        "libver": ("v108", "v108"),
        "alignment_threshold": 1,
        "alignment_interval": _ALIGNMENT,
    }
    with _ErrorCatchingFile(path, "w+") as raw:
        with h5py.File(raw, "w", **layout) as file:
            _write_parts(file, graph)
        if raw.error is not None:
            raise raw.error


def amend_summary(path: Path, notes: Sequence[str], **changes: Any) -> None:
    """Changes fields of a trace's summary in place, and adds the notes that it lacks."""
    with _ErrorCatchingFile(path, "r+") as raw:
        with h5py.File(raw, "r+", libver=("v108", "v108")) as file:
            summary = json.loads(file["nanhunt_summary"][()].tobytes())
            summary.update(changes, notes=list(dict.fromkeys([*summary["notes"], *notes])))
            del file["nanhunt_summary"]
            _write_json(file, "nanhunt_summary", summary)
        if raw.error is not None:
            raise raw.error
    sync(path)


def _write_parts(file: h5py.File, graph: Graph) -> None:
    _write_json(file, "nanhunt_summary", graph.summary)
    for name, column in graph.columns().items():
        _write_hashed(file, name, _narrowest(column), hashed=column)
    tables = {
        "tensors": _write_tensors(file, graph.tensors),
        "layouts": graph.layouts.entries,
        "iterations": graph.iterations.entries,
    }
    _write_json(file, "graph", graph.json() | tables)


def _write_hashed(file: h5py.File, name: str, data: NDArray[Any], hashed: NDArray[Any]) -> None:
    dataset = file.create_dataset(name, data=data)
    dataset.attrs["xxh3"] = np.uint64(xxhash.xxh3_64_intdigest(hashed.data))


def _write_json(file: h5py.File, name: str, value: Any) -> None:
    data = np.frombuffer(to_json_bytes(value), np.uint8)
    _write_hashed(file, name, data, hashed=data)


def _narrowest(column: NDArray[Any]) -> NDArray[Any]:
    if column.dtype.kind == "i":
        largest = np.abs(column).max(initial=0)
        for dtype in (np.int8, np.int16, np.int32):
            if largest <= np.iinfo(dtype).max:
                return column.astype(dtype)
    return column


def _write_tensors(file: h5py.File, tensors: list[StoredTensor]) -> list[dict[str, Any]]:
    offsets = [0]
    for tensor in tensors:
        offsets.append(offsets[-1] + -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT)
    blob = file.create_dataset("tensors", shape=(offsets[-1],), dtype=np.uint8)
    entries = []
    for tensor, offset in zip(tensors, offsets, strict=False):
        data = tensor.read()
        if data.nbytes != tensor.nbytes:
            raise ValueError(f"a tensor of {tensor.nbytes} bytes gave {data.nbytes}")
        if data.size:
            blob[offset : offset + data.size] = data
        digest = xxhash.xxh3_64_hexdigest(data.data)
        entries.append({**tensor.json(), "offset": offset, "xxh3": digest})
        # Freed before the next is read, so that the host never holds two tensors.
        del data
    return entries
