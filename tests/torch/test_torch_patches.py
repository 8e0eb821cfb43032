"""A patch is the edit that was replayed, applies to the user's file, and cures the step."""

import json
import subprocess
import sys

import pytest

from small_programs import (
    LARGE,
    NEGATIVE,
    PYTORCH,
    ZERO_ROW,
    Patched,
    assert_patch_is_the_replayed_cure,
    diagnose,
    printed_patch,
    program,
)

needs_columns = pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 keeps none")
CASES = {
    "where": Patched(
        NEGATIVE, "return torch.where(h > 0, h.sqrt(), 0.0)", "torch.where(h > 0, h, 1.0).sqrt()"
    ),
    "second_branch": Patched(
        LARGE, "return torch.where(h > 20, h, h.exp())", "torch.where(h > 20, 1.0, h).exp()"
    ),
    "both_branches": Patched(
        [[1.0, 2.0], [0.5, 0.0]],
        "return torch.where(h >= 0.2, (h + 1).sqrt() - 1, 1 - (1 - h).sqrt())",
        "torch.where(h >= 0.2, h + 1, 1.0).sqrt()",
    ),
    "log_of_softmax": Patched(LARGE, "return -h.softmax(1).log()", "log_softmax("),
    "softmax_on_another_line": Patched(
        LARGE,
        """
        chances = F.softmax(h * 2, dim=-1)
        return -torch.log(chances)
        """,
        "log_softmax(",
    ),
    "cross_entropy_by_hand": Patched(
        LARGE,
        """
        p = torch.sigmoid(h)
        return -(0.3 * torch.log(p) + 0.7 * torch.log(1 - p))
        """,
        "F.logsigmoid(-h)",
    ),
    "softplus_by_hand": Patched(LARGE, "return torch.log(1 + h.exp())", "F.softplus(h)"),
    "mask": Patched(
        ZERO_ROW,
        """
        return h * h.masked_fill(
            h == 0,  # padding
            float("-inf"),
        ).softmax(-1)
        """,
        "-10000.0,",
    ),
    "count": Patched(ZERO_ROW, "return h.sum(1) / (h > 0).sum(1)", "min=1"),
    "norm": Patched(ZERO_ROW, "return h.square().sum(1).sqrt()", "(h.square().sum(1) + 1e-8)"),
    "wider_type": Patched(
        [[250.0, 260.0], [270.0, 240.0]],
        """
        half = h.half()
        squares = half * half
        return squares.float() / 1e5
        """,
        ".float()",
    ),
    "two_faults": Patched(
        ZERO_ROW,
        """
        first = h[:, 0].abs().sqrt()
        second = torch.log(h[:, 1].square())
        return first + second
        """,
        "1e-8",
    ),
}
WHERE = program(PYTORCH, *CASES["where"][:2])


@pytest.mark.parametrize("name", CASES)
@needs_columns
def test_patch_cures(name, tmp_path):
    rows, body, written = CASES[name]
    assert_patch_is_the_replayed_cure(program(PYTORCH, rows, body), written, tmp_path)


@pytest.mark.parametrize(
    ("saved", "written"),
    [
        (WHERE.replace("\n", "\r\n"), ".sqrt(), 0.0)\r\n"),
        (WHERE.replace("    ", "\t"), "\treturn torch.where(h > 0, torch.where("),
        (WHERE.replace("return", "é = 'ü'; return"), "'ü'; return torch.where(h > 0, torch.where("),
        (
            WHERE.replace("torch\n", "torch as t\n", 1)
            .replace("torch.", "t.")
            .replace("import t.", "import torch."),
            "t.where(h > 0, h, 1.0)",
        ),
    ],
    ids=["crlf", "tabs", "accents", "alias"],
)
@needs_columns
def test_patch_keeps_the_form_of_the_file(saved, written, tmp_path):
    assert_patch_is_the_replayed_cure(saved, written, tmp_path)


@needs_columns
def test_changed_file_gets_no_patch(tmp_path):
    assert diagnose(WHERE, tmp_path).report["findings"][0]["fix"]["patch"]
    (tmp_path / "example.py").write_text("# a new first line\n" + WHERE)
    assert printed_patch(tmp_path) == b""
    done = subprocess.run(["nanhunt", "bisect", "trace.h5"], cwd=tmp_path, capture_output=True)
    assert b"example.py has changed since the step was recorded" in done.stdout


@pytest.mark.parametrize(
    ("rows", "body"),
    [
        (ZERO_ROW, "return torch.distributions.Exponential(h, validate_args=False).entropy()"),
        (ZERO_ROW, "return list(map(torch.sqrt, [h]))[0]"),
    ],
    ids=["in_a_library", "call_is_not_written"],
)
def test_no_patch_where_the_edit_is_not_sure(rows, body, tmp_path):
    (finding,) = diagnose(program(PYTORCH, rows, body), tmp_path).report["findings"]
    assert finding["fix"]["patch"] is None


@pytest.mark.parametrize("cast", ["half()", "to(torch.float16)"])
def test_no_patch_takes_a_model_for_a_tensor(cast, tmp_path):
    body = f"""
        norm = torch.nn.BatchNorm1d(2)
        norm.running_var = (h.detach().abs().sum(0) + 400).square()
        norm.{cast}
        norm.float()
        return h * norm.running_var
    """
    (finding,) = diagnose(program(PYTORCH, ZERO_ROW, body), tmp_path).report["findings"]
    assert (finding["fix"]["verified"], finding["fix"]["patch"]) == (True, None)


def test_stopgap_gets_no_patch(tmp_path):
    (finding,) = diagnose(program(PYTORCH, NEGATIVE, "return h.log()"), tmp_path).report["findings"]
    assert (finding["stopgap"]["verified"], finding["fix"]["verified"]) == (True, None)
    assert printed_patch(tmp_path) == b""


@needs_columns
def test_sarif_fix_makes_the_same_change(tmp_path):
    diagnose(WHERE, tmp_path)
    command = ["nanhunt", "bisect", "trace.h5", "--format", "sarif"]
    log = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)
    (fix,) = log["runs"][0]["results"][0]["fixes"]
    (replacement,) = fix["artifactChanges"][0]["replacements"]
    region, lines = replacement["deletedRegion"], WHERE.splitlines(keepends=True)
    line = lines[region["startLine"] - 1]
    lines[region["startLine"] - 1] = (
        line[: region["startColumn"] - 1]
        + replacement["insertedContent"]["text"]
        + line[region["endColumn"] - 1 :]
    )
    subprocess.run(["git", "apply"], input=printed_patch(tmp_path), cwd=tmp_path, check=True)
    assert "".join(lines) == (tmp_path / "example.py").read_text()


@pytest.mark.parametrize("options", [(), ("--whole", "--strip")])
def test_reduced_trace_holds_no_statement(options, tmp_path):
    diagnose(WHERE.replace("0.0)\n", "0.0)\n    secret = 1\n"), tmp_path)
    command = ["nanhunt", "reduce", "trace.h5", "-o", "small.json", *options]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert "secret" not in (tmp_path / "small.json").read_text()
