"""Failures that only XLA makes. FMA and the rewrites need its usual optimisations, which the other
tests turn off, so most programs run in processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.extend
import numpy as np
import pytest

from helpers import bisect, first_finding
from jax_helpers import record_call
from schema_checks import assert_valid

CASE = Path(__file__).parents[2] / "bench/accuracy/jax/compiled_click_cross_entropy.py"
needs_regrouping = pytest.mark.skipif(
    jax.__version_info__ >= (0, 12), reason="this release of XLA no longer regroups these sums"
)
WATCHED = (
    "import nanhunt, train; "
    "train.train_step = nanhunt.watch(train.train_step, path='traces'); train.main()"
)
FUNCTIONS = """
import json, subprocess
import jax, jax.numpy as jnp, numpy as np
import nanhunt

def root_of_difference(a, b, hide):
    rest = hide(a * a) - hide(b * b)  # fuse a multiply-add
    return jnp.sqrt(rest)

def root_of_rest(a, b, hide):
    total = hide(a + b)
    rest = total.astype("float32") - 1  # drop a rounding
    return jnp.sqrt(rest)

def log_of_rest(p, hide):
    rest = hide(1 - p)
    return jnp.log(rest + 1e-8)  # regroup the arithmetic

def angle(x, squares, hide):
    length = jnp.sqrt(squares)
    return jnp.arccosh(x / hide(x, length))  # multiply by a reciprocal

x = np.arange(1, 257, dtype="float32")
narrow = [jnp.full(4, value, "bfloat16") for value in (1, -1e-3)]
CASES = {
    root_of_difference: ((x / 7, x / 7), lambda x: x),
    root_of_rest: (narrow, lambda x: x),
    log_of_rest: ((jnp.ones(4),), lambda x: x),
    angle: ((x, x * x), lambda x, divisor: divisor),
}
outcomes = {}
for function, (args, unchanged) in CASES.items():
    name = function.__name__
    compiled = jax.jit(function, static_argnums=len(args))
    with nanhunt.record(f"{name}.h5", framework="jax"):
        result = compiled(*args, unchanged)
    bisect = ["nanhunt", "bisect", f"{name}.h5", "--format", "json"]
    findings = json.loads(subprocess.run(bisect, capture_output=True).stdout)["findings"]
    outcomes[name] = {"fails": not np.isfinite(result).all()}
    if findings:
        advised = eval("lambda x, divisor=None: " + findings[0]["fix"]["summary"].split("`")[1])
        outcomes[name]["cured"] = bool(np.isfinite(compiled(*args, advised)).all())
        with jax.disable_jit():
            outcomes[name]["finite"] = bool(np.isfinite(compiled(*args, unchanged)).all())
print(json.dumps(outcomes))
"""
WHAT_IFS = {
    "root_of_difference": "fuse a multiply-add",
    "root_of_rest": "drop a rounding",
    "log_of_rest": "regroup the arithmetic",
    "angle": "multiply by a reciprocal",
}


def run(folder, *command):
    environment = {**os.environ, "XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )


def train(folder, source, way):
    (folder / "train.py").write_text(source)
    record = ["nanhunt", "record", "-o", "traces", "--"] if way == "record" else []
    return run(
        folder, *record, sys.executable, *(["-c", WATCHED] if way == "watch" else ["train.py"])
    )


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("functions")
    done = train(folder, FUNCTIONS, "alone")
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[needs_regrouping] * (x == "log_of_rest")) for x in WHAT_IFS]
)
def test_the_what_if_is_named_at_its_line_and_the_advice_cures(name, functions):
    folder, outcomes = functions
    assert outcomes[name] == {"fails": True, "finite": True, "cured": True}
    report = bisect(folder / f"{name}.h5")
    assert_valid(report, "report")
    (finding,) = report["findings"]
    assert (finding["cause"], finding["origin"]["kind"]) == ("kernel-mismatch", "compiler")
    assert (finding["details"]["region"], finding["details"]["what_if"]) == (name, WHAT_IFS[name])
    assert finding["origin"]["location"]["code"].endswith(f"# {WHAT_IFS[name]}")
    assert finding["fix"]["verified"] is None


@needs_regrouping
def test_without_a_replay_the_region_is_still_named(functions):
    (finding,) = bisect(functions[0] / "log_of_rest.h5", "--no-replay")["findings"]
    assert (finding["origin"]["kind"], finding["origin"]["name"]) == ("compiler", "log_of_rest")
    assert "compiled(*args, unchanged)" in finding["location"]["code"]


@needs_regrouping
def test_reduce_refuses_to_cut_and_a_copy_keeps_the_region(functions, tmp_path):
    reduce = ["nanhunt", "reduce", functions[0] / "log_of_rest.h5", "-o", "copy.json"]
    refused = run(tmp_path, *reduce)
    assert refused.returncode == 2 and "only when it is compiled" in refused.stderr
    assert run(tmp_path, *reduce, "--whole", "--strip").returncode == 0
    text = (tmp_path / "copy.json").read_text()
    assert_valid(json.loads(text), "trace")
    assert "log_of_rest" not in text
    assert first_finding(tmp_path / "copy.json")["details"]["what_if"] == "regroup the arithmetic"


@pytest.mark.parametrize("way", ["watch", "record"])
@needs_regrouping
def test_a_training_that_fails_only_under_jit(way, tmp_path):
    assert train(tmp_path, CASE.read_text(), way).returncode != 0
    finding = first_finding(tmp_path / "traces")
    assert (finding["cause"], finding["step"]) == ("kernel-mismatch", 7)
    assert (finding["origin"]["kind"], finding["origin"]["name"]) == ("compiler", "train_step")
    assert "1 - p + 1e-8" in finding["origin"]["location"]["code"]


@needs_regrouping
def test_a_skip_of_the_compiled_step_is_not_taken_for_an_update(tmp_path):
    update = "value - 0.5 * grad"
    source = CASE.read_text().replace(update, f"jnp.where(jnp.isfinite(loss), {update}, value)")
    assert train(tmp_path, source, "record").returncode == 0
    finding = first_finding(tmp_path / "traces")
    assert finding["handled"] and finding["origin"]["kind"] == "compiler"


def test_the_advised_training_is_healthy_and_keeps_its_bits(tmp_path):
    source = CASE.read_text().replace("1 - p +", "jax.lax.optimization_barrier(1 - p) +")
    source = source.replace("{float(loss):.5f}", "{np.array([loss, *state['weight']]).tobytes()}")
    alone, *others = (train(tmp_path, source, way) for way in ("alone", "watch", "record"))
    assert alone.stdout.count("loss b") == 12
    assert [(each.returncode, each.stdout) for each in others] == [(0, alone.stdout)] * 2


def test_a_miscompiled_op_that_no_what_if_reproduces_still_names_the_region(path):
    magnitude = jax.extend.core.Primitive("magnitude")
    magnitude.def_impl(abs)
    magnitude.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(magnitude, lambda context, x: [x])

    @jax.jit
    def roots(x):
        return jax.numpy.sqrt(magnitude.bind(x) * x * x + x)

    assert np.isnan(record_call(path, roots, np.full(4, -2, "float32"))).all()
    finding = first_finding(path)
    assert (finding["origin"]["kind"], finding["origin"]["name"]) == ("compiler", "roots")
    assert (finding["details"]["what_if"], finding["origin"]["confirmed"]) == ("none", None)
    assert finding["details"]["first_bad_result"] == "result"


def test_a_callback_that_answers_differently_is_not_taken_for_the_compiler(path):
    answers = [-1]

    @jax.jit
    def roots(x):
        return jax.numpy.sqrt(x * jax.pure_callback(lambda x: x * 0 + (answers or [1]).pop(), x, x))

    assert np.isnan(record_call(path, roots, np.ones(4, "float32"))).all()
    assert bisect(path)["verdict"] == "inconclusive"
