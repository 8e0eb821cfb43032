"""`nanhunt doctor`, with the real frameworks."""

import os
import sys
import venv
from pathlib import Path

import pytest

import nanhunt as package
from emulated_cuda import PLUGIN
from small_traces import nanhunt

TITLES = {"torch": "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX", "keras": "Keras"}
WORKS = "  watch   works\n  record  works\n"


def doctor(folder, only, set_up="", **variables):
    """As if `only` were all that is installed. Each Python runs `set_up` first."""
    hidden = f"import sys; sys.modules.update(dict.fromkeys({sorted(TITLES.keys() - only)}))"
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(f"{hidden}\n{set_up}")
    path = os.pathsep.join([str(folder / "site"), str(Path(package.__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": path} | variables
    return nanhunt("doctor", "--python", sys.executable, cwd=folder, env=environment)


@pytest.mark.parametrize("only", [{"jax"}, pytest.param(set(TITLES), marks=pytest.mark.full)])
def test_installed_frameworks_work(only, tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('the working directory is on the path')")
    done = doctor(tmp_path, only, NANHUNT_CUDA_PLUGIN="libm.so.6")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(WORKS) == (6 if "keras" in only else 1)
    assert all(f"\n{TITLES[name]} " in done.stdout for name in only)
    assert "CUDA plug-in: not usable" in done.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["json.py", "site"]


def test_a_name_that_is_really_gone_fails_it(tmp_path):
    # JAX uses the name too, but its module's hook hides it from nanhunt alone.
    set_up = """
from jax._src import core
kept = core.trace_state_clean
del core.trace_state_clean
def only_for_jax(name):
    if name == "trace_state_clean" and sys._getframe(1).f_globals["__name__"].startswith("jax"):
        return kept
    raise AttributeError(name)
core.__getattr__ = only_for_jax
"""
    done = doctor(tmp_path, {"jax"}, set_up)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "  watch   FAILS: the planted fault was not caught\n  record  works\n" in done.stdout
    assert "has no jax._src.core.trace_state_clean, so `watch`" in done.stdout


def test_no_framework_is_no_success_and_a_gpu_is_told(tmp_path):
    done = doctor(tmp_path, set(), NANHUNT_CUDA_PLUGIN=str(PLUGIN))
    assert done.returncode == 3
    assert "has none of" in done.stdout
    assert f"CUDA plug-in: usable, at {PLUGIN}\nGPU: usable" in done.stdout


def test_a_python_that_is_absent_or_lacks_the_package_is_named(tmp_path):
    python = tmp_path / "bin" / "python"
    done = nanhunt("doctor", "--python", python)
    assert done.returncode == 2 and f"{python} cannot be run" in done.stderr
    venv.create(tmp_path)
    done = nanhunt("doctor", "--python", tmp_path, env={"PATH": os.environ["PATH"]})
    assert done.returncode == 2 and f"{python}3 cannot import the nanhunt package" in done.stderr
