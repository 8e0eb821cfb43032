"""What a JAX trace says about a step: its ops, phases, lines, names and symptom."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import nanhunt
from helpers import (
    bisect,
    by_name,
    faithful_replay,
    first_finding,
    marked_line,
    read_graph,
    read_summary,
    relative_error,
    replay,
)
from jax_helpers import flat, normal, record_call
from nanhunt.jax.capture import interpreter

ONES = np.ones(4, "float32")
WITH_ZERO = np.float32([1, 4, 0, 9])
both_ways = pytest.mark.parametrize("compile_", [jax.jit, lambda f: f], ids=["jit", "eager"])


def verdict(finding):
    return finding["cause"], finding["location"]["line"], finding["phase"]


def names_in_phase(path, phase):
    return [site["name"] for site in read_graph(path)["sites"] if site["phase"] == phase]


@both_ways
def test_a_library_call_is_one_op_under_its_own_name(path, compile_):
    def loss(w, index):
        scores = jax.nn.softmax(jnp.take(w, index))
        return jnp.linalg.norm(jnp.arctanh(scores))

    w, index = normal(4), np.int32([0, 3, 1])
    record_call(path, compile_(jax.grad(loss)), w, index)
    names = ["take", "softmax", "arctanh", "norm"]
    assert names_in_phase(path, "forward") == names
    assert set(names_in_phase(path, "backward")) == {f"{name}_grad" for name in names}


@both_ways
def test_the_where_trap_is_found_and_its_fix_verified(path, compile_):
    def loss(w, x):
        root = jnp.sqrt(w * x)  # root
        return jnp.where(x > 0, root, 0.0).sum()  # where

    w, x = jnp.ones(4), np.float32([1, -4, 2, 9])
    with nanhunt.record(path) as trace:
        gradient = compile_(jax.grad(loss))(w, x)
        trace.input("x", x)
    assert np.isnan(gradient[1])
    finding = first_finding(path)
    assert verdict(finding) == ("unsafe-where", marked_line("root"), "backward")
    assert finding["related"][0]["line"] == marked_line("where")
    assert (finding["samples"], finding["confirmed"], finding["fix"]["verified"]) == (
        [1],
        True,
        True,
    )


def test_a_factor_computed_in_the_forward_pass_is_backward(path):
    def loss(w, x):
        harmless = jnp.linalg.norm(w[:, None] + 1, axis=1)
        length = jnp.linalg.norm(w[:, None] * x[:, None], axis=1)  # second norm
        return (harmless + length).sum()

    record_call(path, jax.jit(jax.grad(loss)), ONES.copy(), WITH_ZERO)
    assert verdict(first_finding(path)) == (
        "singular-gradient",
        marked_line("second norm"),
        "backward",
    )


def test_forward_mode_derivatives_are_told_from_values(path):
    def slopes(x):
        return jax.jvp(lambda x: jnp.sqrt(x) * 2, [x], [jnp.ones(4)])  # forward mode

    record_call(path, jax.jit(slopes), WITH_ZERO)
    assert verdict(first_finding(path))[:2] == ("singular-gradient", marked_line("forward mode"))


def test_a_call_in_a_python_loop_has_its_own_gradient_each_time(path):
    def loss(w):
        for _ in range(3):
            w = jnp.tanh(w)
        return w.sum()

    path = path.with_suffix(".json")
    record_call(path, jax.jit(jax.grad(loss)), ONES)
    trace = json.loads(path.read_text())
    names = [trace["sites"][op["site"]]["name"] for op in trace["ops"]]
    forward = [number for number, name in enumerate(names) if name == "tanh"]
    links = [
        op["forward"] for op, name in zip(trace["ops"], names, strict=True) if name == "tanh_grad"
    ]
    assert len(forward) == 3
    assert links == forward + forward[::-1]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("long_loop_ops", [10**9, 1], ids=["op by op", "compiled"])
def test_a_report_gives_the_pass_of_a_scan(path, monkeypatch, wrap, long_loop_ops):
    monkeypatch.setattr(interpreter, "_LONG_LOOP_OPS", long_loop_ops)

    def loss(w, xs):
        def cell(total, x):
            root = jnp.sqrt(w * x)  # in the scan
            return total + jnp.where(x > 0, root, 0.0), None

        return lax.scan(wrap(cell), 0.0, xs)[0]

    record_call(path, jax.jit(jax.grad(loss)), np.float32(2), WITH_ZERO)
    finding = first_finding(path)
    assert verdict(finding) == ("unsafe-where", marked_line("in the scan"), "backward")
    assert (finding["iteration"], finding["fix"]["verified"]) == ([2], True)


def test_a_report_gives_the_pass_of_a_while_loop(path):
    def grow(state):
        return state[0] + 1, state[1] * 1e10  # grows

    record_call(path, jax.jit(lambda x: lax.while_loop(lambda s: s[0] < 6, grow, (0, x))[1]), ONES)
    finding = first_finding(path)
    assert verdict(finding) == ("overflow", marked_line("grows"), "forward")
    assert finding["iteration"] == [3]


@pytest.mark.parametrize("in_scan", [False, True])
def test_a_handwritten_gradient_is_blamed_on_its_own_line(path, in_scan):
    @jax.custom_vjp
    def by_vjp(x):
        return jnp.sin(x)

    def backward(x, g):
        return (g * jnp.sin(2 * x) / (2 * jnp.sin(x)),)  # vjp

    by_vjp.defvjp(lambda x: (by_vjp(x), x), backward)

    @jax.custom_jvp
    def by_jvp(x):
        return jnp.sin(x)

    @by_jvp.defjvp
    def forward(primals, tangents):
        slope = jnp.sin(2 * primals[0]) / (2 * jnp.sin(primals[0]))  # jvp
        return by_jvp(*primals), slope * tangents[0]

    for function, line in ((by_vjp, marked_line("vjp")), (by_jvp, marked_line("jvp"))):

        def loss(x, function=function):
            return (lax.map(function, x[None]) if in_scan else function(x)).sum()

        record_call(path, jax.jit(jax.grad(loss)), WITH_ZERO)
        assert verdict(first_finding(path)) == ("custom-gradient", line, "backward")


@both_ways
def test_an_epsilon_is_known_from_before_rounding(path, compile_):
    with nanhunt.record(path) as trace:
        trace.output("y", compile_(lambda x: x / (x + 1e-8))(jnp.asarray(WITH_ZERO, "float16")))
    finding = first_finding(path)
    assert finding["cause"] == "low-precision-underflow"
    assert "1e-08" in str(finding)


def test_bad_indexes_replay_as_jax_treats_them(path):
    index = np.int32([1, 7])
    record_call(path, jax.jit(lambda x, index: x[index]), WITH_ZERO, index)
    report = bisect(path)
    assert report["verdict"] == "clean"
    assert "clamped" in report["warnings"][0]["message"]
    record_call(path, jax.jit(lambda x, index: jnp.take(x, index)), WITH_ZERO, index)
    assert first_finding(path)["cause"] == "index-out-of-range"

    def likelihood(x, labels):
        return jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1)

    record_call(path, jax.jit(likelihood), normal(2, 4), index)
    finding = first_finding(path)
    assert (finding["cause"], finding["samples"]) == ("label-out-of-range", [1])


def linear_loss(params, x):
    return jnp.mean((x * params["a"] + params["b"]) ** 2)


def test_a_block_of_several_calls_is_one_step(path):
    optimizer = optax.sgd(0.1, momentum=0.9)
    params = {"a": jnp.asarray(normal(4)), "b": jnp.ones(4)}
    opt_state, x = optimizer.init(params), normal(3, 4)
    with nanhunt.record(path):
        loss, gradients = jax.jit(jax.value_and_grad(linear_loss))(params, x)
        updates, opt_state = optimizer.update(gradients, opt_state)
        params = optax.apply_updates(params, updates)
    expected = flat("grad.params", gradients) | flat("new.params", params)
    expected |= flat("new.opt_state", opt_state) | {"loss": np.asarray(loss)}
    outputs = faithful_replay(path).outputs
    assert outputs.keys() == expected.keys()
    assert relative_error(outputs, expected) < 1e-6
    assert {name[:3] for name in names_in_phase(path, "optimizer")} == {"mul", "add"}


def test_gradients_that_are_only_returned_get_the_right_names(path):
    def loss(a, b, c):
        return jnp.sum(a * b) + jnp.sum(jnp.sin(c))

    a, b, c = (normal(4, seed=seed) for seed in range(3))
    gradients = record_call(path, jax.jit(jax.grad(loss, (2, 0, 1))), a, b, c)
    outputs = replay(path).outputs
    for name, gradient in zip("cab", gradients, strict=True):
        np.testing.assert_allclose(outputs[f"grad.{name}"], gradient, 1e-6)
    np.testing.assert_allclose(outputs["loss"], loss(a, b, c), 1e-6)


def test_a_scaled_gradient_that_the_block_tests_is_excused(path):
    gradient = jax.jit(jax.grad(lambda w, scale: scale * (w * w).sum().astype("float32")))

    def step(w):
        result = gradient(w, 2.0**20)
        return w - result if jnp.isfinite(result).all() else w

    w = jnp.ones(4, "float16")
    assert record_call(path, step, w) is w
    assert bisect(path)["verdict"] == "clean"
    record_call(path, gradient, w, 2.0**20)
    assert first_finding(path)["cause"] == "low-precision-overflow"


def test_a_result_in_the_shape_of_the_batch_is_not_its_next_version(path):
    def step(x, w):
        return jnp.exp(x), w - jax.grad(lambda w: (w * x).sum())(w)

    for function in (step, lambda x, w: step(x, w)[:1], lambda x, w: jnp.exp(x)):
        record_call(path, jax.jit(function), 100 * ONES, ONES.copy())
        assert read_summary(path)["symptom"]["kind"] == "returned"
        assert "new.x" not in by_name(read_graph(path)["outputs"])


@pytest.mark.parametrize("names", [("params", "x"), ("x", "params")])
def test_weights_that_are_not_trained_are_known_by_their_use(path, names):
    weights, batch = names
    layer = eval(f"lambda {weights}, {batch}: {batch} @ {weights}[0] + {weights}[1]")
    record_call(path, jax.jit(layer), (normal(4, 3), normal(3)), normal(5, 4))
    roles = {entry["name"]: entry["role"] for entry in read_graph(path)["inputs"]}
    assert roles == {f"{weights}.0": "parameter", f"{weights}.1": "parameter", batch: "batch"}


def test_donated_buffers_are_kept_and_still_donated(path):
    step = jax.jit(lambda w, x: w - jax.grad(lambda w: (w * w * x).sum())(w), donate_argnums=0)
    first = jnp.asarray(WITH_ZERO) + 1
    with nanhunt.record(path):
        second = step(first, ONES)
        third = step(second, ONES)
    assert first.is_deleted()
    assert second.is_deleted()
    np.testing.assert_array_equal(third, WITH_ZERO + 1)
    assert any(np.array_equal(output, third) for output in faithful_replay(path).outputs.values())


def test_recording_neither_retraces_nor_repeats_prints(path, capsys):
    @jax.jit
    def step(x):
        print("traced")
        jax.debug.print("ran")
        return x + 1

    x = jnp.ones(4)
    step(x)
    record_call(path, step, x)
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["traced", "ran", "ran"]
    np.testing.assert_array_equal(faithful_replay(path).outputs["result"], ONES + 1)


def test_a_nan_read_into_python_counts_where_there_are_no_gradients(path):
    x = jnp.asarray(WITH_ZERO)
    with nanhunt.record(path):
        jnp.log(x - 5).sum()
        float((x / x).sum())  # fetched
    assert read_summary(path)["symptom"]["kind"] == "fetched"
    assert verdict(first_finding(path)) == ("divide-by-zero", marked_line("fetched"), "forward")


def test_a_call_that_debug_nans_stops_is_recorded(path):
    step = jax.jit(lambda x: jnp.log(x - 5) * 2)  # stopped
    with pytest.raises(FloatingPointError), jax.debug_nans(True):
        record_call(path, step, WITH_ZERO)
    assert verdict(first_finding(path))[:2] == ("log-of-nonpositive", marked_line("stopped"))


def test_a_function_compiled_ahead_of_time_is_opaque(path):
    compiled = jax.jit(lambda x: x / x).lower(WITH_ZERO).compile()
    record_call(path, compiled, WITH_ZERO)
    assert "ahead of time" in read_summary(path)["notes"][0]
    assert first_finding(path)["cause"] == "unknown"


def test_a_state_that_data_rules_out_fails_in_the_gradient_of_logsumexp(path):
    def evidence(w, x):
        start = jnp.log(x)
        arrivals = jax.nn.logsumexp(start + w, axis=1)  # arrivals
        return jax.nn.logsumexp(arrivals)

    def descend(w, x):
        return w - jax.grad(evidence)(w, x)

    record_call(path, jax.jit(descend), jnp.ones(3), np.outer(WITH_ZERO, ONES[:3]))
    finding = first_finding(path)
    assert verdict(finding)[:2] == ("fully-masked-softmax", marked_line("arrivals"))
    # From JAX 0.12 on the gradient subtracts the infinities, and a finite value cures that.
    remedy = "fix" if jax.__version_info__ >= (0, 12) else "stopgap"
    assert finding["confirmed"] and finding[remedy]["verified"]


def quotient(a, b):
    partial = a / b
    return partial / b  # reassociated


def root_of_rest(a, b):
    rest = (a + b).astype("float32") - 1
    return jnp.sqrt(rest)  # unrounded


def round_trip(x):
    large = jnp.exp(x)  # hidden
    return jnp.log(large)


def inverse_of_rest(a, b):
    rest = (a + b).astype("float32") - 1
    return 1 / rest  # rounded


# XLA keeps a fused bfloat16 sum in float32. In older releases it also rewrites by algebra.
FUSION_MAKES = [(root_of_rest, "bfloat16", (1, -1e-3), "unrounded")]
FUSION_HIDES = [(inverse_of_rest, "bfloat16", (1, 1e-3), "rounded")]
if jax.__version_info__ < (0, 12):
    FUSION_MAKES.append((quotient, "float32", (1e-25, 1e-25), "reassociated"))
if jax.__version_info__ < (0, 11):
    FUSION_HIDES.append((round_trip, "float32", (100,), "hidden"))


@pytest.mark.parametrize(("function", "dtype", "values", "marker"), FUSION_MAKES)
def test_a_nan_that_only_fusion_makes_is_placed(function, dtype, values, marker, path):
    args = [jnp.full(4, value, dtype) for value in values]
    assert np.isfinite(function(*args)).all()
    assert not np.isfinite(record_call(path, jax.jit(function), *args)).any()
    report = bisect(path)
    assert f":{marked_line(marker)}" in report["notes"][0]
    assert verdict(report["findings"][0])[:2] == ("kernel-mismatch", marked_line(marker))
    assert report["findings"][0]["origin"]["kind"] == "compiler"


@pytest.mark.parametrize(("function", "dtype", "values", "marker"), FUSION_HIDES)
def test_a_nan_that_fusion_hides_is_noted_and_no_failure(function, dtype, values, marker, path):
    args = [jnp.full(4, value, dtype) for value in values]
    assert np.isfinite(record_call(path, jax.jit(function), *args)).all()
    report = bisect(path)
    assert report["verdict"] == "clean"
    assert "fusion hides" in report["notes"][0]
    assert f":{marked_line(marker)}" in report["notes"][0]


def root_loss(w, x):
    return jnp.sqrt((x * w) ** 2).mean()  # sharded


def by_annotation(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))
    step = jax.jit(lambda w, x: w - jax.grad(root_loss)(w, x))

    def run(w, x):
        with jax.set_mesh(mesh):
            return step(w, x)

    return run, NamedSharding(mesh, P("model")), NamedSharding(mesh, P("data", "model"))


def by_shard_map():
    mesh = jax.make_mesh((4,), ("data",))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def loss(w, x):
        return lax.pmean(root_loss(w, x), "data")

    step = jax.jit(lambda w, x: w - jax.grad(loss)(w, x))
    return step, NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: by_annotation(jax.sharding.AxisType.Auto),
        lambda: by_annotation(jax.sharding.AxisType.Explicit),
        by_shard_map,
    ],
    ids=["auto", "explicit", "shard_map"],
)
def test_a_sharded_step_is_one_trace(path, make):
    step, weights, rows = make()
    w, data = jax.device_put(normal(4), weights), normal(8, 4)
    new = record_call(path, step, w, jax.device_put(data, rows))
    assert read_summary(path)["device"].count("cpu") == 4
    np.testing.assert_allclose(faithful_replay(path).outputs["new.w"], new, 1e-5)
    data[5] = 0
    record_call(path, step, w, jax.device_put(data, rows))
    finding = first_finding(path)
    assert verdict(finding) == ("singular-gradient", marked_line("sharded"), "backward")
    assert finding["samples"] == [5]


def test_collectives_replay_as_they_ran(path):
    def exchange(x):
        def shift(carry, _):
            return lax.ppermute(carry, "a", [(0, 1)]) + carry, lax.pmax(carry, "b")

        return (
            lax.psum(x, ("a", "b")) + lax.axis_index("b"),
            lax.all_gather(x, "b", axis=1, tiled=True),
            lax.psum_scatter(x, "a", scatter_dimension=1, tiled=True),
            lax.all_to_all(x, "b", 1, 0, tiled=True),
            lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
            lax.scan(shift, x, length=2)[0],
        )

    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    sharded = jax.shard_map(exchange, mesh=mesh, in_specs=P(("b", "a")), out_specs=P("a", "b"))
    with nanhunt.record(path) as trace:
        expected = jax.jit(sharded)(normal(8, 4))
        trace.output("y", expected)
    assert relative_error(faithful_replay(path).outputs, flat("y", expected)) < 1e-6


def test_pmap_is_one_trace(path):
    def step(w, x):
        return w - lax.pmean(jax.grad(root_loss)(w, x), "devices")

    w, x = np.tile(normal(4), (4, 1)), normal(4, 2, 4)
    with nanhunt.record(path) as trace:
        new = jax.pmap(step, "devices")(w, x)
        trace.output("y", new)
    np.testing.assert_allclose(faithful_replay(path).outputs["y"], new, 1e-5)
    assert by_name(read_graph(path)["inputs"])["x"]["role"] == "batch"


def test_a_call_that_cannot_run_op_by_op_still_leaves_a_trace(path, monkeypatch):
    def refuse(*args):
        raise RuntimeError("no kernel")

    monkeypatch.setattr("nanhunt.jax.internals.bind", refuse)
    record_call(path, jax.jit(lambda x: jnp.log(x).sum()), WITH_ZERO)
    report = bisect(path)
    assert "no kernel" in report["notes"][0]
    assert report["findings"][0]["cause"] == "unknown"


def test_a_gradient_that_no_variable_holds_is_checked(path):
    with nanhunt.record(path):
        np.asarray(jax.grad(lambda w: jnp.sqrt(w).sum())(jnp.zeros(2)))
    assert first_finding(path)["cause"] == "singular-gradient"


@both_ways
def test_a_block_follows_its_gradients_into_an_older_thread(path, compile_):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with nanhunt.record(path):
            pool.submit(compile_(jax.grad(lambda w: jnp.sqrt(w).sum())), WITH_ZERO).result()
    assert first_finding(path)["cause"] == "singular-gradient"


@pytest.mark.parametrize(("daemon", "expected"), [(False, "found"), (True, "clean")])
def test_a_block_follows_a_worker_that_it_starts_but_no_loader(path, daemon, expected):
    with nanhunt.record(path):
        thread = threading.Thread(target=jax.jit(lambda x: jnp.log(-x)), args=[ONES], daemon=daemon)
        thread.start()
        thread.join()
        jnp.sum(ONES)
    assert bisect(path)["verdict"] == expected
