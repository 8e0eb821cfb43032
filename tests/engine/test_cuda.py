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
