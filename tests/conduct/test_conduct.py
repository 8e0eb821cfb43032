"""Whether nanhunt harms a run, cries wolf, or calls a failed run clean.

Each program runs as it is written, and with its nanhunt lines blanked, alone and under `record`.
`programs/expected.json` gives its kind, which `kinds.py` defines, or one of the `situations.py`.
"""

import functools
import json
from pathlib import Path

import pytest

from kinds import KINDS, Case
from situations import SITUATIONS

WAYS = ["watch", "record"]
# A quicker program, or test_same_verdict.py, shows much the same.
SLOW = {
    *("healthy_running_minimum", "noisy_gradients", "jax_last_step_gradient", "large_trace"),
    *("jax_skips_bad_loss", "tensorflow_skips_bad_loss", "skips_bad_loss", "retries_cholesky"),
    *("jax_metric_without_positives", "tensorflow_metric_without_positives", "skips_for_ever"),
    *("metric_without_positives", "inference_prints_nan", "keras_terminate_on_nan"),
    *("scaler_finds_its_scale", "scaler_skips_bad_loss", "update_makes_nan", "two_watched_steps"),
    *("evaluation_absent_class", "lightning_checkpoints", "healthy_random_draws"),
}


def list_checks(folder):
    """Yields each check's program, its name, and a function that yields what was wrong."""
    expectations = json.loads((folder / "expected.json").read_text())
    for name, expected in expectations["programs"].items():
        spellings = {"": ()}
        if "renamed" in expected:
            spellings[" renamed"] = tuple(expected["renamed"].items())
        for way in expected.get("ways", WAYS):
            for label, renames in spellings.items():
                case = Case(folder / f"{name}.py", way, expected, renames)
                yield name, f"{name} {way}{label}", functools.partial(KINDS[expected["kind"]], case)
    for details in expectations["situations"]:
        situation, name = details.pop("situation"), details.pop("program")
        for way in details.pop("ways", WAYS):
            check = functools.partial(SITUATIONS[situation], folder / f"{name}.py", way, **details)
            yield name, f"{situation} {name} {way}", check


def parameters():
    for program, name, check in list_checks(Path(__file__).with_name("programs")):
        # The checks of one program share its runs.
        marks = [pytest.mark.xdist_group(program), *[pytest.mark.full] * (program in SLOW)]
        yield pytest.param(check, id=name, marks=marks)


@pytest.mark.parametrize("check", list(parameters()))
def test_conduct(check):
    assert list(check()) == []
