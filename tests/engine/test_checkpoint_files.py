"""`show` finds a checkpoint's files as users have them, and refuses damaged ones."""

import hashlib
import json
import os
import pickle
import shutil
import struct

import numpy as np
import pytest
import safetensors

from checkpoints import entry, file_bytes, save, save_sharded, show
from helpers import run_json
from small_traces import assert_refused, nanhunt, write_healthy

SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 548\n"
ENTRY = json.dumps(entry()).encode()
SOUND = file_bytes({"a": entry()})

DAMAGED = {
    "is empty": b"",
    "ends before its header": SOUND[:5],
    "ends within its header": SOUND[:20],
    "unfinished download": SOUND[:-1],
    "need 8 bytes, but it has 9": SOUND + b"\0",
    "starts with zeros": bytes(100),
    "limit is 100000000": struct.pack("<Q", 100_000_001) + SOUND[8:],
    "18446744073709551615 bytes": b"\xff" * 8 + SOUND[8:],
    "no safetensors file": b"<!DOCTYPE html><title>Not found</title>",
    "Git LFS pointer": LFS_POINTER.encode(),
    "malformed": file_bytes(b'{"a": ' + ENTRY),
    "UTF-8": file_bytes(b'{"\xff": ' + ENTRY + b"}"),
    "zero byte": file_bytes(b'{"a": ' + ENTRY + b"}\0}"),
    "it is no JSON object": file_bytes([]),
    '"a" is no JSON object': file_bytes({"a": 1}),
    "nests more than": file_bytes(b'{"a": {"more": ' + b"[" * 1_000_000),
    "metadata holds more than text": file_bytes({"__metadata__": {"step": 3}, "a": entry()}),
    "__metadata__ twice": file_bytes(b'{"__metadata__": {}, "__metadata__": {}}', b""),
    "dtype twice": file_bytes(b'{"a": {"dtype": "I32", ' + ENTRY[1:] + b"}"),
    "has no shape": file_bytes({"a": {"dtype": "F64", "data_offsets": [0, 8]}}),
    "text as its dtype": file_bytes({"a": entry(32)}),
    "list as its shape": file_bytes({"a": entry(shape={"rows": 2})}),
    "in its shape that is no whole number": file_bytes({"a": entry(shape=[-1, -2])}),
    "in its data_offsets that is no": file_bytes({"a": entry(offsets=[2**64 - 8, 2**64 - 1])}),
    "two data_offsets": file_bytes({"a": entry(offsets=[8])}),
    "ends before it begins": file_bytes({"a": entry(offsets=[8, 0])}),
    "more than 2^40": file_bytes({"a": entry(shape=[2**62, 4], offsets=[0, 0])}, b""),
    "more than 32 axes": file_bytes({"a": entry(shape=[2] * 70)}),
    "needs 12 bytes": file_bytes({"a": entry(shape=[3])}),
    "whole bytes": file_bytes({"a": entry("F4", [17])}),
    "overlap": file_bytes({"a": entry(), "b": entry(offsets=[4, 12])}, bytes(12)),
    "no tensor has the bytes from 0 to": file_bytes({"a": entry(offsets=[2**62, 2**62 + 8])}),
}


@pytest.fixture
def index(tmp_path):
    return save_sharded(tmp_path / "model")


def assert_whole(report):
    assert report["files"] == SHARDS
    assert [tensor["file"] for tensor in report["tensors"]] == SHARDS
    assert [tensor["nan"] for tensor in report["tensors"]] == [0, 0, 1]


@pytest.mark.parametrize("words", DAMAGED)
def test_a_damaged_file_is_refused_as_the_library_refuses_it(words, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(DAMAGED[words])
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(DAMAGED[words])
    assert_refused(nanhunt("show", path), path, words)
    assert_refused(nanhunt("show", tmp_path), path, words)


def test_a_second_tensor_of_one_name_cannot_hide_the_first(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(file_bytes(b'{"a": ' + ENTRY + b', "\\u0061": ' + ENTRY + b"}"))
    assert_refused(nanhunt("show", path), '"a" twice')


@pytest.mark.parametrize("size", [ord("{"), 0x0280, 0x088B1F], ids=["JSON", "pickle", "gzip"])
def test_a_header_whose_size_spells_another_format(size, tmp_path):
    header = {"__metadata__": None, "a": {**entry(), "later": [{"shape": 1}]}}
    path = tmp_path / "blob"
    path.write_bytes(file_bytes((" " + json.dumps(header)).encode().ljust(size)))
    assert len(safetensors.deserialize(path.read_bytes())) == 1
    assert show(path)["elements"] == 2


def test_shards_by_index_or_folder(index):
    for path in (index, index.parent, f"{index.parent}/"):
        assert_whole(show(path))
    for path in (index.name, "."):
        assert_whole(show(path, cwd=index.parent))
    assert f"c  float32[2]  in {SHARDS[2]}" in nanhunt("show", index).stdout
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    assert_whole(show(index))
    variant = index.rename(index.with_name("model.safetensors.index.fp16.json"))
    assert_whole(show(variant))
    variant.unlink()
    assert_whole(show(index.parent))


def test_one_shard_says_that_there_are_more(index):
    report = show(index.with_name(SHARDS[0]))
    assert report["verdict"] == "clean"
    assert "one of 3 shards" in report["notes"][0]


def test_the_hugging_face_cache(index, tmp_path):
    cache = tmp_path / "models--some--model"
    snapshot, blobs = cache / "snapshots/0a1b", cache / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for file in list(index.parent.iterdir()):
        blob = file.rename(blobs / hashlib.sha256(file.read_bytes()).hexdigest())
        (snapshot / file.name).symlink_to(f"../../blobs/{blob.name}")
    assert_whole(show(snapshot))
    assert_whole(show(snapshot / index.name))
    assert show(cache)["files"] == [f"snapshots/0a1b/{name}" for name in SHARDS]
    blob = (snapshot / SHARDS[2]).resolve()
    assert show(blob)["verdict"] == "found"
    assert_refused(nanhunt("show", (snapshot / index.name).resolve()), "snapshots/")
    os.truncate(blob, blob.stat().st_size - 1)
    assert_refused(nanhunt("show", blob), "cut short")
    blob.unlink()
    assert_refused(nanhunt("show", snapshot), SHARDS[2])


def test_a_folder_is_checked_whole_and_says_what_is_not(index):
    folder = index.parent
    for name in ("adapter.sft", "vae/model.safetensors", ".git/lfs/objects/0a1b"):
        save(folder / name, {"a": np.float16([np.inf])})
    (folder / "optimizer.pt").write_bytes(pickle.dumps({}))
    (folder / "linked").symlink_to(folder.parent)
    (folder / "._model.safetensors").write_bytes(b"\0\5\x16\7")
    (folder / "config.json").write_text("{}")
    report = show(folder)
    assert report["files"] == [*SHARDS, "adapter.sft", "vae/model.safetensors"]
    assert report["nonfinite_tensor_count"] == 3
    assert [note.split()[-1] for note in report["notes"]] == ["optimizer.pt", "linked"]


def test_a_folder_with_a_trace_still_means_the_trace(index):
    trace = write_healthy(index.with_name("step-3.h5"))
    assert run_json("show", index.parent)["trace"] == str(trace)


def test_a_missing_shard(index):
    index.with_name(SHARDS[2]).unlink()
    for path in (index, index.parent):
        assert_refused(nanhunt("show", path), "lacks 1 of its 3 shards", SHARDS[2])
    index.unlink()
    assert_refused(nanhunt("show", index.parent), "lacks 1 of its 3 shards")


def test_the_index_decides_how_many_shards_there_are(index):
    index.with_name(SHARDS[2]).unlink()
    index.write_text(json.dumps({"weight_map": {"a": SHARDS[0], "b": SHARDS[1]}}))
    assert show(index.parent)["files"] == SHARDS[:2]


def test_a_shard_that_is_something_else(index):
    shard = index.with_name(SHARDS[1])
    shard.write_text(LFS_POINTER)
    assert_refused(nanhunt("show", index), shard, "git lfs pull")
    shard.unlink()
    os.mkfifo(shard)
    assert_refused(nanhunt("show", index), shard, "not a regular file")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"d": SHARDS[0]}, f'puts "d" in "{SHARDS[0]}", which lacks it'),
        ({"a": SHARDS[1], "b": SHARDS[0]}, f'does not put "a" in "{SHARDS[0]}"'),
        ({"a": f"../model/{SHARDS[0]}"}, "no file in the index's folder"),
        ({"a": f"/{SHARDS[0]}"}, "no file in the index's folder"),
        ({"a": f"{SHARDS[0]}\0"}, "no file in the index's folder"),
        ({"a": ""}, "no file in the index's folder"),
        ({"a": [SHARDS[0]]}, "no file name"),
    ],
)
def test_an_index_that_is_wrong(change, words, index):
    shards = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": shards | change}))
    assert_refused(nanhunt("show", index), index, words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"weight_map": {"a": "x", "a": "y"}}', '"a" twice'),
        ('{"weight_map": {"a": "x"}, "weight_map": {}}', "weight_map twice"),
        ('{"weight_map": {}}', "no weight_map"),
        ('{"weight_map": ["x"]}', "no JSON object"),
        ('{"weight_map": {"a": "x', "cut short"),
        ("[" * 100, "nests more than"),
        (LFS_POINTER, "git lfs pull"),
    ],
)
def test_a_damaged_index(text, words, index):
    index.write_text(text)
    assert_refused(nanhunt("show", index.parent), index, words)


def test_an_index_beyond_the_limit(index):
    os.truncate(index, 100_000_001)
    assert_refused(nanhunt("show", index), "too large for an index")


@pytest.mark.parametrize("command", ["show", "bisect"])
def test_pickled_shards_are_to_be_converted(command, tmp_path):
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "pytorch_model-00001-of-00001.bin"}}))
    assert_refused(nanhunt(command, index), "never loaded", "safetensors.torch.save_file")


@pytest.mark.parametrize("command", ["bisect", "replay", "reduce", "audit"])
def test_other_commands_point_to_show(command, index):
    for path in (index, index.parent, index.with_name(SHARDS[0])):
        done = nanhunt(command, path, "-o", index.with_name("output.json"))
        assert_refused(done, path, "a checkpoint", "`nanhunt show`")


@pytest.mark.parametrize(
    "options", [["--ops"], ["--scopes"], ["--op", 0], ["--tensor", "a"], ["--precision", "float32"]]
)
def test_options_for_a_trace_are_refused(options, index):
    assert_refused(nanhunt("show", index, *options), "need a trace")


def test_no_output_replaces_a_checkpoint(index, tmp_path):
    blob = shutil.copy(index.with_name(SHARDS[0]), tmp_path / "blob")
    for path in (index, index.with_name(SHARDS[0]), blob):
        before = path.read_bytes()
        assert_refused(nanhunt("show", index, "-o", path), "will not be overwritten")
        assert path.read_bytes() == before
    report = index.with_name("report.json")
    for _ in range(2):
        assert nanhunt("show", index.parent, "--report", f"json={report}").returncode == 1
    assert json.loads(report.read_text())["files"] == SHARDS
