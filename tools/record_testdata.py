#!/usr/bin/env python3
"""Runs a script and keeps its traces, with nothing of this machine in them.

    tools/record_testdata.py examples/unsafe_where.py testdata/demo.h5
    tools/record_testdata.py testdata/programs/spike.py testdata/release-X/spike
    torchrun --nproc-per-node 3 tools/record_testdata.py testdata/programs/ranks.py FOLDER
    nanhunt record -o FOLDER -- tools/record_testdata.py testdata/programs/loader.py FOLDER

A script that has a `train_step` runs under `watch`. Any other's `main` is given the path, which is
a trace or a folder.
"""

import argparse
import importlib
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import nanhunt
from nanhunt.trace import writer

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = [Path(sysconfig.get_path("purelib")), Path(sysconfig.get_path("stdlib")), ROOT]
MAX_BYTES = 200_000


def portable_name(file):
    for folder in (*FOLDERS, Path.cwd()):
        if Path(file).is_relative_to(folder):
            return str(Path(file).relative_to(folder))
    return file


def make_portable(graph):
    if "host" in graph.summary:
        graph.summary["host"] = "localhost"
    if "notes" in graph.summary:
        graph.summary["notes"] = [note.replace(f"{ROOT}/", "") for note in graph.summary["notes"]]
    frames = graph.frames.entries
    for frame in frames:
        frame["file"] = portable_name(frame["file"])
    runners = ("tools/", "tests/")
    own = {number for number, frame in enumerate(frames) if frame["file"].startswith(runners)}
    for stack in graph.stacks.entries:
        stack[:] = [number for number in stack if number not in own]
    return graph


def portably(write):
    return lambda graph, path: write(make_portable(graph), path)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("trace", type=Path)
    options = parser.parse_args()
    sys.path.insert(0, str(options.script.resolve().parent))
    script = importlib.import_module(options.script.stem)
    with (
        mock.patch.object(writer, "write_hdf5", portably(writer.write_hdf5)),
        mock.patch.object(writer, "write_text", portably(writer.write_text)),
    ):
        if hasattr(script, "train_step"):
            script.train_step = nanhunt.watch(script.train_step, path=options.trace)
            try:
                script.main()
            except Exception as error:  # The script is meant to fail.
                print(f"the script stopped with {type(error).__name__}")
        else:
            script.main(options.trace)
    files = options.trace.iterdir() if options.trace.is_dir() else [options.trace]
    size = sum(file.stat().st_size for file in files)
    if size > MAX_BYTES:
        raise SystemExit(f"{options.trace} has {size} bytes, over the limit of {MAX_BYTES}")


if __name__ == "__main__":
    main()
