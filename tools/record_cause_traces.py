#!/usr/bin/env python3
"""Writes the files that are generated from the causes' pages.

These are the traces of the programs that are new or have changed, the snapshot of each new cause,
and the list of causes in the report's schema.
"""

import json
import re
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

from cause_pages import CAUSES, PROGRAMS, ROOT, STORED, bisect_in
from nanhunt.trace import writer
from nanhunt.trace.text_writer import write_text
from page_runs import run_program
from record_testdata import make_portable
from snapshots import SNAPSHOTS, without_varying_parts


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


def add_snapshot(cause, trace_name):
    """An existing snapshot stays, so that a changed report fails its test."""
    snapshot = SNAPSHOTS / f"{cause}.txt"
    if not snapshot.exists():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "trace.json").write_bytes((STORED / cause / "example.json").read_bytes())
            text = bisect_in(Path(folder), "trace.json").text.replace("trace.json", trace_name)
            snapshot.write_text(without_varying_parts(text, folder))


def list_causes_in_schema():
    schema = ROOT / "schemas" / "report.schema.json"
    text = schema.read_text()
    if json.loads(text)["$defs"]["cause"]["examples"] != CAUSES:
        names = textwrap.wrap(json.dumps(CAUSES)[1:-1], 112, break_on_hyphens=False)
        listed = "".join(f"\n        {line}" for line in names) + "\n      "
        examples = r'("cause": \{[^}]*?"examples": \[)[^]]*'
        schema.write_text(re.sub(examples, lambda found: found[1] + listed, text, count=1))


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
    for cause in CAUSES:
        add_snapshot(cause, index[f"{cause}/example"]["trace"])
    list_causes_in_schema()


if __name__ == "__main__":
    main()
