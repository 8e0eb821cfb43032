"""The core scripts of the accuracy benchmark, under `watch`, and what their reports must state."""

import importlib.util
import json
import subprocess
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import nanhunt
from helpers import bisect, first_finding
from tensorflow_helpers import end_with_an_error

FOLDER = Path(__file__).parents[2] / "bench" / "accuracy" / "tensorflow"
TRUTHS = json.loads((FOLDER / "truth.json").read_text())
FACTS = {
    "core_while_compounding": ["on the 128th pass"],
    "core_product_handwritten_rule": ["the true gradient at [0, 2] is [2, 0]"],
    "core_softmax_classifier_eager": ["label 5", "rows 17 and 62", "[0, 5)", "here the op raised"],
    "core_softmax_classifier_xla": ["label 5", "rows 17 and 62", "[0, 5)", "would raise instead"],
    "core_where_cube_root": ["the value is finite, and only its derivative is not"],
}
# It has no function to watch. `test_tensorflow_command.py` runs it.
UNWATCHABLE = "core_dataset_map_log_offsets"
CASES = [
    name if name.startswith("core_") else pytest.param(name, marks=pytest.mark.full)
    for name in TRUTHS
    if name != UNWATCHABLE
]


def run_script(name, monkeypatch, **options):
    """Without options, unwatched."""
    spec = importlib.util.spec_from_file_location(name, FOLDER / f"{name}.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    with monkeypatch.context() as patch:
        if options and hasattr(script, "train_step"):
            script.train_step = nanhunt.watch(script.train_step, **options)
        elif options:
            callback = nanhunt.keras.Watch(**options)
            for name in ("fit", "predict"):
                patch.setattr(
                    keras.Model, name, with_callback(getattr(keras.Model, name), callback)
                )
        script.main()


def with_callback(method, callback):
    def call(*args, callbacks=(), **kwargs):
        return method(*args, callbacks=[callback, *callbacks], **kwargs)

    return call


@pytest.mark.parametrize("name", CASES)
def test_script(name, monkeypatch, capsys, end_program, tmp_path):
    truth, options = TRUTHS[name], {"path": tmp_path, "diagnosis_seconds": 0}
    if truth["healthy"]:
        run_script(name, monkeypatch)
        alone = capsys.readouterr().out
        run_script(name, monkeypatch, keep_every=50, **options)
        assert capsys.readouterr().out == alone
        assert not end_program()
        assert bisect(tmp_path)["verdict"] == "clean"
        return

    try:
        run_script(name, monkeypatch, **options)
    except nanhunt.NonFiniteError:
        pass
    except tf.errors.InvalidArgumentError:
        end_with_an_error()
    else:
        # It trains no variable.
        assert end_program()
    finding = first_finding(tmp_path)
    assert finding["cause"] in truth["causes"]
    assert finding["phase"] == truth["phase"]
    assert truth["step"] in (None, finding["step"])
    assert truth["samples"] in (None, finding["samples"])
    # No single line is at fault for a divergence.
    if truth["lines"] and finding["cause"] != "divergence":
        assert finding["location"]["code"].strip() in truth["lines"]
    for fact in FACTS.get(name, ()):
        report = subprocess.run(["nanhunt", "bisect", tmp_path], capture_output=True, text=True)
        assert fact in report.stdout
