"""What the stages ask of the command, on both devices."""

import json
import subprocess
from pathlib import Path

import numpy as np

DEVICES = ("cpu", "cuda")
# Their faults lie in earlier steps or in the framework's kernel, so no replay can try the place.
UNPROVABLE = ("attention-logit-growth", "divergence", "kernel-mismatch")


def report_of(*words):
    done = subprocess.run(["nanhunt", *words, "--format", "json"], capture_output=True, text=True)
    Path(f"{words[0]}.json").write_text(done.stdout)
    assert done.returncode in (0, 1, 3), done.stderr
    return json.loads(done.stdout)


def expect_cause(cause, *traces):
    for device in DEVICES:
        report = report_of("bisect", *traces, "--device", device)
        assert [finding["cause"] for finding in report["findings"]] == [cause], (device, report)
        confirmed = report["findings"][0]["confirmed"]
        assert confirmed is (None if cause in UNPROVABLE else True), (device, report)


def expect_gradients(gradients, tolerance):
    """They are arrays by name. The tolerance is for their global norm."""
    errors = []
    for first, second in (DEVICES, DEVICES[::-1]):
        report = report_of("replay", "--device", first, "--compare", second, "--save", first)
        assert report["verdict"] == "clean" and report["reproduced"], report
        assert report["comparison"]["agree"], report["comparison"]
        assert not report["opaque_ops"] and not report["host_ops"], report
        pairs = [(np.load(f"{first}/grad.{name}.npy"), want) for name, want in gradients.items()]
        squares = sum(np.square(got - want).sum() for got, want in pairs)
        errors.append(np.sqrt(squares / sum(np.square(want).sum() for _, want in pairs)))
    assert max(errors) < tolerance, errors
    return "gradients are {:.1e} off on the CPU and {:.1e} on CUDA".format(*errors)
