import gc
import os
import sys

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


@pytest.fixture(autouse=True)
def _new_run(monkeypatch):
    """Each test is a program of its own, and so is each process that it starts."""
    from nanhunt import runlog
    from nanhunt.catch import exits

    monkeypatch.delenv("NANHUNT_RUN", raising=False)
    yield
    exits.forget()
    runlog.forget()
    os.environ.pop("NANHUNT_RUN", None)
    if recording := sys.modules.get("nanhunt.recording"):
        recording._skipped.clear()
    if policy := sys.modules.get("nanhunt.catch.policy"):
        policy.Policy.has_trained = False
        policy._policies.clear()
        policy.trace_store_for.cache_clear()


@pytest.fixture
def end_program():
    """Does what nanhunt does at exit, and says whether that would change the exit status."""
    from nanhunt.catch import exits

    return exits.run_last_checks


@pytest.fixture(params=["small", "large"])
def size(request):
    if request.param == "large":
        request.getfixturevalue("large")


@pytest.fixture
def large(monkeypatch):
    """Has `watch` treat a small model as it does one that is costly to copy."""
    monkeypatch.setattr("nanhunt.catch.watcher._COPIED_BYTES_PER_STEP", 0)
    monkeypatch.setattr("nanhunt.catch.watcher._MAX_CALLS", 16)


@pytest.fixture(params=["idle", "busy"])
def lag(request, monkeypatch):
    """JAX computes behind the program's back. When "busy", a check is never ready unasked."""
    if request.param == "busy":
        monkeypatch.setattr("jax.default_backend", lambda: "gpu")
        monkeypatch.setattr("nanhunt.jax.core.array_stats.AsyncStats.ready", lambda _: False)


@pytest.fixture
def emulator(monkeypatch):
    from emulated_cuda import PLUGIN

    monkeypatch.setenv("NANHUNT_CUDA_PLUGIN", str(PLUGIN))
