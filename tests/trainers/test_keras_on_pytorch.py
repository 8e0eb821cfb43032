"""Runs the tests of `nanhunt.keras.Watch` in a process whose backend is PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

KERAS_TESTS = Path(__file__).parents[1] / "tensorflow" / "test_keras_watch.py"


@pytest.mark.parametrize(
    "chosen",
    [
        "(stopped and prompt) or scaler or spike",
        pytest.param("not dataset", marks=pytest.mark.full),
    ],
    ids=["quick", "all"],
)
def test_on_the_pytorch_backend(chosen):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        chosen,
        KERAS_TESTS,
    ]
    environment = {**os.environ, "KERAS_BACKEND": "torch"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
