"""Takes one private name from nanhunt, and checks what a user then gets.

The name cannot really be deleted, since the framework itself uses it. So its look-up is made to
fail, and `test_private_names.py` shows that nanhunt has no other way to it.

A script defines `train(wrap, faulty)`. It makes a model, runs `wrap(step)` five times, prints
`weights` and their bytes after the third, and if `faulty` gives the fourth a bad batch.
"""

import ctypes
import importlib
import multiprocessing
import subprocess
import sys
from unittest import mock

import pytest

from helpers import bisect, first_finding, read_summary
from record_runner import run_script

ENDINGS = {
    "plain": "train(lambda step: step, True)",
    "healthy": "train(lambda step: step, False)",
    "package": """
try:
    train(lambda step: nanhunt.watch(step, path="watch", diagnosis_seconds=0), True)
except nanhunt.NonFiniteError:
    pass

def recorded(step):
    def run(*args):
        with nanhunt.record(f"block/{len(os.listdir('block'))}.h5") as trace:
            result = step(*args)
            trace.output("result", result)
        return result
    return run

os.mkdir("block")
train(recorded, True)
""",
}


def each_name(listed):
    """A quick run takes the first name for each thing that can be lost."""
    firsts = {loss: path for path, loss in reversed(listed.items())}
    cases = [
        pytest.param(path, loss, id=path, marks=[] if firsts[loss] == path else [pytest.mark.full])
        for path, loss in listed.items()
    ]
    return pytest.mark.parametrize(("gone", "loss"), cases)


def take_away(gone, folder):
    """For the rest of the process. The file `asked` shows that nanhunt has looked for it."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "nanhunt"]:
        del sys.modules[name]
    private = importlib.import_module("nanhunt.private")
    place = private.PrivateNames.place
    # The look-up may come in a re-run, where Python writes no file.
    create = ctypes.CDLL(None).creat

    def place_unless_gone(self, path, *args, **kwargs):
        if path != gone:
            return place(self, path, *args, **kwargs)
        create(bytes(folder / "asked"), 0o644)
        with mock.patch.object(private, "locate", return_value=None):
            return place(self, path, *args, **kwargs)

    private.PrivateNames.place = place_unless_gone


def run_without(gone, folder, settings):
    take_away(gone, folder)
    run_script(folder, settings)


class Training:
    def __init__(self, script, preloaded, cause, folder):
        self._script, self._cause = script, cause
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(preloaded)
        (self._weights,) = self._weights_in(self._run(None, folder, "plain")[1])

    def check(self, gone, loss, folder):
        _, output = self._run(gone, folder / "package", "package")
        self._check_output(gone, loss, folder / "package", output)
        self._check_traces(loss, "watch", folder / "package" / "watch")
        self._check_traces(loss, "block", folder / "package" / "block" / "3.h5")

        status, output = self._record(gone, folder / "faulty", "plain")
        self._check_output(gone, loss, folder / "faulty", output)
        self._check_traces(loss, "record", folder / "faulty" / "nanhunt-traces")
        assert status == (3 if "record" in loss.stops else 4), output

        status, output = self._record(gone, folder / "healthy", "healthy")
        self._check_output(gone, loss, folder / "healthy", output)
        assert status == (3 if "record" in loss.stops or loss.hides_failures else 0), output

    def _check_output(self, gone, loss, folder, output):
        assert "Traceback" not in output, output
        assert set(self._weights_in(output)) == {self._weights}, output
        # Some names are looked up only once the program uses their part of the framework.
        if (folder / "asked").exists():
            assert f"has no {gone.replace(':', '.')}, so {loss.text}" in output, output

    def _check_traces(self, loss, way, path):
        if way in loss.stops:
            assert not path.is_file() and not list(path.glob("*.h5"))
            assert way == "block" or not path.exists() or bisect(path)["verdict"] == "inconclusive"
            return
        finding = first_finding(path)
        assert way == "block" or finding["step"] == 3
        assert finding["cause"] == self._cause or "causes are less exact" in loss.text
        if any(path.parents[way == "block"].glob("asked")):
            assert any(loss.text in note for note in read_summary(bisect(path)["trace"])["notes"])

    def _weights_in(self, output):
        return [line for line in output.splitlines() if line.startswith("weights")]

    def _run(self, gone, folder, ending, settings=None):
        folder.mkdir(exist_ok=True)
        (folder / "train.py").write_text(f"import os, nanhunt\n{self._script}\n{ENDINGS[ending]}")
        process = self._context.Process(target=run_without, args=(gone, folder, settings))
        process.start()
        process.join(300)
        process.kill()
        return process.exitcode, (folder / "output").read_text()

    def _record(self, gone, folder, ending):
        """The command waits for a shell, which lends its settings and takes on the status."""
        folder.mkdir()
        shell = 'printf "%s\\n" "$NANHUNT_RECORD"; read status; exit "$status"'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = ["nanhunt", "record", "--", "sh", "-c", shell]
        with subprocess.Popen(command, cwd=folder, text=True, **pipes) as record:
            status, output = self._run(gone, folder, ending, record.stdout.readline())
            output += record.communicate(f"{status}\n")[0]
        return record.returncode, output
