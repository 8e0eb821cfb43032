"""Runs a script in a forked process that has imported its framework, which saves seconds."""

import atexit
import importlib.util
import os
import sys
import traceback


def run_script(folder, settings):
    """With `settings`, it runs under the hooks of `nanhunt record`."""
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(output, stream)
    # Only the script may count as the user's code, and not the tests that started it.
    spec = importlib.util.spec_from_file_location("__main__", folder / "train.py")
    script = sys.modules["__main__"] = importlib.util.module_from_spec(spec)
    if settings is not None:
        os.environ["NANHUNT_RECORD"] = settings
        importlib.import_module("nanhunt.launch.boot").boot()
    try:
        spec.loader.exec_module(script)
    except Exception as error:
        sys.last_value = error
        traceback.print_exc()
    finally:
        # A forked process would leave without them.
        atexit._run_exitfuncs()
