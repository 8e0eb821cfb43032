"""What differs on a GPU, with the CPU standing in."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import nanhunt
from helpers import bisect, faithful_replay, first_finding, read_graph
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import compiled_ops
from nanhunt.tensorflow.capture.thread_state import thread
from nanhunt.tensorflow.checks import norms
from nanhunt.tensorflow.core import devices, tensors
from tensorflow_helpers import normal, record_forked, recording

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """Every tensor is on it, but those that nanhunt has moved. Gives the shapes of those."""
    moved, view = {}, internals.host_array

    def on_host(tensor):
        (copy,) = internals.run_op("DeepCopy", [tensor], ("T", internals.type_number(tensor)), 1)
        moved[internals.identity_of(copy)] = internals.shape_of(copy)
        return copy

    monkeypatch.setattr(devices, "has_accelerator", lambda: True)
    monkeypatch.setattr(devices, "on_host", on_host)
    monkeypatch.setattr(
        devices, "type_of", lambda x: "CPU" if internals.identity_of(x) in moved else "GPU"
    )
    monkeypatch.setattr(devices, "_has_tensor_cores_for_tf32", lambda: True)
    monkeypatch.setattr(devices, "SPARE_BYTES", 0)
    # NumPy has no view of a GPU's memory.
    monkeypatch.setattr(internals, "host_array", lambda tensor: np.array(view(tensor)))
    # Python's collector does not see it either.
    gc.disable()
    yield moved.values()
    gc.enable()


def address_of(variable):
    """It changes if the variable is written while something else holds its contents."""
    (contents,) = internals.run_op("ReadVariableOp", [variable.handle], ("dtype", 1), 1)
    return internals._numpy(contents).ctypes.data


class Training:
    """The moment is never read, so only nanhunt can hold its contents."""

    def __init__(self):
        self.weight = tf.Variable(normal(3), name="weight")
        self.moment = tf.Variable(tf.zeros([2000, 3]), name="moment")

    def step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sqrt(tf.reduce_sum(tf.square(x * self.weight), 1)))
        gradient = tape.gradient(loss, self.weight)
        self.weight.assign_sub(0.01 * gradient)
        self.moment.assign_add(tf.broadcast_to(gradient, self.moment.shape), read_value=False)
        return loss


def batch(number, bad=None):
    x = normal(4, 3, seed=number).numpy()
    x[2] *= number != bad
    return tf.constant(x)


@both_ways
@pytest.mark.parametrize("options", [{}, {"on_failure": "skip"}, {"keep_every": 3}], ids=str)
def test_watch_holds_no_second_state(tmp_path, large, wrap, options):
    training = Training()
    step = nanhunt.watch(wrap(training.step), path=tmp_path, **options)
    step(batch(0))
    for number in range(1, 6):
        before = address_of(training.moment)
        step(batch(number))
        assert address_of(training.moment) == before


@both_ways
def test_a_block_holds_no_second_state(path, wrap):
    training = Training()
    step = wrap(training.step)
    step(batch(0))
    before = address_of(training.moment)
    with recording(path):
        step(batch(1))
    assert address_of(training.moment) == before
    np.testing.assert_allclose(faithful_replay(path).outputs["new.moment"], training.moment, 1e-5)


def test_old_batches_leave_the_device_and_a_re_run_copies_no_variable(tmp_path, large, monkeypatch):
    copied, scratch = [], tensors.scratch_variable
    monkeypatch.setattr(tensors, "scratch_variable", lambda *x: copied.append(x) or scratch(*x))
    training, plain, given = Training(), Training(), []
    step = nanhunt.watch(tf.function(training.step), path=tmp_path)
    with pytest.raises(nanhunt.NonFiniteError):
        for number in range(9):
            x = batch(number, bad=6)
            given.append(weakref.ref(x))
            step(x)
            assert sum(each() is not None for each in given) == 1
            plain.step(x)
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["step"], finding["samples"]) == ("singular-gradient", 6, [2])
    assert not copied
    np.testing.assert_allclose(training.moment, plain.moment, 1e-5)


def test_eager_draws_leave_the_device(tmp_path, gpu, monkeypatch):
    monkeypatch.setattr("nanhunt.tensorflow.watch.adapter._MAX_DRAWN_BYTES", 0)
    training = Training()
    step = nanhunt.watch(lambda x: training.step(x * tf.random.uniform([4, 1])), path=tmp_path)
    with pytest.raises(nanhunt.NonFiniteError):
        for number in range(3):
            step(batch(number, bad=2))
    assert list(gpu).count((4, 1)) == 3
    assert first_finding(tmp_path)["cause"] == "singular-gradient"


def test_a_narrow_tensor_is_measured_in_chunks(monkeypatch):
    sizes, cast = [], tf.cast
    monkeypatch.setattr(norms, "_CHUNK", 16)
    monkeypatch.setattr(tf, "cast", lambda x, to: sizes.append(x.shape) or cast(x, to))
    x = normal(5, 7, dtype="float16")
    (measured,) = norms.measure([x])
    assert measured.norm == pytest.approx(np.linalg.norm(np.float32(x)), 1e-6)
    assert sizes == [[16], [16], [3]]


def marks_of(path):
    nodes = (node for body in read_graph(path)["bodies"] for node in body["nodes"])
    return [node.get("tf32", False) for node in nodes if node["op"] in ("dot", "conv")]


@pytest.mark.parametrize(
    ("is_enabled", "dtype", "tf32"),
    [(True, "float32", True), (False, "float32", False), (True, "float64", False)],
)
def test_tf32_is_recorded(path, request, is_enabled, dtype, tf32):
    request.addfinalizer(lambda: tf.config.experimental.enable_tensor_float_32_execution(True))
    tf.config.experimental.enable_tensor_float_32_execution(is_enabled)
    x = normal(1, 2, 2, 2, dtype=dtype)
    with recording(path) as trace:
        trace.output("y", tf.nn.conv2d(x @ x, x, 1, "SAME"))
    assert marks_of(path) == [tf32] * 2
    faithful_replay(path)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_only_xla_keeps_denormals(path, monkeypatch, jit_compile):
    compiled, run = [], compiled_ops._compiled
    monkeypatch.setattr(
        compiled_ops, "_compiled", lambda op, inputs: compiled.append(op.kind) or run(op, inputs)
    )
    function = tf.function(lambda x, y: -(x * y), jit_compile=jit_compile)
    with recording(path) as trace:
        trace.output("y", function(tf.constant([1e-30, 1]), tf.constant([1e-10, 1])))
    assert (faithful_replay(path).outputs["y"][0] < 0) == jit_compile
    # TensorFlow's own kernel flushes, so it cannot stand in for XLA's.
    assert compiled == ["Mul"] * jit_compile


def gather_as_on_a_gpu(table, ids):
    """gather_functor_gpu.cu.h gives zeros for an index out of range, and reports nothing."""
    table, ids = np.asarray(table), np.asarray(ids)
    is_inside = (ids >= 0) & (ids < len(table))
    rows = np.where(is_inside[:, None], table[np.where(is_inside, ids, 0)], 0)
    return [internals.EagerTensor(rows, "")]


def test_xla_clamps_an_index_for_which_the_plain_kernel_reads_zeros(path, monkeypatch):
    run_op = internals.run_op

    def on_gpu(kind, inputs, *rest):
        return (
            gather_as_on_a_gpu(*inputs[:2]) if kind == "GatherV2" else run_op(kind, inputs, *rest)
        )

    monkeypatch.setattr(internals, "run_op", on_gpu)
    function = tf.function(lambda table, ids: 1 / tf.gather(table, ids), jit_compile=True)
    with recording(path) as trace:
        trace.output("y", native := function(normal(3, 2), tf.constant([0, 7])))
    np.testing.assert_allclose(faithful_replay(path).outputs["y"], native, 1e-6)
    assert bisect(path)["verdict"] == "clean"


def test_a_nan_from_the_zeros_of_a_bad_index_comes_with_that_index(path):
    table, ids, axis = normal(3, 2), tf.constant([0, 7]), tf.constant(0)
    with recording(path) as trace:
        trace.input("ids", ids)
        inputs = [table, ids, axis]
        (rows,) = thread.log.op("GatherV2", (), inputs, lambda: gather_as_on_a_gpu(table, ids))
        trace.output("y", rows / tf.sqrt(tf.reduce_sum(rows * rows, 1, keepdims=True)))
    report = bisect(path)
    (finding,) = report["findings"]
    assert finding["samples"] == [1]
    assert any("GatherV2" in note and "out of range" in note for note in finding["notes"])
    assert "index 7 is outside [0, 3)" in report["warnings"][0]["message"]


def test_a_bad_label_gives_a_row_of_nan(path):
    """sparse_xent_op.cc checks the labels only on the CPU. XLA's kernel does as the GPU's."""
    logits, labels = normal(4, 3), tf.constant([0, 1, 3, 2])
    kernel = partial(tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits, features=logits, labels=labels)
    results = list(tf.function(lambda: kernel(), jit_compile=True)())
    with recording(path) as trace:
        trace.input("labels", labels)
        kind = "SparseSoftmaxCrossEntropyWithLogits"
        losses, _ = thread.log.op(kind, (), [logits, labels], lambda: results)
        trace.output("y", tf.reduce_mean(losses))
    finding = first_finding(path)
    assert (finding["cause"], finding["samples"]) == ("label-out-of-range", [2])


SKIPPING = """
import gc, numpy as np, tensorflow as tf
from nanhunt.tensorflow.core import devices
from nanhunt.tensorflow import internals

moved, view = set(), internals.host_array

def on_host(tensor):
    (copy,) = internals.run_op("DeepCopy", [tensor], ("T", internals.type_number(tensor)), 1)
    moved.add(internals.identity_of(copy))
    return copy

def address_of(variable):
    (contents,) = internals.run_op("ReadVariableOp", [variable.handle], ("dtype", 1), 1)
    return view(contents).ctypes.data

devices.has_accelerator, devices.on_host, devices.SPARE_BYTES = lambda: True, on_host, 0
devices.type_of = lambda x: "CPU" if internals.identity_of(x) in moved else "GPU"
internals.host_array = lambda tensor: np.array(view(tensor))
gc.disable()

weight, moment = tf.Variable(tf.ones(3)), tf.Variable(tf.zeros([2000, 3]))
addresses = []
for number in range(7):
    x = tf.constant(np.full((4, 3), number not in (3, 6), "float32"))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.sqrt(tf.reduce_sum(x * weight, 1)))
    gradient = tape.gradient(loss, weight)
    moment.assign_add(tf.ones([2000, 3]), read_value=False)
    if number == 6 or tf.reduce_all(tf.math.is_finite(gradient)):
        weight.assign_sub(0.01 * gradient)
    addresses.append(address_of(moment))
    assert number < 1 or addresses[-1] == addresses[1], addresses
"""


def test_record_holds_no_second_state_even_of_a_skipped_step(tmp_path):
    status, output = record_forked(tmp_path, SKIPPING)
    assert status == 4, output
    finding = bisect(tmp_path / "traces")["findings"][0]
    assert (finding["cause"], finding["step"]) == ("singular-gradient", 6)
