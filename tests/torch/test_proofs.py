"""A proof can fail, is void where replay cannot decide, and sets independent faults apart."""

import pytest
import torch

import nanhunt
from helpers import bisect, first_finding, marked_line, run_json


@pytest.fixture
def record(path):
    def record_loss(loss_of, rows):
        batch = torch.tensor(rows)
        weight = torch.nn.Parameter(torch.ones(batch.shape[1]))
        with nanhunt.record(path, framework="pytorch") as trace:
            trace.input("batch", batch)
            loss_of(batch * weight).sum().backward()
        return path

    return record_loss


def test_independent_faults_are_each_found_and_confirmed(record):
    def loss(h):
        logs = h[:, 0].log()  # first fault
        roots = h[:, 1].sqrt()  # second fault
        return logs + roots

    findings = bisect(record(loss, [[1.0, 1.0], [0.0, 1.0], [1.0, 0.0]]))["findings"]
    assert [(each["cause"], each["location"]["line"], each["samples"]) for each in findings] == [
        ("log-of-nonpositive", marked_line("first fault"), [1]),
        ("singular-gradient", marked_line("second fault"), [2]),
    ]
    assert all(each["confirmed"] and each["fix"]["verified"] for each in findings)
    assert all("other findings made harmless" in each["fix"]["effect"] for each in findings)


def test_consequences_are_no_further_findings(record):
    path = record(lambda h: (h.exp() / h.exp().sum(1, True)).log(), [[1.0, 1.0], [100.0, 1.0]])
    assert [each["cause"] for each in bisect(path)["findings"]] == ["exp-overflow"]


def test_repair_that_is_not_enough_is_not_verified(record):
    # With the epsilon the quotient is finite, and its gradient overflows instead.
    finding = first_finding(record(lambda h: (1e30 + h) / h, [[0.0], [0.0]]))
    assert (finding["cause"], finding["confirmed"]) == ("divide-by-zero", True)
    assert finding["fix"]["summary"].startswith("Add 1e-08")
    assert finding["fix"]["verified"] is False


def test_verified_repair_gives_what_the_repaired_program_gives(record):
    rows = [[2.0, 3.0], [0.0, 1.0]]
    fix = first_finding(record(torch.log, rows))["fix"]
    assert (fix["summary"], fix["verified"]) == ("Add 1e-08 to the input of log", True)
    assert f"with loss {(torch.tensor(rows) + 1e-8).log().sum():.4g}" in fix["effect"]


def test_branch_that_would_flip_voids_the_proof(record):
    def loss(h):
        logs = h.log()
        return logs * 2 if (logs < -1e30).any() else logs

    finding = first_finding(record(loss, [[1.0], [0.0]]))
    assert (finding["confirmed"], finding["fix"]["verified"]) == (None, None)
    assert "branch" in finding["reason"]


@torch.library.custom_op("proofs::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() * 2)


twice.register_autograd(lambda context, grad: grad * 2)


def test_blame_crosses_an_opaque_op_but_no_proof_does(record):
    def loss(h):
        roots = h.sqrt()  # before the opaque op
        return twice(roots)

    finding = first_finding(record(loss, [[1.0], [-1.0]]))
    assert finding["location"]["line"] == marked_line("before the opaque op")
    assert (finding["cause"], finding["samples"]) == ("domain-error", [1])
    assert (finding["confirmed"], finding["fix"]["verified"]) == (None, None)
    assert "opaque" in finding["reason"]


def test_rows_are_checked_by_replacing_them(record):
    assert first_finding(record(torch.log, [[1.0], [0.0]]))["samples_verified"] is True
    by_position = first_finding(record(lambda h: h / torch.arange(2.0)[:, None], [[1.0], [2.0]]))
    assert (by_position["samples"], by_position["samples_verified"]) == ([0], False)


def test_rows_of_a_discarded_branch_are_checked_too(record):
    def rectified_root(h):
        return torch.where(h > 0, h.sqrt(), 0.0)

    assert first_finding(record(rectified_root, [[1.0], [-1.0]]))["samples_verified"] is True
    offsets = torch.tensor([[0.0], [-9.0]])
    by_position = first_finding(record(lambda h: rectified_root(h + offsets), [[1.0], [2.0]]))
    assert (by_position["samples"], by_position["samples_verified"]) == ([1], False)


def test_wider_replay_tells_precision_from_mathematics(record):
    path = record(lambda h: h.half().square().float(), [[1.0], [300.0]])
    assert run_json("replay", path)["nonfinite_op_count"] > 0
    assert run_json("replay", path, "--precision", "float32")["nonfinite_op_count"] == 0
    path = record(lambda h: h.half().log().float(), [[1.0], [0.0]])
    assert run_json("replay", path, "--precision", "float64")["verdict"] == "found"


@pytest.mark.parametrize("scale", [2.0**16, 2.0**20])
def test_safe_loss_scale_is_the_largest_that_fits(scale, record):
    def scaled_by(factor):
        return record(lambda h: (h.half() * 3).float() * factor, [[1.0], [1.0]])

    divisor = first_finding(scaled_by(scale))["details"]["divide_loss_scale_by"]
    assert bisect(scaled_by(scale / divisor))["verdict"] == "clean"
    assert bisect(scaled_by(2 * scale / divisor))["verdict"] == "found"


def test_no_loss_scale_is_advised_where_the_slope_itself_overflows(record):
    def scaled_by(factor):
        return record(lambda h: h.half().pow(-2).float() * factor, [[1.0], [0.02]])

    finding = first_finding(scaled_by(1))
    assert (finding["cause"], finding["phase"]) == ("low-precision-overflow", "backward")
    assert "divide_loss_scale_by" not in finding.get("details", {})
    assert bisect(scaled_by(2.0**-10))["verdict"] == "found"


def test_rows_that_fail_in_different_ways_at_one_op_are_one_finding(record):
    (finding,) = bisect(record(torch.log, [[-1.0], [1.0], [0.0]]))["findings"]
    assert (finding["samples"], finding["confirmed"]) == ([0, 2], True)
