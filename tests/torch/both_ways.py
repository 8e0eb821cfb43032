"""Runs a script that uses `nanhunt.watch`, as it is or under the hooks of `nanhunt record`."""

import json
import multiprocessing
import textwrap

import pytest

from nanhunt.torch import internals
from record_runner import run_script

both_ways = pytest.mark.parametrize("way", ["watch", "record"])
needs_compiled_code = pytest.mark.skipif(
    internals.names.release < (2, 10), reason="a documented limit of PyTorch 2.8 and 2.9"
)


def run_text(folder, way, text, **options):
    """Gives the folder of traces. `options` are those of `nanhunt record`."""
    (folder / "train.py").write_text(text)
    traces = folder / "nanhunt-traces"
    settings = {"path": str(traces), "run": "r", "started": 1, "log": str(traces / "run-r.jsonl")}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["nanhunt.torch"])
    arguments = folder, json.dumps(settings | options) if way == "record" else None
    process = context.Process(target=run_script, args=arguments)
    process.start()
    process.join(300)
    print((folder / "output").read_text())
    return traces


def run(folder, way, script, library=""):
    """The script can import `library` as an installed module."""
    installed = folder / "site-packages"
    installed.mkdir()
    (installed / "library.py").write_text("import torch\n" + textwrap.dedent(library))
    start = f"import sys; sys.path.append({str(installed)!r})\nimport library, nanhunt, torch\n"
    return run_text(folder, way, start + "torch.manual_seed(0)\n" + script)
