"""Traces that other tools or other habits have touched still work."""

import json
import os
import resource
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest

import small_traces
from helpers import bisect, first_finding
from small_traces import DEMO, assert_refused, copy_of_demo, nanhunt, write_chain, write_failing


def findings_of(path):
    return [{**finding, "trace": None} for finding in bisect(path)["findings"]]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b'"nan"', b"NaN").replace(b'"-inf"', b"-Infinity"),
    ],
    ids=["bom", "crlf", "bare numbers"],
)
def test_text_trace_saved_another_way(resave, tmp_path):
    path = write_chain(tmp_path / "trace.json", [np.nan, -np.inf], ["exp"])
    expected, text = findings_of(path), path.read_bytes()
    assert expected and resave(text) != text
    path.write_bytes(resave(text))
    assert findings_of(path) == expected


REPACKINGS = [[], ["-f", "GZIP=6"], ["-f", "SHUF", "-f", "GZIP=1"], ["-l", "CHUNK=64"]]


@pytest.mark.parametrize("options", REPACKINGS, ids=" ".join)
def test_repacked_trace(options, path):
    subprocess.run(["h5repack", *options, DEMO, path], check=True)
    assert findings_of(path) == findings_of(DEMO)


def test_damage_in_a_layout_without_checksums(path, tmp_path):
    with h5py.File(DEMO) as demo, h5py.File(tmp_path / "old.h5", "w", libver="earliest") as old:
        for name, part in demo.items():
            old.create_dataset(name, data=part[:], compression="gzip").attrs.update(part.attrs)
    sound, expected = (tmp_path / "old.h5").read_bytes(), findings_of(DEMO)
    chance = np.random.default_rng(0)
    for position in chance.integers(len(sound), size=150):
        data = bytearray(sound)
        data[position] ^= 1 << chance.integers(8)
        path.write_bytes(data)
        done = nanhunt("bisect", path, "--format", "json")
        if done.returncode == 1:
            assert [{**f, "trace": None} for f in json.loads(done.stdout)["findings"]] == expected
        else:
            assert_refused(done)


def link_to_other_file(file, data, other):
    with h5py.File(other, "w") as target:
        target["data"] = data
    file["tensors"] = h5py.ExternalLink(str(other), "data")


def store_in_other_file(file, data, other):
    other.write_bytes(data.tobytes())
    file.create_dataset("tensors", data.shape, data.dtype, external=[(str(other), 0, data.size)])


def map_other_file(file, data, other):
    with h5py.File(other, "w") as target:
        target["data"] = data
    layout = h5py.VirtualLayout(data.shape, data.dtype)
    layout[:] = h5py.VirtualSource(str(other), "data", data.shape)
    file.create_virtual_dataset("tensors", layout)


def need_a_plug_in(file, data, other):
    file.create_dataset("tensors", data=data, compression="lzf")


@pytest.mark.parametrize(
    "move", [link_to_other_file, store_in_other_file, map_other_file, need_a_plug_in]
)
def test_no_other_file_is_read(move, path, tmp_path):
    with h5py.File(copy_of_demo(path), "r+") as file:
        data = file.pop("tensors")[:]
        move(file, data, tmp_path / "other")
    assert_refused(nanhunt("bisect", path), "tensors")


def edit_text_trace(path, edit):
    trace = json.loads(write_failing(path).read_text())
    edit(trace)
    path.write_text(json.dumps(trace))
    return path


def chain_in_body(length):
    def edit(trace):
        nodes = [{"op": "abs", "args": [slot]} for slot in range(length)]
        nodes.append({"op": "log", "args": [length]})
        trace["bodies"][0].update(nodes=nodes, outputs=[length + 1])

    return edit


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t: t["leaves"][0].update(size=2**39, tensor=None), "does not fit into"),
        (lambda t: t["inputs"][0]["view"].update(shape=[2**39], strides=[0]), "does not fit into"),
        (lambda t: t["inputs"][0]["view"].update(shape=[2**32] * 2, strides=[0, 0]), "2^40"),
        (lambda t: t["inputs"][0]["view"].update(shape=[1] * 33, strides=[0] * 33), "33 axes"),
        (lambda t: t["inputs"][0]["view"].update(strides=[2**63 - 1]), "reaches outside"),
        (lambda t: t.update(deep=json.loads("[" * 100 + "]" * 100)), "nests more than"),
    ],
)
def test_trace_beyond_a_limit_is_refused(edit, words, tmp_path):
    assert_refused(nanhunt("bisect", edit_text_trace(tmp_path / "trace.json", edit)), words)


def test_long_body_needs_no_deep_stack(tmp_path):
    path = edit_text_trace(tmp_path / "trace.json", chain_in_body(20_000))
    assert first_finding(path)["cause"] == "log-of-nonpositive"


WRITER = """
import signal, sys
sys.path.insert(0, {tests!r})
from small_traces import write_chain
signal.signal(signal.SIGXFSZ, signal.{action})
write_chain("trace.h5", range(1, 20_000), ["log"])
"""


@pytest.mark.parametrize("action", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk full"])
@pytest.mark.parametrize("room", [100, 5_000, 50_000, 88_000])
def test_interrupted_writer_leaves_the_earlier_trace(action, room, tmp_path):
    earlier = write_failing(tmp_path / "trace.h5").read_bytes()
    program = WRITER.format(tests=os.path.dirname(small_traces.__file__), action=action)
    done = subprocess.run(
        [sys.executable, "-B", "-c", program],
        cwd=tmp_path,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert done.returncode == (-signal.SIGXFSZ if action == "SIG_DFL" else 1), done.stderr
    assert action == "SIG_DFL" or b"File too large" in done.stderr
    assert (tmp_path / "trace.h5").read_bytes() == earlier
    assert bisect(tmp_path)["traces"]["found"] == 1
    leftovers = list(tmp_path.glob(".*"))
    assert action == "SIG_DFL" or not leftovers
    for leftover in leftovers:
        assert_refused(nanhunt("bisect", leftover))


def test_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = nanhunt("bisect", DEMO, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, "")


def test_ctrl_c_erases_the_progress_line(path):
    write_chain(path, np.ones(2_000_000), ["digamma", "abs"] * 2000, "float64")
    screen, terminal = os.openpty()
    with subprocess.Popen(
        ["nanhunt", "replay", path, "--threads", "1"],
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        shown = b""
        while b" of " not in shown:
            shown += os.read(screen, 1000)
        process.send_signal(signal.SIGINT)
    assert process.returncode == -signal.SIGINT
    os.write(terminal, b"$")
    while not shown.endswith(b"$"):
        shown += os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)
    assert b"replaying: op" in shown
    assert shown.endswith(b"\r\x1b[K$")
