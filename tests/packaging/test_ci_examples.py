"""The GitHub Action and the GitLab job, by running the commands in their files."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from small_traces import copy_of_demo, write_healthy
from text_traces import write_inconclusive

ROOT = Path(__file__).parents[2]
TESTDATA = ROOT / "testdata"
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
WORKFLOW = ROOT / "examples" / "ci" / "github-workflow.yml"
TRAINING = """
import torch

weight = torch.nn.Parameter(torch.ones(2))
optimizer = torch.optim.SGD([weight], lr=0.1)
for batch in torch.tensor([[1.0, 2.0], [1.0, 0.0]]):
    (batch * weight).log().sum().backward()
    optimizer.step()
"""


def run_shell(script, folder, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = ["bash", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def run_action(folder, **given):
    """Runs the action's step as a runner would. Also gives its outputs."""
    inputs = {name: entry["default"] for name, entry in ACTION["inputs"].items()}
    inputs.update({name.replace("_", "-"): value for name, value in given.items()})
    step = ACTION["runs"]["steps"][0]
    variables = {
        name: inputs[re.fullmatch(r"\$\{\{ inputs\.(\S+) }}", value)[1]]
        for name, value in step["env"].items()
    }
    outputs = folder / "outputs"
    outputs.write_text("")
    done = run_shell(
        step["run"],
        folder,
        GITHUB_ACTION_PATH=ROOT,
        GITHUB_WORKSPACE=folder,
        GITHUB_OUTPUT=outputs,
        GITHUB_STEP_SUMMARY=folder / "summary.md",
        **variables,
    )
    return done, dict(line.split("=", 1) for line in outputs.read_text().splitlines())


def test_action_annotates_summarises_and_fails(tmp_path):
    (tmp_path / "nanhunt-traces").mkdir()
    copy_of_demo(tmp_path / "nanhunt-traces" / "step.h5")
    done, outputs = run_action(tmp_path)
    assert (done.returncode, outputs["verdict"]) == (1, "found")
    assert outputs.keys() == ACTION["outputs"].keys()
    assert done.stdout.startswith("::error ")
    (tmp_path / "nanhunt-report" / "nanhunt.patch").unlink()
    reports = [tmp_path / "summary.md", *(tmp_path / "nanhunt-report").iterdir()]
    assert len(reports) == 5 and tmp_path / outputs["sarif"] in reports
    assert all("unsafe-where" in report.read_text() for report in reports)
    assert run_action(tmp_path, fail_on_finding="false")[0].returncode == 0


def test_action_writes_every_format_but_text(tmp_path):
    helped = run_shell("nanhunt bisect --help", tmp_path).stdout
    formats = re.search(r"--format \w*:?\{(.*?)}", helped)[1].split(",")
    used = re.findall(r'--(?:format |report ")(\w+)', (ROOT / "action" / "run.sh").read_text())
    assert {"text", *used} == set(formats)
    done, _ = run_action(tmp_path, traces=TESTDATA / "release-0.2.0" / "loader")
    assert done.returncode == 1
    patch = (tmp_path / "nanhunt-report" / "nanhunt.patch").read_text()
    assert "torch.sqrt(torch.where(drive > 0, drive, 1.0))" in patch


def test_manual_has_the_inputs_of_the_action_and_their_defaults():
    page = (ROOT / "docs" / "ci.md").read_text()
    table = re.search(r"^\| Input \| Default \|.*?\n\n", page, re.MULTILINE | re.DOTALL)[0]
    rows = re.findall(r"^\| `(\S+)` \| (?:`(\S+)` )?\|", table, re.MULTILINE)
    assert dict(rows) == {name: entry["default"] for name, entry in ACTION["inputs"].items()}


def test_action_compares_two_runs(tmp_path):
    def compare(*values):
        for name, value in zip("ab", values, strict=True):
            trace = json.loads((TESTDATA / "format-1" / "torch-text.json").read_text())
            trace["tensors"][0]["values"][0] += value
            (tmp_path / f"{name}.json").write_text(json.dumps(trace))
        done, outputs = run_action(tmp_path, command="diff", traces="a.json\nb.json")
        return done.returncode, outputs["verdict"]

    assert compare(0, 0) == (0, "clean")
    assert compare(0, 1) == (1, "found")


def test_action_passes_without_a_trace_unless_told_otherwise(tmp_path):
    done, outputs = run_action(tmp_path)
    assert (done.returncode, outputs["verdict"]) == (0, "clean")
    done, outputs = run_action(tmp_path, allow_empty="false", fail_on_finding="false")
    assert (done.returncode, outputs) == (2, {})


def test_action_tells_an_inconclusive_run(tmp_path):
    done, outputs = run_action(tmp_path, traces=write_inconclusive(tmp_path / "step.json"))
    assert (done.returncode, outputs["verdict"]) == (3, "inconclusive")


def test_action_audits_and_takes_its_inputs_as_text(tmp_path):
    names = ["-a b.h5", "$(touch ran).h5"]
    for name in names:
        write_healthy(tmp_path / name)
    (tmp_path / "known.json").write_text('{"accepted": []}')
    done, _ = run_action(tmp_path, command="audit", traces="\n".join(names), baseline="known.json")
    assert (done.returncode, done.stdout) == (0, "clean: no trap in 2 traces\n")
    assert not (tmp_path / "ran").exists()
    assert run_action(tmp_path, command="record")[0].returncode == 2
    assert run_action(tmp_path, allow_empty="yes")[0].returncode == 2


def test_gitlab_job_leaves_its_artifacts_with_and_without_a_trace(tmp_path):
    job = yaml.safe_load((ROOT / "examples" / "ci" / "gitlab-ci.yml").read_text())["train"]
    for program, status, failures in [("raise SystemExit(7)", 7, []), (TRAINING, 4, ["train.py"])]:
        (tmp_path / "train.py").write_text(program)
        assert run_shell("\n".join(job["script"]), tmp_path).returncode == status
        after = run_shell("\n".join(job["after_script"]), tmp_path, CI_PROJECT_DIR=tmp_path)
        assert after.returncode == len(failures)
        junit = ElementTree.parse(tmp_path / job["artifacts"]["reports"]["junit"])
        assert [case.get("file") for case in junit.findall(".//failure/..")] == failures
        assert all((tmp_path / path).is_file() for path in job["artifacts"]["paths"])


def steps_that_run(fails, verdict):
    """By GitHub's rules for `if`. The step named `fails` fails, and so does a bisect that finds."""
    ran, has_failed = [], False
    for step in yaml.safe_load(WORKFLOW.read_text())["jobs"]["train"]["steps"]:
        condition = step.get("if", "success()").strip("${} ")
        for theirs, ours in {
            "success()": not has_failed,
            "failure()": has_failed,
            "!cancelled()": True,
            "steps.bisect.outputs.verdict": repr(verdict),
            "||": "or",
            "&&": "and",
        }.items():
            condition = condition.replace(theirs, str(ours))
        if eval(condition):
            ran.append(step)
            has_failed |= step.get("name", "") == fails
            has_failed |= step.get("id") == "bisect" and verdict != "clean"
    return ran


@pytest.mark.parametrize(
    ("fails", "verdict", "uploads"),
    [
        ("Train", "found", True),
        (None, "clean", True),
        # These do not show that an earlier fault is gone.
        ("Train", "clean", False),
        ("Train", "inconclusive", False),
    ],
)
def test_sample_workflow_opens_and_closes_alerts(fails, verdict, uploads):
    steps = steps_that_run(fails, verdict)
    assert any("upload-sarif" in step.get("uses", "") for step in steps) == uploads
    own = [step.get("with", {}) for step in steps if step.get("uses", "").endswith("/nanhunt")]
    # A second artifact of the same name is refused.
    assert len({inputs.get("artifact-name") for inputs in own}) == len(own) > 0
    assert yaml.safe_load(WORKFLOW.read_text())["permissions"]["actions"] == "read"


def test_sample_workflow_trains_as_it_says(tmp_path):
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["train"]["steps"]
    (tmp_path / "train.py").write_text(TRAINING.replace("0.0]]", "3.0]]") + "print('trained')")
    (train,) = [step["run"] for step in steps if step.get("name") == "Train"]
    done = run_shell(train, tmp_path)
    assert (done.returncode, done.stdout) == (0, "trained\n")
    done, outputs = run_action(tmp_path)
    assert (done.returncode, outputs["verdict"]) == (0, "clean")
    assert json.loads((tmp_path / outputs["sarif"]).read_text())["runs"][0]["results"] == []


@pytest.mark.full
def test_actionlint_accepts_the_sample_workflow_and_the_action(tmp_path):
    assert shutil.which("actionlint"), "this test needs actionlint on PATH; conda-forge has it"
    for folder in (".git", ".github/workflows", "third_party/nanhunt"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path / "third_party" / "nanhunt")
    workflow = tmp_path / ".github" / "workflows" / "nightly.yml"
    workflow.write_text(WORKFLOW.read_text())
    done = run_shell("actionlint", tmp_path)
    assert (done.returncode, done.stdout) == (0, "")
    # It did read the action: an input that the action lacks is refused.
    workflow.write_text(WORKFLOW.read_text().replace("fail-on-finding", "fail-on-nothing"))
    assert "fail-on-nothing" in run_shell("actionlint", tmp_path).stdout
