"""Runs the programs of the causes' pages."""

import warnings

import pytest
import torch


def run_program(source, folder):
    """Runs `source` as folder/example.py, and returns the exception that ended it, if any."""
    script = folder / "example.py"
    script.write_text(source)
    variables = {"__name__": "example"}
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.chdir(folder)
        warnings.simplefilter("ignore", UserWarning)
        try:
            exec(compile(source, script, "exec"), variables)
        except Exception as error:
            return error.with_traceback(None)
        finally:
            # A kernel that the program installed stays in PyTorch for as long as its Library lives.
            variables.clear()
    return None
