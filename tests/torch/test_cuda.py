"""The command on the CUDA backend, whose kernels run under the emulator of tests/cpp/emulator."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import nanhunt
import torch_models
from cause_pages import CAUSES, read_page, run_program
from helpers import faithful_replay, marked_line, run_json
from schema_checks import assert_valid
from small_traces import DEMO, assert_refused
from small_traces import nanhunt as command
from torch_helpers import assert_step_matches

BUILD = Path(shutil.which("nanhunt")).resolve().parent
# As in emulator.h.
PLAIN, REVERSED, SMALL, NAN_KERNEL, FLAKY, IMPRECISE_KERNEL = (f"cuda:{n}" for n in range(6))


@pytest.fixture(autouse=True)
def _emulator(monkeypatch):
    monkeypatch.setenv("NANHUNT_CUDA_PLUGIN", str(BUILD / "tests" / "libemulated_cuda.so"))


def essence(report):
    kept = ("cause", "phase", "location", "samples", "confirmed")
    return report["verdict"], [
        (finding["op"] and finding["op"]["index"], finding["fix"]["verified"])
        + tuple(finding[key] for key in kept)
        for finding in report["findings"]
    ]


@pytest.mark.parametrize("cause", CAUSES)
def test_both_devices_name_the_same_cause(cause, tmp_path):
    run_program(read_page(cause).example, tmp_path)
    device = (PLAIN, REVERSED)[CAUSES.index(cause) % 2]
    on_cpu, on_cuda = (
        json.loads(command("bisect", "--device", name, "--format", "json", cwd=tmp_path).stdout)
        for name in ("cpu", device)
    )
    assert_valid(on_cuda, "report", "bisect")
    assert essence(on_cuda) == essence(on_cpu)
    finding = on_cuda["findings"][0]
    assert finding["cause"] == cause
    opinion = {"kernel-mismatch": "kernel", "unknown": None}.get(cause, "mathematics")
    assert finding["details"].get("second_opinion") == (
        None if finding["phase"] == "input" else opinion
    )


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("gpt2", "unet") else pytest.param(name, marks=pytest.mark.full)
        for name in torch_models.MODELS
    ],
)
def test_a_model_runs_wholly_on_the_device(name, path):
    model, step = torch_models.make(name)
    step()
    with nanhunt.record(path):
        loss = step()
    report, outputs = faithful_replay(path, "--device", PLAIN, "--compare", "cpu")
    assert_valid(report, "report", "replay")
    assert (report["verdict"], report["device"]) == ("clean", "emulated-cuda:0")
    assert report["host_ops"] == {}
    assert report["comparison"]["differences"] == []
    assert report["comparison"]["ops_compared"] > report["ops"]["total"] / 2
    assert_step_matches(outputs, model, loss)


def test_ops_on_the_host_are_counted(path):
    with nanhunt.record(path) as trace:
        trace.output("factor", torch.linalg.cholesky(2 * torch.eye(3)))
    report = run_json("replay", path, "--device", PLAIN)
    assert report["host_ops"] == {"cholesky": 1}
    assert any("1 op ran on the CPU" in note for note in report["notes"])


def test_an_output_that_is_overwritten_later_keeps_its_value(path):
    with nanhunt.record(path) as trace:
        x = torch.zeros(4).log()
        mask = x < 0
        mask.tolist()
        trace.output("before", x)
        x[1:].zero_()
        trace.output("after", x)
    on_cpu, on_cuda = (run_json("replay", path, "--device", name) for name in ("cpu", PLAIN))
    assert on_cuda["nonfinite_outputs"] == on_cpu["nonfinite_outputs"]
    assert [output["neginf"] for output in on_cuda["nonfinite_outputs"]] == [4, 1]


@pytest.fixture
def product(path):
    """A healthy step with one product."""
    x = torch.rand(4, 4)
    with nanhunt.record(path) as trace:
        doubled = 2 * x
        y = doubled @ x
        trace.output("loss", y.sum())
    return path


@pytest.mark.parametrize(
    ("device", "kind", "reason"),
    [
        (NAN_KERNEL, "class", "kernel"),
        (IMPRECISE_KERNEL, "value", "kernel"),
        (FLAKY, "class", "hardware"),
    ],
)
def test_compare_names_the_op_the_reason_and_the_device(device, kind, reason, product):
    for first, second in (("cpu", device), (device, "cpu")):
        report = run_json("replay", product, "--device", first, "--compare", second)
        assert_valid(report, "report", "replay")
        (difference,) = report["comparison"]["differences"]
        assert (difference["op"]["index"], difference["op"]["name"]) == (1, "aten.mm")
        assert (difference["kind"], difference["reason"]) == (kind, reason)
        assert difference["suspect"] == f"emulated-{device}"
        assert report["verdict"] == "found"
    done = command("replay", product, "--compare", device)
    assert done.returncode == 1
    assert "the devices differ beyond rounding, first at op 1, aten.mm" in done.stdout


def test_compare_does_not_blame_a_kernel_for_the_order_of_a_sum(path):
    torch.manual_seed(0)
    terms = torch.randn(5000) * 1e4
    cancelling = torch.cat([terms, -terms[torch.randperm(5000)]])
    with nanhunt.record(path) as trace:
        trace.output("total", cancelling.sum())
    totals = [faithful_replay(path, "--device", name).outputs["total"] for name in ("cpu", PLAIN)]
    assert totals[0] != pytest.approx(totals[1], rel=1e-3)
    assert run_json("replay", path, "--compare", PLAIN)["comparison"]["agree"]

    # One device ends above zero, and the other does not.
    with nanhunt.record(path) as trace:
        trace.output("total", (cancelling.sum() - float(sum(totals)) / 2).sqrt().nan_to_num())
    without_pins = run_json("replay", path, "--compare", PLAIN, "--precision", "float32")
    (difference,) = without_pins["comparison"]["differences"]
    assert (difference["op"]["name"], difference["reason"]) == ("aten.sqrt", "rounding")


@pytest.mark.parametrize(("device", "words"), [(NAN_KERNEL, "kernel"), (FLAKY, "hardware")])
def test_bisect_does_not_blame_the_model_for_a_faulty_device(device, words, path):
    x = torch.rand(4, 4)
    with nanhunt.record(path) as trace:
        y = x @ x  # the first product
        trace.output("loss", y.sum() + (-x).log().sum())
    (finding,) = run_json("bisect", path, "--device", device)["findings"]
    assert finding["location"]["line"] == marked_line("the first product")
    assert (finding["cause"], finding["details"]["second_opinion"]) == ("kernel-mismatch", words)
    assert (finding["confirmed"], finding["fix"]["verified"]) == (None, None)


def test_bisect_says_why_a_healthy_step_fails_on_a_faulty_device(product):
    report = run_json("bisect", product, "--device", NAN_KERNEL)
    assert report["verdict"] == "inconclusive"
    assert any("suspect the kernel on emulated-cuda:3" in note for note in report["notes"])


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


def test_too_little_device_memory_is_refused(path):
    with nanhunt.record(path) as trace:
        trace.output("loss", torch.ones(1 << 20).exp().sum())
    assert_refused(command("replay", path, "--device", SMALL), "too little free memory")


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
