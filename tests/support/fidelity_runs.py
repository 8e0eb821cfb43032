"""Runs seeded samples of the frameworks' own op tests. `make fidelity` runs them all."""

import os
import subprocess
import sys
from pathlib import Path

FIDELITY = Path(__file__).parents[2] / "bench" / "fidelity"


def run_python(*words, **variables):
    command = [sys.executable, *map(str, words)]
    environment = os.environ | variables
    return subprocess.run(command, cwd=FIDELITY, env=environment, capture_output=True, text=True)


def assert_sample_has_no_silent_difference(suite, entries, folder):
    done = run_python("run.py", suite, "--entries", entries, "--samples", 4, "--results", folder)
    assert done.returncode == 0, done.stdout + done.stderr
    page = folder / "coverage.md"
    assert run_python("page.py", "--results", folder, "--output", page).returncode == 0
    assert f" of {entries} entries" in page.read_text()
