import gc
import os

import pytest

os.environ.setdefault("HF_HUB_OFFLINE", "1")
pytest.register_assert_rewrite(
    "cause_checks", "fidelity_runs", "helpers", "name_removal", "reduce_checks"
)


@pytest.fixture(scope="session", autouse=True)
def _skip_imports_in_object_searches():
    # Every recording searches the live objects for modules, and imports leave a million of them.
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def path(tmp_path):
    """Where a test writes its trace."""
    return tmp_path / "trace.h5"


@pytest.fixture(params=["prompt", "late"])
def pace(request):
    """`watch` looks closely at small models. "late" treats them as it does costly ones."""
    if request.param == "late":
        request.getfixturevalue("late")


@pytest.fixture
def late(monkeypatch):
    from nanhunt.catch.pace import Pace

    monkeypatch.setattr(Pace, "check_is_due", lambda *_: False)
    monkeypatch.setattr(Pace, "snapshot_is_due", lambda _, steps, nbytes: steps >= 16)


@pytest.fixture(params=["idle", "busy"])
def lag(request, monkeypatch):
    """JAX computes behind the program's back. When "busy", a check is never ready unasked."""
    if request.param == "busy":
        for probe in ("Check", "ScalarCheck"):
            monkeypatch.setattr(f"nanhunt.jax.checks.{probe}.ready", lambda _: False)


@pytest.fixture
def emulator(monkeypatch):
    from emulated_cuda import PLUGIN

    monkeypatch.setenv("NANHUNT_CUDA_PLUGIN", str(PLUGIN))
