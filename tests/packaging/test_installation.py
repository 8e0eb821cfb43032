"""Each way to install works outside the checkout, and the README's first example runs."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from small_traces import DEMO

ROOT = Path(__file__).parents[2]
COMMAND = Path(shutil.which("nanhunt") or "nanhunt")
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def run(*words, status=0, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def check_prefix(prefix, notice="libhdf5-dev"):
    command = prefix / "bin" / "nanhunt"
    assert "error[unsafe-where]" in run(command, "bisect", DEMO, status=1, cwd=prefix, env={})
    assert not re.search("hdf5|blas|lapack|gfortran|cuda", run("ldd", command))
    for file in (
        *("man/man1/nanhunt-bisect.1", "nanhunt/schemas/trace.schema.json"),
        *("bash-completion/completions/nanhunt", f"doc/nanhunt/notices/{notice}"),
    ):
        assert (prefix / "share" / file).is_file()


def test_readme_example(tmp_path):
    (tmp_path / "train.py").write_text(EXAMPLE)
    printed = run(sys.executable, "train.py", status=1, cwd=tmp_path)
    assert "NonFiniteError" in printed
    assert "error[unsafe-where]" in printed
    assert "verified by replay" in run("nanhunt", "bisect", status=1, cwd=tmp_path)


def test_cmake_install(tmp_path):
    run("cmake", "--install", COMMAND.parent, "--prefix", tmp_path)
    check_prefix(tmp_path)


@pytest.mark.full
def test_deb_and_tarball(tmp_path):
    run("cpack", "--config", COMMAND.parent / "CPackConfig.cmake", "-B", tmp_path)
    (deb,), (tarball,) = tmp_path.glob("*.deb"), tmp_path.glob("*.tar.gz")
    assert "libc6" in run("dpkg-deb", "--field", deb, "Depends")
    run("dpkg-deb", "--extract", deb, tmp_path / "deb")
    check_prefix(tmp_path / "deb" / "usr")
    (tmp_path / "tar").mkdir()
    run("tar", "-xf", tarball, "-C", tmp_path / "tar")
    check_prefix(next((tmp_path / "tar").iterdir()))


def pip_install(prefix, *words):
    """Gives the environment of a user who has that install, and the frameworks."""
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--prefix", prefix]
    run(sys.executable, "-m", "pip", "install", *options, *words)
    (packages,) = prefix.glob("lib/*/site-packages")
    return {"PATH": f"{prefix / 'bin'}:/usr/bin:/bin", "PYTHONPATH": str(packages)}


@pytest.mark.full
def test_recorder_installs_without_the_engine(tmp_path):
    environment = pip_install(tmp_path, ROOT, "--config-settings", "wheel.cmake=false")
    assert not (tmp_path / "bin" / "nanhunt").exists()
    (tmp_path / "train.py").write_text(EXAMPLE)
    printed = run(sys.executable, "train.py", status=1, cwd=tmp_path, env=environment)
    assert "NonFiniteError" in printed
    assert "error[unsafe-where]" in run("nanhunt", "bisect", status=1, cwd=tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installs_command_and_package(source, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    requirement = next(tmp_path.glob("*.whl"), f"git+file://{ROOT}")
    environment = pip_install(tmp_path, requirement)
    check_prefix(tmp_path)
    (tmp_path / "train.py").write_text(EXAMPLE)
    printed = run(sys.executable, "train.py", status=1, cwd=tmp_path, env=environment)
    assert "error[unsafe-where]" in printed


@pytest.mark.full
def test_manylinux_wheel_runs_on_the_oldest_glibc(tmp_path):
    conda = os.environ.get("CONDA", "micromamba")
    assert shutil.which(conda), "this test needs micromamba, or CONDA set to mamba or conda"
    toolchain = Path(os.environ.get("CACHE", tmp_path), "manylinux")
    run(ROOT / "tools" / "build_wheel.sh", tmp_path, toolchain, conda)
    (wheel,) = tmp_path.glob("*-py3-none-manylinux_2_28_x86_64.whl")
    assert "glibc 2.28" in (ROOT / "docs" / "install.md").read_text()
    environment = pip_install(tmp_path, wheel)
    check_prefix(tmp_path, "hdf5-static")
    (libraries,) = toolchain.glob("*/sysroot/lib64")
    assert "version 2.28" in run(libraries / "ld-2.28.so", libraries / "libc.so.6")
    loader = [libraries / "ld-2.28.so", "--inhibit-cache", "--library-path", libraries]
    assert "verified by replay" in run(*loader, tmp_path / "bin/nanhunt", "bisect", DEMO, status=1)
    (tmp_path / "train.py").write_text(EXAMPLE)
    printed = run(sys.executable, "train.py", status=1, cwd=tmp_path, env=environment)
    assert "error[unsafe-where]" in printed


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
