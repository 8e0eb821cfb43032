"""Safetensors files for tests: those that the library writes, and those that it never would."""

import json
import struct

import numpy as np
import safetensors

from schema_checks import assert_valid
from small_traces import nanhunt


def save(path, arrays, metadata=None):
    """An array stands for itself, and a pair for (the library's name of a type, its storage)."""
    specs = {}
    for name, array in arrays.items():
        dtype, data = array if isinstance(array, tuple) else (array.dtype.name, array)
        assert data.flags.c_contiguous
        specs[name] = safetensors.TensorSpec(
            dtype=dtype, shape=data.shape, data_ptr=data.ctypes.data, data_len=data.nbytes
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.serialize_file(specs, path, metadata)
    return path


def save_sharded(folder):
    """Three shards, of which the last has a NaN. Gives the index."""
    shards = {}
    for number, (name, value) in enumerate({"a": 1, "b": 7e4, "c": np.nan}.items(), start=1):
        shards[name] = f"model-{number:05}-of-00003.safetensors"
        save(folder / shards[name], {name: np.float32([2, value])})
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 24}, "weight_map": shards}, indent=2))
    return index


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def file_bytes(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def show(path, *options, **run_options):
    """The report, with its tensors by name."""
    done = nanhunt("show", path, "--format", "json", *options, **run_options)
    assert done.stderr == ""
    report = json.loads(done.stdout)
    assert_valid(report, "report", "show_checkpoint")
    assert done.returncode == {"clean": 0, "found": 1}[report["verdict"]]
    return {**report, "by_name": {tensor["name"]: tensor for tensor in report["tensors"]}}
