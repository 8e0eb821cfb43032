"""Asks the `nanhunt` command about a trace, within a time limit."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

_VERDICT_STATUSES = (0, 1, 3)
# The share of the time that is reserved for a second try, without a replay.
_QUICK_SHARE = 0.2


class Diagnosis(NamedTuple):
    text: str
    report: dict[str, Any] | None = None


def diagnose(traces: Sequence[Path], seconds: float) -> Diagnosis:
    """Takes one trace, or one for each rank."""
    paths, trace = list(map(str, traces)), traces[0] if len(traces) == 1 else traces[0].parent
    advice = f"For the diagnosis, run: nanhunt bisect {trace}"
    if seconds <= 0:
        return Diagnosis(advice)
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), *os.get_exec_path()]
    command = shutil.which("nanhunt", path=os.pathsep.join(folders))
    if command is None:
        return Diagnosis(f"The nanhunt command is not on the PATH. {advice}")
    try:
        try:
            return _bisect([command, "bisect", *paths], seconds * (1 - _QUICK_SHARE))
        except subprocess.TimeoutExpired:
            quick = _bisect([command, "bisect", "--no-replay", *paths], seconds * _QUICK_SHARE)
            proofs = f"The replay ran out of time. For the proofs, run: nanhunt bisect {trace}"
            return quick._replace(text=f"{quick.text}\n{proofs}")
    except subprocess.TimeoutExpired:
        return Diagnosis(f"The diagnosis took over {seconds:g} s and was stopped. {advice}")
    except (OSError, ValueError) as failure:
        return Diagnosis(f"The diagnosis failed: {failure}. {advice}")


def _bisect(command: list[str], seconds: float) -> Diagnosis:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        done = subprocess.run(
            [*command, "--report", f"json={report}"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=seconds,
        )
        if done.returncode not in _VERDICT_STATUSES:
            raise ValueError(done.stderr.strip() or f"exit status {done.returncode}")
        return Diagnosis(done.stdout.rstrip(), json.loads(report.read_bytes()))
