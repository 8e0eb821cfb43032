"""Reads the pages in docs/causes, and runs their examples."""

import json
import re
import subprocess
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "docs" / "causes"
CAUSES = sorted(page.stem for page in PAGES.glob("*.md"))
MARK = "# <-"


class Page(NamedTuple):
    text: str
    example: str
    fixes: dict

    @property
    def marked_lines(self):
        return [n for n, line in enumerate(self.example.splitlines(), start=1) if MARK in line]

    def with_marked_lines(self, code):
        """The example, with `code` in place of its marked lines."""
        lines = self.example.splitlines()
        first, last = self.marked_lines[0] - 1, self.marked_lines[-1]
        indent = re.match(" *", lines[first]).group()
        lines[first:last] = textwrap.indent(code, indent).splitlines()
        return "\n".join(lines) + "\n"


def read_page(cause):
    text = (PAGES / f"{cause}.md").read_text()
    # Each block is known by the first word of the line that introduces it.
    blocks = dict(re.findall(r"^(?:## )?(\w+).*\n\n```python\n((?s:.*?))```", text, re.MULTILINE))
    return Page(text, blocks.pop("Example"), blocks)


class Outcome(NamedTuple):
    folder: Path
    error: Exception | None
    status: int
    report: dict
    text: str

    @property
    def causes(self):
        return [finding["cause"] for finding in self.report["findings"]]


def run_program(source, folder):
    """Runs `source` as folder/example.py, and returns the exception that ended it, if any."""
    script = folder / "example.py"
    script.write_text(source)
    variables = {"__name__": "example"}
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.chdir(folder)
        warnings.simplefilter("ignore", UserWarning)
        try:
            exec(compile(source, script, "exec"), variables)
        except Exception as error:
            return error.with_traceback(None)
        finally:
            # A kernel that the program installed stays in PyTorch for as long as its Library lives.
            variables.clear()
    return None


def run_and_bisect(source, folder):
    error = run_program(source, folder)
    command = ["nanhunt", "bisect", "--allow-empty", "--report", "json=report.json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode in (0, 1, 3), done.stderr
    report = json.loads((folder / "report.json").read_text())
    return Outcome(folder, error, done.returncode, report, done.stdout)
