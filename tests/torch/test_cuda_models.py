"""The command on the CUDA backend, whose kernels run under the emulator of tests/cpp/emulator."""

import pytest
import torch

import nanhunt
import torch_models
from emulated_cuda import FLAKY, IMPRECISE_KERNEL, NAN_KERNEL, PLAIN, SMALL
from helpers import faithful_replay, marked_line, run_json
from schema_checks import assert_valid
from small_traces import assert_refused
from small_traces import nanhunt as command
from torch_helpers import assert_step_matches

pytestmark = pytest.mark.usefixtures("emulator")


@pytest.mark.parametrize(
    "name",
    [
        name if name == "unet" else pytest.param(name, marks=pytest.mark.full)
        for name in torch_models.MODELS
    ],
)
def test_a_model_runs_wholly_on_the_device(name, path):
    model, step = torch_models.make(name, warm_up=True)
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


def test_too_little_device_memory_is_refused(path):
    with nanhunt.record(path) as trace:
        trace.output("loss", torch.ones(1 << 20).exp().sum())
    assert_refused(command("replay", path, "--device", SMALL), "too little free memory")
