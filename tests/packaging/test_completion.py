"""Shell completion, in real shells."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from small_traces import nanhunt

ROOT = Path(__file__).parents[2]
SHELLS = {
    "bash": (["bash", "--norc"], f"source {ROOT}/completion/nanhunt"),
    "zsh": (["zsh", "-f"], f"fpath+=({ROOT}/completion); autoload compinit; compinit -u -D"),
}
COMPLETIONS = {
    "bis": "bisect",
    "bisect --no-r": "bisect --no-replay",
    "bisect --color alw": "bisect --color always",
    "explain unsafe": "explain unsafe-where",
    "replay demo.": "replay demo.h5",
    "replay --device cp": "replay --device cpu",
    "record --on-failure sk": "record --on-failure skip",
    "record -- nanhun": "record -- nanhunt",
    "record -- python --spi": "record -- python --spi",
}


@pytest.mark.parametrize("shell", SHELLS)
def test_completion(shell, tmp_path):
    words, set_up = SHELLS[shell]
    (tmp_path / "demo.h5").touch()
    # Ctrl-A goes to the start of the completed line, to have it logged instead of run.
    lines = [f"nanhunt {typed}\t\x01echo >>log " for typed in COMPLETIONS]
    keyboard, terminal = os.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "HOME": str(tmp_path)}
    os.set_blocking(keyboard, False)
    with subprocess.Popen(
        words, cwd=tmp_path, env=environment, start_new_session=True, **streams
    ) as process:
        os.write(keyboard, "\n".join([set_up, *lines, "exit", ""]).encode())
        deadline = time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                os.read(keyboard, 1 << 16)
            time.sleep(0.05)
        process.kill()
    os.close(keyboard)
    os.close(terminal)
    completed = (tmp_path / "log").read_text().splitlines()
    assert completed == [f"nanhunt {line}" for line in COMPLETIONS.values()]


def offered_by_bash(*words):
    script = f"""
    source {ROOT}/completion/nanhunt
    COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
    _nanhunt
    echo "${{COMPREPLY[@]}}"
    """
    command = ["bash", "-c", script, "bash", "nanhunt", *words]
    return set(subprocess.run(command, capture_output=True, text=True).stdout.split())


def test_every_subcommand_option_and_choice_is_offered():
    pages = {page.stem.removeprefix("nanhunt-") for page in ROOT.glob("man/nanhunt-*.1")}
    assert offered_by_bash("") == pages
    for name in pages:
        helped = nanhunt(name, "--help").stdout
        assert offered_by_bash(name, "--") == set(re.findall(r"--[a-z][a-z-]*", helped))
        for option, choices in re.findall(r"(--[a-z-]+) \w*:?\{(.*?)}", helped):
            assert offered_by_bash(name, option, "") == set(choices.split(","))
