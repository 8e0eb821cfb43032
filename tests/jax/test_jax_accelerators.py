"""What differs on a GPU or TPU, with the CPU standing in. The GPU bundle tries the real thing."""

import gc
import tracemalloc
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import mlir

import nanhunt
from helpers import faithful_replay, first_finding, read_graph, relative_error
from jax_helpers import normal, record_call
from nanhunt.jax.core import arrays, kernels
from nanhunt.jax.core.array_stats import measure
from nanhunt.trace.dtypes import DType

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# No other test has arrays of these shapes.
STATE, BATCH = (37, 3), (41, 3)


@pytest.fixture
def accelerator(monkeypatch):
    """Its memory is JAX's live arrays. Python's collector does not see that, so it is off."""
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr("nanhunt.jax.core.array_stats.AsyncStats.ready", lambda _: False)
    monkeypatch.setattr("nanhunt.jax.core.offload.SPARE_BYTES", 0)
    # On the CPU NumPy's view of an array would keep it alive.
    view = arrays.to_host
    monkeypatch.setattr(arrays, "to_host", lambda array: np.array(view(array)))
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def pretend(monkeypatch, platform, capability=None, memory=None):
    device = SimpleNamespace(
        platform=platform, compute_capability=capability, memory_stats=lambda: memory
    )
    monkeypatch.setattr("nanhunt.jax.core.devices.current", lambda: device)


def on_device(shape):
    return len({x.unsafe_buffer_pointer() for x in jax.live_arrays() if x.shape == shape})


def batch(number, bad=None):
    x = np.abs(normal(*BATCH, seed=number)) + 0.5
    x[2] *= number != bad
    return jax.device_put(x)


def update(weight, x, scale=1.0):
    loss_of = lambda weight: jnp.linalg.norm(x * weight.mean(0) * scale, axis=1).mean()  # noqa: E731
    loss, gradient = jax.value_and_grad(loss_of)(weight)
    return weight - 0.1 * gradient, loss


DONATING, KEEPING = jax.jit(update, donate_argnums=0), jax.jit(update)
STEPS = {
    "donating": DONATING,
    "keeping": KEEPING,
    "python, donating": lambda weight, x: DONATING(weight, x),
    "python, keeping": lambda weight, x: KEEPING(weight, x),
}


@pytest.mark.parametrize("name", STEPS)
def test_watch_holds_no_old_state_and_no_old_batches(tmp_path, accelerator, large, name):
    watched, weight = nanhunt.watch(STEPS[name], path=tmp_path), jnp.ones(STATE)
    with pytest.raises(nanhunt.NonFiniteError):
        for number in range(10):
            weight, _ = watched(weight, batch(number, bad=8))
            assert on_device(STATE) == 1 and on_device(BATCH) <= (name == "donating")
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["step"], finding["samples"]) == ("singular-gradient", 8, [2])


def test_watch_does_not_hold_results_that_the_program_drops(tmp_path, accelerator):
    watched = nanhunt.watch(jax.jit(jax.grad(lambda w, x: (w.mean() * x).sum())), path=tmp_path)
    weight = jnp.ones(STATE)
    for number in range(3):
        watched(weight, batch(number))
        assert on_device(STATE) == 1


@pytest.mark.parametrize("on_failure", ["raise", "skip", "continue"])
def test_a_re_run_takes_the_place_of_the_state(
    tmp_path, accelerator, large, monkeypatch, on_failure
):
    seen, restored = [], arrays.HostCopy.restored

    def counting(saved):
        array = restored(saved)
        seen.append(on_device(STATE))
        return array

    monkeypatch.setattr(arrays.HostCopy, "restored", counting)
    watched = nanhunt.watch(DONATING, path=tmp_path, on_failure=on_failure)
    weight, plain = jnp.ones(STATE), np.ones(STATE, "float32")
    try:
        for number in range(7):
            weight, _ = watched(weight, batch(number, bad=4))
    except nanhunt.NonFiniteError:
        assert on_failure == "raise"
    else:
        weight = np.array(weight)
        for number in range(7):
            if number != 4 or on_failure == "continue":
                plain = np.array(KEEPING(plain, batch(number, bad=4))[0])
        np.testing.assert_array_equal(weight, plain)
    assert max(seen) == 1
    assert first_finding(tmp_path)["step"] == 4


def test_healthy_state_comes_back_from_a_re_run_as_it_was(tmp_path, accelerator):
    """Steps that change nothing may have been skipped, which only a re-run shows."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:3], "a"), jax.P(None, "a"))

    def guarded(weight, x, rate):
        gradient = jax.grad(lambda weight: (weight.mean(0) * x).sum())(weight)
        return jnp.where(jnp.isfinite(gradient).all(), weight - rate * gradient, weight)

    def train(step):
        weight = jax.device_put(np.ones(STATE, "float32"), sharding)
        for number in range(6):
            weight = step(weight, batch(number), np.float32(number != 2))
        return weight

    step = jax.jit(guarded, donate_argnums=0)
    plain, watched = train(step), train(nanhunt.watch(step, path=tmp_path))
    np.testing.assert_array_equal(watched, plain)
    assert watched.sharding == plain.sharding


def test_frozen_weights_are_copied_to_the_host_once(tmp_path, accelerator, monkeypatch):
    copied, save = [], arrays.HostCopy.__init__
    monkeypatch.setattr(
        arrays.HostCopy, "__init__", lambda saved, x: copied.append(x.shape) or save(saved, x)
    )
    watched, weight, frozen = nanhunt.watch(DONATING, path=tmp_path), jnp.ones(STATE), jnp.ones(3)
    for number in range(6):
        weight, _ = watched(weight, batch(number), frozen)
    assert copied.count(STATE) > 3 and copied.count((3,)) == 1


def test_a_snapshot_goes_back_shard_by_shard(monkeypatch):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:3], "a"), jax.P(None, "a"))
    saved = arrays.HostCopy(jax.device_put(normal(*STATE), sharding))
    given, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, to: given.append(type(x)) or put(x, to))
    array = saved.restored()
    assert given == [np.ndarray] and array.sharding == sharding
    np.testing.assert_array_equal(array, normal(*STATE))


def test_a_block_keeps_what_the_program_has_dropped_on_the_host(path, accelerator):
    weight = jnp.ones(STATE)
    with nanhunt.record(path, framework="jax"):
        for number in range(5):
            _, loss = KEEPING(weight, batch(number, bad=1))
            assert on_device(BATCH) <= 1
    assert first_finding(path)["cause"] == "singular-gradient"
    assert on_device(BATCH) == 0


def test_a_block_leaves_no_copy_of_the_local_variables(path, accelerator):
    weight = jnp.ones(STATE)
    old = weakref.ref(weight)
    with nanhunt.record(path, framework="jax"):
        new, _ = KEEPING(weight, batch(0))
    weight = new
    assert old() is None


def test_a_large_result_is_counted_in_chunks():
    logits = np.ones((1, 64, 1 << 17), jnp.bfloat16)
    logits[0, 3], logits[0, 9, -1], logits[0, 60, :2] = np.nan, -np.inf, -7
    tracemalloc.start()
    counts, measured = arrays.count(logits, DType.BFLOAT16), measure(logits)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert counts == measured.counts == (1 << 17, 0, 1, 7)
    assert peak < logits.nbytes


def nodes_of(path, primitive):
    nodes = (node for body in read_graph(path)["bodies"] for node in body["nodes"])
    return [node for node in nodes if node["op"] == primitive]


@pytest.mark.parametrize(
    ("platform", "capability", "precision", "dtype", "tf32"),
    [
        ("gpu", "9.0", None, "float32", True),
        ("gpu", "12.0", "high", "float32", True),
        ("gpu", "9.0", "highest", "float32", False),
        ("gpu", "9.0", None, "bfloat16", False),
        ("gpu", "7.5", None, "float32", False),
        ("gpu", "gfx942", None, "float32", False),
        ("cpu", None, None, "float32", False),
    ],
)
def test_tf32_is_recorded(path, monkeypatch, platform, capability, precision, dtype, tf32):
    pretend(monkeypatch, platform, capability)
    x = jnp.ones((1, 2, 2), dtype)
    with jax.default_matmul_precision(precision):
        record_call(path, jax.jit(lambda x: lax.conv(x @ x, x, [1], "SAME")), x)
    nodes = nodes_of(path, "dot") + nodes_of(path, "conv")
    assert [node.get("tf32", False) for node in nodes] == [tf32] * 2
    faithful_replay(path)


@pytest.mark.parametrize(("precision", "expected"), [(None, 1), ("highest", 1 + 2**-10)])
def test_a_tpu_rounds_factors_to_bfloat16(path, monkeypatch, precision, expected):
    pretend(monkeypatch, "tpu")
    product = jax.jit(lambda x, y: jnp.dot(x, y, precision=precision))
    record_call(path, product, np.float32([1 + 2**-10]), np.float32([1]))
    assert faithful_replay(path).outputs["result"] == expected


def test_a_dot_algorithm_can_overflow_its_factors(path):
    product = jax.jit(lambda x, y: jnp.dot(x, y, precision="F16_F16_F16"))
    x = np.full((2, 2), 1e5, "float32")
    assert np.isinf(record_call(path, product, x, 1 / x)).all()
    assert np.isinf(faithful_replay(path).outputs["result"]).all()
    assert first_finding(path)["cause"] == "low-precision-overflow"


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_only_a_gpu_keeps_denormals(path, monkeypatch, platform):
    pretend(monkeypatch, platform)
    record_call(path, jax.jit(lambda x: x * 1e-10), np.float32([1e-30]))
    assert bool(faithful_replay(path).outputs["result"] > 0) == (platform == "gpu")


@pytest.fixture
def placed(monkeypatch):
    """The device of each equation that runs alone."""
    found, run = [], kernels._run
    monkeypatch.setattr(
        kernels, "_run", lambda *args: found.append(jax.config.jax_default_device) or run(*args)
    )
    return found


def test_ops_run_on_the_device_of_the_step(path, placed):
    record_call(path, jax.jit(jnp.log), jax.device_put(np.float32([-1]), jax.devices()[2]))
    assert set(placed) == {jax.devices()[2]}


def test_an_op_that_does_not_fit_its_device_runs_on_the_cpu(path, placed, monkeypatch):
    pretend(monkeypatch, "gpu", memory={"bytes_limit": 10 << 20, "bytes_in_use": 9 << 20})
    x = jax.device_put(np.ones(1 << 18, "float32"), jax.devices()[2])
    record_call(path, jax.jit(lambda x: jnp.log(-(x * x).sum())), x)
    assert (placed[0], placed[-1]) == (jax.devices()[0], jax.devices()[2])
    assert first_finding(path)["cause"] == "log-of-nonpositive"


def plain_attention(query, key, value, bias, *_, scale, mask_type, sliding_window_length, **rest):
    return jax.nn.dot_product_attention(
        *(x.astype("float32") for x in (query, key, value)),
        bias.astype("float32") if bias.size else None,
        scale=scale,
        is_causal=mask_type.name == "CAUSAL",
        local_window_size=sliding_window_length and (sliding_window_length - 1, 0),
        return_residual=True,
    )


def forward_kernel(*operands, is_training, **params):
    output, logsumexp = plain_attention(*operands, **params)
    return [output.astype(operands[0].dtype), logsumexp.transpose(0, 2, 1)][: 1 + is_training]


def backward_kernel(*operands, **params):
    _, pull_back = jax.vjp(lambda *given: plain_attention(*given, **params)[0], *operands[:4])
    return pull_back(operands[-1].astype("float32"))[: 3 + params["variadic_args"][1]]


@pytest.fixture
def cudnn_on_the_cpu(monkeypatch):
    """JAX's own primitives and rules, with plain attention in place of the two kernels."""
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: True)
    for name, kernel in (("fwd", forward_kernel), ("bwd", backward_kernel)):
        for suffix in ("", "_wrapper"):
            primitive = getattr(cudnn, f"_dot_product_attention_{name}_p{suffix}")
            mlir.register_lowering(primitive, mlir.lower_fun(kernel), platform="cpu")


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"has_bias": True}, {"is_causal": True, "local_window_size": (2, 0)}],
    ids=["causal", "bias", "window"],
)
def test_cudnn_attention(path, cudnn_on_the_cpu, options):
    shapes = {"query": (2, 6, 4, 8), "key": (2, 6, 2, 8), "value": (2, 6, 2, 8)}
    options = dict(options)
    shapes |= {"bias": (1, 4, 6, 6)} if options.pop("has_bias", False) else {}
    given = {x: jnp.asarray(normal(*y, seed=len(x)), "float16") for x, y in shapes.items()}

    def loss_of(params):
        mixed = jax.nn.dot_product_attention(**params, **options, implementation="cudnn")
        return jnp.sin(mixed.astype("float32")).sum()

    gradients = record_call(path, jax.jit(jax.grad(loss_of)), given)
    outputs = faithful_replay(path).outputs
    for name, gradient in gradients.items():
        assert relative_error(outputs, {f"grad.given.{name}": np.float32(gradient)}) < 3e-3
