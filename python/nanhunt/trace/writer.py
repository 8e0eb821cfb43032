"""Writes a trace so that its path never holds half a file."""

import os
import uuid
from pathlib import Path

from nanhunt.trace.graph import Graph
from nanhunt.trace.hdf5_writer import write_hdf5
from nanhunt.trace.text_writer import write_text


def write_trace(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes the text form if the path ends in `.json`, and HDF5 otherwise."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    write = write_text if path.suffix == ".json" else write_hdf5
    try:
        write(graph, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
