"""`nanhunt record` as a command: output, the hooks, launchers and the real scripts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import nanhunt
from helpers import first_finding

PACKAGE_FOLDER = str(Path(nanhunt.__file__).parent.parent)
BENCH = Path(__file__).parents[2] / "bench" / "accuracy"
FAILING = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(9):
    print("step", step)
    (model(torch.ones(2)) / (3 - step)).backward()
    optimizer.step()
"""


def environment(*first):
    return {**os.environ, "PYTHONPATH": os.pathsep.join([*map(str, first), PACKAGE_FOLDER])}


def record(folder, *arguments, **options):
    options = {"env": environment(), "capture_output": True, "text": True, **options}
    return subprocess.run(["nanhunt", "record", *arguments], cwd=folder, timeout=300, **options)


def test_output_input_arguments_and_status_are_the_commands(tmp_path):
    code = "import sys; print(input(), sys.argv[1:]); sys.stderr.write('oh'); sys.exit(7)"
    done = record(tmp_path, "--", sys.executable, "-c", code, "[a,b]", "", "--", "-o", input="in")
    assert (done.returncode, done.stdout, done.stderr) == (
        7,
        "in ['[a,b]', '', '--', '-o']\n",
        "oh",
    )


def test_existing_sitecustomize_runs_and_nothing_heavy_is_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'theirs'")
    code = "import sys, sitecustomize as s; print(s.mark, 'numpy' in sys.modules, sys.path[1])"
    done = record(tmp_path, "--", sys.executable, "-c", code, env=environment(tmp_path))
    assert (done.returncode, done.stdout) == (3, f"theirs False {tmp_path}\n")
    assert "no step" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "no-such-command"], "no-such-command cannot be run"),
        (["--keep-every", "0", "--", "true"], "--keep-every must be at least 1"),
        (["--from-step", "-1", "--", "true"], "--from-step cannot be negative"),
        (["--on-failure", "raise", "--", "true"], "--on-failure"),
        ([], "COMMAND"),
    ],
)
def test_wrong_usage(arguments, message, tmp_path):
    done = record(tmp_path, *arguments)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_python_without_the_package(tmp_path):
    (tmp_path / "nanhunt.py").write_text("raise ImportError('not installed')")
    done = record(tmp_path, "--", sys.executable, "-c", "print(1)", env=environment(tmp_path))
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{sys.executable} cannot import the nanhunt package" in done.stderr


def test_module_under_a_launcher_that_would_go_on(tmp_path):
    (tmp_path / "train.py").write_text(FAILING)
    done = record(tmp_path, "--", "sh", "-c", f"{sys.executable} -m train; exec sleep 250")
    assert done.returncode == 4
    assert done.stdout.startswith("step 0\nstep 1\nstep 2\nstep 3\nerror[divide-by-zero]")
    assert first_finding(tmp_path / "nanhunt-traces")["step"] == 3


@pytest.mark.full
def test_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(FAILING)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    assert record(tmp_path, "-o", "one.h5", "--", *launcher, "train.py").returncode == 4
    assert first_finding(tmp_path / "one.h5")["step"] == 3


@pytest.mark.full
@pytest.mark.parametrize("via", ["watch", "record"])
def test_every_script_leaves_the_right_step_or_stays_quiet(via):
    command = [sys.executable, BENCH / "score.py", BENCH / "torch", "--via", via]
    needs = ["--need", "step=1", "caught=1", "quiet=1"]
    done = subprocess.run([*command, *needs], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
