"""`nanhunt record` around commands that need no framework: statuses, signals and the terminal."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from run_logs import FAILED, HEALTHY, bad, line, step
from schema_checks import assert_valid
from small_traces import assert_refused, nanhunt

# Without `site`, it loads no hooks.
PYTHON = [sys.executable, "-S", "-u", "-c"]
PATIENCE = 60
APPEND = """
import json, os, sys
with open(json.loads(os.environ["NANHUNT_RECORD"])["log"], "a") as log:
    log.write(sys.argv[1].replace('"PID"', str(os.getpid())))
sys.exit(int(sys.argv[2]))
"""
# It takes each signal at once, so that a second one cannot merge with the first.
COUNT = """
import os, signal, sys
wanted = {int(sys.argv[1]), signal.SIGXCPU, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", os.getpid())
count = 0
while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
    count += number != signal.SIGXCPU
    print("done" if number == signal.SIGXCPU else "got")
print("count", count)
"""
FAMILY = """
import os, subprocess
quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
near = subprocess.Popen(["sleep", "300"], **quiet)
far = subprocess.Popen(["sleep", "300"], start_new_session=True, **quiet)
print(os.getpid(), near.pid, far.pid)
input()
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def appending(lines, status=0):
    text = "".join(json.dumps(entry) + "\n" for entry in lines)
    return [*PYTHON, APPEND, text, str(status)]


def default_signals():
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def recording(*command, **options):
    with subprocess.Popen(
        ["nanhunt", "record", "--", *map(str, command)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=default_signals,
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("lines", "own", "recorded", "bisected"),
    [
        (HEALTHY, 0, 0, 0),
        (HEALTHY, 7, 7, 0),
        ([bad("handled", 7), bad("warning", 8), *HEALTHY], 0, 0, 0),
        (FAILED, 0, 4, 3),
        (FAILED, 1, 4, 3),
        ([step(0), bad("undecided", 3, id=1)], 1, 4, 3),
        ([], 0, 3, 3),
        ([], 7, 7, 0),
        ([*HEALTHY, line("blind", reason="out of sight")], 0, 3, 3),
        ([*HEALTHY, "junk"], 0, 2, 2),
        ([*FAILED, "junk"], 0, 4, 2),
    ],
)
def test_status_follows_the_log(lines, own, recorded, bisected):
    assert nanhunt("record", "--", *appending(lines, own)).returncode == recorded
    assert nanhunt("bisect", "--allow-empty").returncode == bisected


@pytest.mark.parametrize(("path", "folder"), [("runs", "runs"), ("out/one.H5", "out")])
def test_settings_and_own_lines(path, folder):
    options = ["-o", path, "--on-failure", "skip", "--ignore", "[ab]", "--ignore", "x,*"]
    done = nanhunt("record", *options, "--", "sh", "-c", 'echo "$NANHUNT_RECORD"; exit 5')
    (log,) = Path(folder).resolve().iterdir()
    start, end = map(json.loads, log.read_text().splitlines())
    assert re.fullmatch(r"\d{8}-\d{6}-[0-9a-f]{8}", start["run"])
    assert log.name == f"run-{start['run']}.jsonl"
    assert json.loads(done.stdout) == {
        "path": str(Path(path).resolve()),
        "log": str(log),
        "run": start["run"],
        "started": start["started"],
        "from_step": 0,
        "spikes": False,
        "keep_tensors": "all",
        "on_failure": "skip",
        "ignore": ["[ab]", "x,*"],
    }
    assert (start["way"], end["event"], end["status"]) == ("record", "exit", 5)
    assert_valid(start, "run-log")
    assert_valid(end, "run-log")


def test_the_runs_own_trace_is_diagnosed():
    write = (
        "import json, os; from small_traces import write_failing;"
        "run = json.loads(os.environ['NANHUNT_RECORD'])['run'];"
        "write_failing('nanhunt-traces/renamed.h5', run=run, step=23);"
        "write_failing('nanhunt-traces/other.h5', run='other', started=2e10, step=5)"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = nanhunt("record", "--", sys.executable, "-c", write, env=environment)
    assert done.returncode == 4, done.stderr
    assert "1 fault in step 23" in done.stdout


@pytest.mark.parametrize(("lines", "status"), [(HEALTHY, 0), (FAILED, 4)])
def test_the_status_is_right_without_a_folder(lines, status):
    Path("nanhunt-traces").write_text("in the way")
    done = nanhunt("record", "--", *appending(lines))
    assert done.returncode == status
    assert "nanhunt-traces cannot be written" in done.stderr


def test_a_program_may_empty_its_folder():
    script = 'rm -r nanhunt-traces; mkdir nanhunt-traces; exec "$@"'
    assert nanhunt("record", "--", "sh", "-c", script, "sh", *appending(FAILED)).returncode == 4


def test_a_command_that_cannot_be_run_leaves_no_run():
    assert_refused(nanhunt("record", "--", "no-such-command"), "no-such-command cannot be run")
    assert os.listdir("nanhunt-traces") == []


def test_a_launcher_is_ended_after_a_stop_and_not_after_a_mere_failure():
    launcher = ["sh", "-c", '"$@"; sleep 3; echo went on; sleep "$0" & wait']
    with (
        recording(*launcher, 0, *appending(FAILED)) as skipping,
        recording(*launcher, 300, *appending([*FAILED, line("stop", pid="PID")])) as stopping,
    ):
        assert skipping.communicate(timeout=PATIENCE)[0].startswith("went on")
        stopping.communicate(timeout=PATIENCE)
        assert (skipping.returncode, stopping.returncode) == (4, 4)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
@pytest.mark.parametrize("wrapper", [[], ["setsid"]], ids=["same group", "own group"])
def test_each_signal_arrives_once(wrapper, number):
    with recording(*wrapper, *PYTHON, COUNT, int(number)) as process:
        process.stdout.readline()
        for send in (os.killpg, os.kill, os.killpg):
            send(process.pid, number)
            assert process.stdout.readline() == "got\n"
            # Signals are taken in the order of their numbers, so once this one has come through,
            # record is done with the one before.
            process.send_signal(signal.SIGXCPU)
            assert process.stdout.readline() == "done\n"
        process.send_signal(signal.SIGUSR2)
        assert process.stdout.read() == "count 3\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_nothing_outlives_a_killed_record(send, number, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    shell = ["sh", "-c", '"$@"; true', "sh"]
    with recording(*shell, *PYTHON, FAMILY, env={**os.environ, "TMPDIR": str(scratch)}) as process:
        family = process.stdout.readline().split()
        assert len(family) == 3
        send(process.pid, number)
        assert process.wait(PATIENCE) == -number
        wait_until(lambda: {state_of(pid) for pid in family} == {"Z"})
        wait_until(lambda: not os.listdir(scratch))


def test_an_orphan_has_time_for_its_checkpoint():
    saves = (
        "import signal, time; signal.pthread_sigmask(signal.SIG_BLOCK, [15]); print();"
        "signal.sigwait([15]); time.sleep(0.5); print('saved', len(signal.sigpending()))"
    )
    with recording("sh", "-c", '"$@"; true', "sh", *PYTHON, saves) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGTERM)
        assert process.stdout.read() == "saved 0\n"


def test_a_command_that_ends_by_itself_may_leave_a_server():
    done = nanhunt("record", "--", "sh", "-c", "sleep 300 >/dev/null 2>&1 & echo $!")
    assert state_of(int(done.stdout)) != "Z"
    os.kill(int(done.stdout), signal.SIGKILL)


class Shell:
    """An interactive shell on a terminal of its own."""

    def __init__(self):
        self._screen, terminal = pty.openpty()
        self._shown = ""
        self._process = subprocess.Popen(
            ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"],
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
            env={**os.environ, "HISTFILE": ""},
            preexec_fn=default_signals,
        )
        os.close(terminal)

    def answers(self, keys, pattern):
        os.write(self._screen, keys.encode())
        while not (found := re.search(pattern, self._shown)):
            assert select.select([self._screen], [], [], PATIENCE)[0], self._shown
            self._shown += os.read(self._screen, 4096).decode()
        self._shown = self._shown[found.end() :]
        return found

    def close(self):
        os.close(self._screen)
        self._process.wait(PATIENCE)


def test_the_terminal_is_the_commands():
    Path("ask.py").write_text("print('who?'); print('hello', input())\n" + COUNT)
    with contextlib.closing(Shell()) as shell:
        shell.answers(f"nanhunt record -- {sys.executable} -S -u ask.py 2\n", r"who\?")
        pid = shell.answers("world\n", r"hello world\s+ready (\d+)\s").group(1)
        shell.answers("\x03", "got")
        shell.answers("\x1a", "Stopped")
        wait_until(lambda: state_of(pid) == "T")
        assert shell.answers("kill -USR2 $(jobs -p); fg\n", r"count (\d+)\s").group(1) == "1"
        shell.answers("echo status $?\n", "status 3")
