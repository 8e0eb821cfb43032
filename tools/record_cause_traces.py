#!/usr/bin/env python3
"""Stores text traces of those programs of the causes' pages that are new or have changed."""

import json
import tempfile
from pathlib import Path
from unittest import mock

from cause_pages import PROGRAMS, STORED
from nanhunt.trace import writer
from nanhunt.trace.text_writer import write_text
from page_runs import run_program
from record_testdata import make_portable


def record(source, target):
    """Gives the path that the program wrote its trace to, if it did."""
    write_hdf5 = writer.write_hdf5

    def write_both(graph, path):
        write_hdf5(graph, path)
        write_text(make_portable(graph), target)

    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(writer, "write_hdf5", write_both),
    ):
        run_program(source, Path(folder))
        return next((str(path.relative_to(folder)) for path in Path(folder).rglob("*.h5")), None)


def main():
    index_file = STORED / "index.json"
    before = json.loads(index_file.read_text()) if index_file.exists() else {}
    index = {}
    for name, program in PROGRAMS.items():
        index[name] = before.get(name, {})
        if index[name].get("digest") != program.digest:
            trace = record(program.source, STORED / f"{name}.json")
            index[name] = {"digest": program.digest, "trace": trace}
    for name in before:
        if not index.get(name, {}).get("trace"):
            (STORED / f"{name}.json").unlink(missing_ok=True)
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in index.items())
    index_file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
