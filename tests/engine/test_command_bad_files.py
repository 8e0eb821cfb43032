"""A file that is no sound trace gets exit status 2 and one sentence that says why."""

import json
import os
import random

import h5py
import numpy as np
import pytest

from small_traces import (
    DEMO,
    assert_refused,
    copy_of_demo,
    edit_json_part,
    nanhunt,
    write_healthy,
)

DEMO_BYTES = DEMO.read_bytes()
with h5py.File(DEMO) as demo:
    PARTS = {name: (part.id.get_offset(), part.nbytes) for name, part in demo.items()}

each_command = pytest.mark.parametrize("command", ["bisect", "replay", "show"])


def write_with_flipped_bit(path, position, bit):
    data = bytearray(DEMO_BYTES)
    data[position] ^= 1 << bit
    path.write_bytes(data)


@each_command
def test_missing_file(command, path):
    assert_refused(nanhunt(command, path), path, "does not exist")


@each_command
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (DEMO_BYTES[:4], "truncated"),
        (DEMO_BYTES[:40], "truncated"),
        (DEMO_BYTES[: len(DEMO_BYTES) // 2], "truncated"),
        (DEMO_BYTES[:-1], "truncated"),
        (b"PK\x03\x04 a checkpoint", "not a nanhunt trace"),
        (bytes(5000), "not a nanhunt trace"),
        (b"[1, 2]", "not a nanhunt trace"),
        (b'{"learning_rate": 0.1}', "not a nanhunt trace"),
        (b'{"summary": {"format": 1}, "ops": [', "cut short"),
        ('{"summary": {"format": 1}, "ops": []}'.encode("utf-16"), "UTF-16"),
        (b'{"summary": ' + b"[" * 100_000, "nests"),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{len(value)} bytes",
)
def test_file_that_is_no_whole_trace(command, contents, cause, path):
    path.write_bytes(contents)
    assert_refused(nanhunt(command, path), path, cause)


@each_command
def test_hdf5_file_that_is_no_trace(command, path):
    with h5py.File(path, "w") as file:
        file["layers/dense/vars/0"] = np.ones((4, 2), np.float32)
        file.attrs["backend"] = "tensorflow"
    assert_refused(nanhunt(command, path), path, "HDF5 file, but not a nanhunt trace")


@each_command
@pytest.mark.parametrize("name", ["trace.h5", "trace.json"])
def test_newer_format(command, name, tmp_path):
    path = write_healthy(tmp_path / name, format=2)
    assert_refused(nanhunt(command, path), path, "version 2", "upgrade")


def test_pipe_is_refused_without_waiting_for_a_writer(path):
    os.mkfifo(path)
    assert_refused(nanhunt("bisect", path), path)


@pytest.mark.parametrize("part", [name for name in PARTS if name != "tensors"])
def test_flipped_bit_in_a_part(part, path):
    start, size = PARTS[part]
    write_with_flipped_bit(path, start + size // 2, bit=0)
    assert_refused(nanhunt("bisect", path), path, "damaged", f"'{part}'")


@pytest.mark.parametrize("command", ["bisect", "replay"])
def test_flipped_bit_in_each_tensor(command, path):
    with h5py.File(DEMO) as file:
        tensors = json.loads(file["graph"][:].tobytes())["tensors"]
    for number, tensor in enumerate(tensors):
        write_with_flipped_bit(path, PARTS["tensors"][0] + tensor["offset"], bit=0)
        assert_refused(nanhunt(command, path), path, "damaged", f"tensor {number} ")


def test_flipped_bit_in_the_hdf5_structure_is_refused_or_changes_nothing(path):
    expected = nanhunt("replay", copy_of_demo(path))
    in_parts = {at for start, size in PARTS.values() for at in range(start, start + size)}
    # Most zeros are padding, which nothing reads.
    structure = [at for at, byte in enumerate(DEMO_BYTES) if byte and at not in in_parts]
    rng, refusals = random.Random(0), 0
    for position in [*range(48), *rng.sample(structure, 100)]:
        write_with_flipped_bit(path, position, bit=rng.randrange(8))
        done = nanhunt("replay", path)
        if (done.returncode, done.stdout, done.stderr) != (1, expected.stdout, ""):
            assert_refused(done, path)
            refusals += 1
    assert refusals > 100


@pytest.mark.parametrize("part", [name for name in PARTS if name != "nanhunt_summary"])
def test_missing_part(part, path):
    with h5py.File(copy_of_demo(path), "r+") as file:
        del file[part]
    assert_refused(nanhunt("show", path), path, "damaged", f"'{part}'")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda graph: graph["tensors"][0].update(offset=1 << 40), "outside the stored data"),
        (lambda graph: graph["leaves"][0].update(size=1), "another type or size"),
        (lambda graph: graph["outputs"][0]["view"].update(offset=1 << 20), "outside value"),
        (lambda graph: graph["outputs"][1].update(name="loss"), "two outputs"),
        (lambda graph: graph["bodies"][0]["nodes"][0].update(op="teleport"), "teleport"),
        (lambda graph: graph["sites"].pop(), "does not exist"),
        (lambda graph: graph.update(raised={"op": 0}, sites=[]), "does not exist"),
        (lambda graph: graph["stacks"][0].append(10_000), "frame 10000"),
    ],
)
def test_graph_that_contradicts_itself(edit, cause, path):
    edit_json_part(copy_of_demo(path), "graph", edit)
    assert_refused(nanhunt("bisect", path), path, cause)


def test_fields_of_a_later_release_are_ignored(path):
    expected = nanhunt("bisect", copy_of_demo(path)).stdout
    edit_json_part(path, "nanhunt_summary", lambda summary: summary.update(weather="fair"))
    edit_json_part(path, "graph", lambda graph: graph["sites"][0].update(stream=[1]))
    assert nanhunt("bisect", path).stdout == expected != ""
