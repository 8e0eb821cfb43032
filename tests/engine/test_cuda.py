"""The command finds the CUDA plug-in and its devices, or says why not."""

import os
import shutil
import subprocess

import pytest

from emulated_cuda import BUILD, PLAIN
from helpers import run_json
from small_traces import DEMO, assert_refused
from small_traces import nanhunt as command

pytestmark = pytest.mark.usefixtures("emulator")


def test_bisect_on_the_cpu_asks_a_gpu_only_when_told_to():
    assert "second_opinion" not in run_json("bisect", DEMO)["findings"][0]["details"]
    (finding,) = run_json("bisect", DEMO, "--compare", PLAIN)["findings"]
    assert finding["details"]["second_opinion"] == "mathematics"


@pytest.mark.parametrize(
    ("driver", "device", "words"),
    [
        ("missing", "cuda", "no NVIDIA driver"),
        ("old", "cuda", "supports CUDA 12.4, but"),
        ("without-devices", "cuda", "finds no GPU"),
        ("", "cuda:6", "no CUDA device 6; the GPUs are cuda:0 to cuda:5"),
        ("", "cuda:-1", "no device 'cuda:-1'"),
        ("", "cuda:0x", "no device 'cuda:0x'"),
    ],
)
def test_a_device_that_cannot_be_had_is_refused(driver, device, words, monkeypatch):
    monkeypatch.setenv("NANHUNT_EMULATED_DRIVER", driver)
    for subcommand in ("replay", "bisect"):
        for option in ("--device", "--compare"):
            assert_refused(command(subcommand, DEMO, option, device), words)


def test_the_command_alone_starts_and_has_no_cuda(tmp_path, monkeypatch):
    alone = tmp_path / "bin" / "nanhunt"
    alone.parent.mkdir()
    shutil.copy(BUILD / "nanhunt", alone)
    assert "libcu" not in subprocess.check_output(["ldd", alone], text=True)
    monkeypatch.setenv("PATH", f"{alone.parent}{os.pathsep}{os.environ['PATH']}")
    assert command("--version").stdout.endswith("backends: cpu\n")
    monkeypatch.delenv("NANHUNT_CUDA_PLUGIN")
    assert_refused(command("replay", DEMO, "--device", "cuda"), "built without CUDA")
    monkeypatch.setenv("NANHUNT_CUDA_PLUGIN", "libm.so.6")
    assert_refused(command("replay", DEMO, "--device", "cuda"), "is not the CUDA plug-in")


def test_the_real_plug_in_loads_where_it_was_built(monkeypatch):
    monkeypatch.delenv("NANHUNT_CUDA_PLUGIN")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    is_built = (BUILD / "libnanhunt_cuda.so").exists()
    assert command("--version").stdout.endswith("cpu, cuda\n" if is_built else ": cpu\n")
    done = command("replay", DEMO, "--device", "cuda")
    assert_refused(done, "NVIDIA driver" if is_built else "built without CUDA")


def shared_library(path, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    linking = ["-shared", f"-Wl,-soname,{path.name}", "-Wl,--no-as-needed", *options]
    subprocess.run(["c++", *linking, "-x", "c++", os.devnull, "-o", path], check=True)
    return path


@pytest.mark.parametrize(
    ("prefix", "packages"),
    [
        ("on path", "python3.12/site-packages/nvidia/cu13"),
        ("on path", "python3.10/dist-packages/nvidia/cublas"),
        ("home/.local", "python3.13/site-packages/nvidia/cu13"),
        ("own", "python3.11/site-packages/nvidia/cu13"),
    ],
)
def test_cublas_is_found_where_pip_put_it(prefix, packages, tmp_path):
    own = tmp_path / "own" / "bin" / "nanhunt"
    own.parent.mkdir(parents=True)
    shutil.copy(BUILD / "nanhunt", own)
    # No system has this release, so only the search can find it.
    cublas = shared_library(tmp_path / "libcublas.so.99")
    emulator = BUILD / "tests" / "libemulated_cuda.so"
    plugin = shared_library(
        tmp_path / "plugin.so", cublas, emulator, f"-Wl,-rpath,{emulator.parent}"
    )
    folder = tmp_path / prefix / "lib" / packages / "lib"
    shared_library(folder / "libcublas.so.98")
    variables = {
        "NANHUNT_CUDA_PLUGIN": plugin,
        "HOME": tmp_path / "home",
        "PATH": tmp_path / "on path" / "bin",
    }

    def replay():
        words = [own, "replay", DEMO, "--device", "cuda"]
        return subprocess.run(words, env=variables, capture_output=True, text=True)

    assert_refused(replay(), "libcublas.so.99")
    cublas.rename(folder / cublas.name)
    assert "emulated-cuda" in replay().stdout
