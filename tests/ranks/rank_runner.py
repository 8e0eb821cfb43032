"""Runs `rank_training.py` on several ranks, with gloo on loopback.

`launch` forks them from a process that has imported PyTorch, which takes a tenth of torchrun's
time, and unlike torchrun leaves a stuck rank stuck.
"""

import atexit
import gc
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest

import nanhunt
from name_removal import take_away

SCRIPT = Path(__file__).with_name("rank_training.py")
# Far above what any run takes, and below the time limits that must not be what ends one.
SECONDS = 240
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
# What `launch` is given for each way to catch a failure.
WAYS = {"watch": {}, "record": {"record": {}}}
IS_OLDEST = importlib.metadata.version("torch").startswith("2.8.")
# For a test of something that docs/distributed.md says PyTorch 2.8 lacks.
not_on_oldest = pytest.mark.xfail(IS_OLDEST, reason="a limit of 2.8", strict=True)
PRELOADED = [
    "nanhunt.torch",
    "nanhunt.launch.boot",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
]


class Job(NamedTuple):
    folder: Path
    statuses: list
    output: str

    @property
    def traces(self):
        return self.folder / "nanhunt-traces"

    def names(self):
        return sorted(path.name for path in self.traces.glob("*.h5"))

    def result(self, rank):
        return json.loads((self.folder / f"result-{rank}.json").read_text())


def line_of(marker, script=SCRIPT):
    lines = script.read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, start=1) if line.endswith(f"# {marker}")]
    return number


def run_rank(folder, environment):
    # Collecting the objects of all that was imported would copy their pages.
    gc.freeze()
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.environ.update(environment)
    spec = importlib.util.spec_from_file_location("__main__", folder / "train.py")
    script = sys.modules["__main__"] = importlib.util.module_from_spec(spec)
    if gone := environment.get("GONE"):
        take_away(gone, folder)
    if "NANHUNT_RECORD" in environment:
        importlib.import_module("nanhunt.launch.boot").boot()
    try:
        spec.loader.exec_module(script)
    except Exception as error:
        sys.last_value = error
        traceback.print_exc()
        sys.exit(1)
    finally:
        # A forked process would leave without them.
        atexit._run_exitfuncs()


def launch(folder, size, record=None, script=SCRIPT, gone="", **plan):
    """`record` has the settings of `nanhunt record`, if the ranks are to run under its hooks.

    `gone` is a private name to take from nanhunt.
    """
    import torch.distributed

    folder.mkdir(exist_ok=True)
    shutil.copy(script, folder / "train.py")
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = ENVIRONMENT | {"PLAN": json.dumps(plan), "WORLD_SIZE": str(size), "GONE": gone}
    environment |= {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    # The fork server has a run of its own.
    environment["NANHUNT_RUN"] = json.dumps({"run": os.urandom(4).hex(), "started": time.time()})
    if record is not None:
        settings = {
            "path": str(folder / "nanhunt-traces"),
            "log": str(folder / "nanhunt-traces" / "run-run.jsonl"),
        }
        settings |= {"run": "run", "started": time.time(), **record}
        environment["NANHUNT_RECORD"] = json.dumps(settings)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
    ranks = [context.Process(target=run_rank, args=(folder, environment | x)) for x in places]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + SECONDS
    for process in ranks:
        process.join(max(deadline - time.monotonic(), 0))
    stuck = [rank for rank, process in enumerate(ranks) if process.is_alive()]
    for rank in stuck:
        ranks[rank].kill()
    output = (folder / "output").read_text()
    assert not stuck, f"ranks {stuck} hang:\n{output}"
    return Job(folder, [process.exitcode for process in ranks], output)


def torchrun(folder, size, *before, script=SCRIPT, **plan):
    """`before` is the command that torchrun runs under, if any."""
    shutil.copy(script, folder / "train.py")
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    package = {"PYTHONPATH": str(Path(nanhunt.__file__).parent.parent), "PLAN": json.dumps(plan)}
    done = subprocess.run(
        [*before, *launcher, "train.py"],
        cwd=folder,
        env=os.environ | ENVIRONMENT | package,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=2 * SECONDS,
    )
    return Job(folder, [done.returncode], done.stdout)
