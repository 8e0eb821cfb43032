"""Writes a trace within its size limit, and so that its path never holds half a file."""

import os
import uuid
from pathlib import Path

from nanhunt.trace.dtypes import DType
from nanhunt.trace.graph import Graph
from nanhunt.trace.hdf5_writer import write_hdf5
from nanhunt.trace.json_numbers import to_json_bytes
from nanhunt.trace.sync import sync, sync_folder
from nanhunt.trace.text_writer import write_text
from nanhunt.trace.trim import around_birth, without_needless_state, without_tensors

# Upper bounds: a tensor's overhead in the file, and a number's length in the text form.
_BYTES_PER_TENSOR = 256
_LONGEST_NUMBER = 25
# For notes, also those that are added after the file has been written.
_SPARE_BYTES = 8 << 10


def write_trace(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes the text form if the path ends in `.json`, and HDF5 otherwise."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        _write_within_limit(graph, temporary, is_text=path.suffix == ".json")
        # Flushed before the rename, or a crash of the host could leave a partial file at `path`.
        sync(temporary)
        temporary.replace(path)
        sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def _write_within_limit(graph: Graph, path: Path, is_text: bool) -> None:
    def write(version: Graph) -> int:
        (write_text if is_text else write_hdf5)(version, path)
        # A summary that is amended is stored a second time.
        return path.stat().st_size + len(to_json_bytes(graph.summary)) + _SPARE_BYTES

    def cost(dtype: DType, size: int) -> int:
        unit = (_LONGEST_NUMBER + 2 * dtype.is_complex) << dtype.is_complex
        return size * (unit if is_text else dtype.itemsize) + _BYTES_PER_TENSOR

    whole = without_needless_state(graph)
    least = sum(2 * x.size if is_text else x.nbytes for x in whole.tensors)
    if least <= graph.max_bytes and write(whole) <= graph.max_bytes:
        return
    bare = without_tensors(graph)
    fixed_bytes = write(bare) + _BYTES_PER_TENSOR // 2 * len(bare.tensors)
    partial = around_birth(graph, fixed_bytes, cost)
    enough = fixed_bytes + sum(cost(tensor.dtype, tensor.size) for tensor in whole.tensors)
    megabytes = -(-enough // 1_000_000)
    partial.summary["notes"].append(f"A limit of {megabytes} MB would keep all that replay needs.")
    write(partial)
