"""Reads the pages in docs/causes, and makes programs of their examples."""

import hashlib
import json
import os
import re
import subprocess
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest

from cause_near_misses import CLEAN, NEAR_MISSES

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "docs" / "causes"
STORED = ROOT / "tests" / "causes" / "traces"
CAUSES = sorted(page.stem for page in PAGES.glob("*.md"))
TABLE = ROOT / "lib" / "causes" / "causes.inc"
SPIKE_CAUSES = sorted(re.findall(r'^SPIKE_CAUSE\(\w+, "(.*?)"', TABLE.read_text(), re.MULTILINE))
MARK = "# <-"


def marked_lines(source):
    return [n for n, line in enumerate(source.splitlines(), start=1) if MARK in line]


def with_marked_lines(source, code):
    """`source`, with `code` in place of its marked lines."""
    lines, marked = source.splitlines(), marked_lines(source)
    first, last = marked[0] - 1, marked[-1]
    indent = re.match(" *", lines[first]).group()
    lines[first:last] = textwrap.indent(code, indent).splitlines()
    return "\n".join(lines) + "\n"


class Page(NamedTuple):
    text: str
    example: str
    fixes: dict


class Example(NamedTuple):
    """A page's example in another framework than PyTorch."""

    source: str
    # If the cause cannot arise there: the page's words for that, and the program's answer instead.
    page_says: str = ""
    instead: str | None = CLEAN
    # The bad value is a parameter in this framework, so the repair is verified only as a stopgap.
    has_stopgap: bool = False
    # The report's reason, if no proof can be tried in this framework though one can in PyTorch.
    untried_because: str = ""


def read_page(cause):
    text = (PAGES / f"{cause}.md").read_text()
    # Each block is known by the first word of the line that introduces it.
    blocks = dict(re.findall(r"^(?:## )?(\w+).*\n\n```python\n((?s:.*?))```", text, re.MULTILINE))
    return Page(text, blocks.pop("Example"), blocks)


class Program(NamedTuple):
    source: str
    cause: str | None

    @property
    def digest(self):
        return hashlib.sha256(self.source.encode()).hexdigest()[:16]


class Outcome(NamedTuple):
    folder: Path
    error: Exception | None
    status: int
    report: dict
    text: str

    @property
    def causes(self):
        return [finding["cause"] for finding in self.report["findings"]]


def run_source(source, folder):
    """Runs `source` as folder/example.py, and returns the exception that ended it, if any."""
    script = folder / "example.py"
    script.write_bytes(source.encode())
    # A file that is saved while a program runs gets no patch.
    os.utime(script, (1, 1))
    variables = {"__name__": "example"}
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.chdir(folder)
        warnings.simplefilter("ignore")
        try:
            exec(compile(source, script, "exec"), variables)
        except Exception as error:
            return error.with_traceback(None)
        finally:
            # A kernel that the program installed stays in PyTorch for as long as its Library lives.
            variables.clear()
    return None


def bisect_in(folder, *traces, error=None):
    command = ["nanhunt", "bisect", *traces, "--allow-empty", "--report", "json=report.json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode in (0, 1, 3), done.stderr
    report = json.loads((folder / "report.json").read_text())
    return Outcome(folder, error, done.returncode, report, done.stdout)


def _programs():
    for cause in CAUSES:
        page = read_page(cause)
        yield f"{cause}/example", Program(page.example, cause)
        yield f"{cause}/fix", Program(with_marked_lines(page.example, page.fixes["PyTorch"]), CLEAN)
        for miss in NEAR_MISSES.get(cause, ()):
            assert miss.cause != cause
            name = re.sub(r"\W+", "-", miss.name.lower()).strip("-")
            yield f"{cause}/miss-{name}", Program(miss.applied_to(page.example), miss.cause)


# Each page's example, the example with its fix, and its near misses.
PROGRAMS = dict(_programs())
assert len(PROGRAMS) == len(list(_programs()))
