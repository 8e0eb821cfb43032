"""Shared by the tests of TensorFlow and Keras."""

import json
import multiprocessing
import subprocess

import numpy as np
import pytest
import tensorflow as tf

import nanhunt
from helpers import read_graph
from nanhunt.catch import exits
from record_runner import run_script


def recording(path):
    return nanhunt.record(path, framework="tensorflow")


def end_with_an_error():
    """As when nothing catches an exception."""
    exits.note_exit(1)
    exits.run_last_checks()


def normal(*shape, seed=0, dtype="float32"):
    return tf.constant(np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype))


def ops_of(path):
    """The ops of a trace in the text form, each with its site's fields and its user's line."""
    trace = json.loads(path.read_text())
    ops = []
    for op in trace["ops"]:
        site = trace["sites"][op["site"]]
        frames = [trace["frames"][number] for number in trace["stacks"][site["stack"]]]
        line = next((frame["line"] for frame in frames if frame.get("user", True)), None)
        ops.append({**op, **site, "line": line})
    return ops


def names_with_role(path, kind, role):
    return [entry["name"] for entry in read_graph(path)[kind] if entry["role"] == role]


def same_bits(first, second):
    pairs = zip(first, second, strict=True)
    return all(np.asarray(one).tobytes() == np.asarray(other).tobytes() for one, other in pairs)


def run_forked(folder, script, settings=None):
    """Gives the status and the output. A fork saves the seconds that TensorFlow's import takes."""
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(script)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "keras"])
    process = context.Process(target=run_script, args=(folder, settings))
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode, (folder / "output").read_text()


def record_forked(folder, script, *options):
    """`nanhunt record` waits for a shell, which lends its settings and takes on the status."""
    folder.mkdir(exist_ok=True)
    shell = 'printf "%s\\n" "$NANHUNT_RECORD"; read status; exit "$status"'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = ["nanhunt", "record", "-o", "traces", *options, "--", "sh", "-c", shell]
    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as record:
        status, output = run_forked(folder, script, record.stdout.readline())
        output += record.communicate(f"{status}\n")[0]
    return record.returncode, output


def quick_only(names, *quick):
    """The others are left to the full suite."""
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.full]) for name in names]
