"""Each way to install works outside the checkout, and the README's first example runs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nanhunt import __version__
from small_traces import DEMO

ROOT = Path(__file__).parents[2]
COMMAND = Path(shutil.which("nanhunt") or "nanhunt")
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
SHARED_FOLDERS = {
    "man": "man/man1",
    "schemas": "nanhunt/schemas",
    "docs": "doc/nanhunt/docs",
    "examples": "doc/nanhunt/examples",
}


def run(*words, status=0, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if "__pycache__" not in path.parts}


def check_prefix(prefix, notice="libhdf5-dev"):
    command = prefix / "bin" / "nanhunt"
    assert "error[unsafe-where]" in run(command, "bisect", DEMO, status=1, cwd=prefix, env={})
    assert not re.search("hdf5|blas|lapack|gfortran|cuda", run("ldd", command))
    for source, target in SHARED_FOLDERS.items():
        assert files_in(prefix / "share" / target) == files_in(ROOT / source)
    for file in (
        *("bash-completion/completions/nanhunt", "zsh/vendor-completions/_nanhunt"),
        *("doc/nanhunt/README.md", "doc/nanhunt/CHANGELOG.md", "doc/nanhunt/LICENSE"),
        f"doc/nanhunt/notices/{notice}",
    ):
        assert (prefix / "share" / file).is_file()


def test_readme_example(tmp_path):
    (tmp_path / "train.py").write_text(EXAMPLE)
    printed = run(sys.executable, "train.py", status=1, cwd=tmp_path)
    assert "NonFiniteError" in printed
    assert "error[unsafe-where]" in printed
    assert "verified by replay" in run("nanhunt", "bisect", status=1, cwd=tmp_path)


def test_example_runs_as_it_says(tmp_path):
    run(sys.executable, ROOT / "examples" / "unsafe_where.py", cwd=tmp_path)
    assert "error[unsafe-where]" in run("nanhunt", "bisect", "trace.h5", status=1, cwd=tmp_path)


def test_changelog_starts_with_this_release():
    releases = re.findall(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert releases[0] == __version__


def test_cmake_install(tmp_path):
    run("cmake", "--install", COMMAND.parent, "--prefix", tmp_path)
    check_prefix(tmp_path)


@pytest.mark.full
def test_deb_and_tarball(tmp_path):
    run("cpack", "--config", COMMAND.parent / "CPackConfig.cmake", "-B", tmp_path)
    (deb,), (tarball,) = tmp_path.glob("*.deb"), tmp_path.glob("*.tar.gz")
    assert run("dpkg-deb", "--field", deb, "Version").strip() == __version__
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


def test_recorder_installs_without_the_engine(tmp_path):
    environment = pip_install(tmp_path, ROOT, "--config-settings", "wheel.cmake=false")
    assert not (tmp_path / "bin" / "nanhunt").exists()
    packages = Path(environment["PYTHONPATH"])
    assert files_in(packages / "nanhunt") == files_in(ROOT / "python" / "nanhunt")
    assert (packages / f"nanhunt-{__version__}.dist-info").is_dir()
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
