"""What only a GPU does, with the programs and the stand-ins of the GPU bundle."""

import contextlib
import gc
import math
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import hazards
import nanhunt
import op_cases
import stand_ins
from both_ways import run_text
from helpers import bisect, faithful_replay, replay
from nanhunt.step.recorder import CHEAP
from nanhunt.torch import internals, lowering
from nanhunt.torch.capture import memory
from nanhunt.torch.capture.recorder import TorchRecorder
from nanhunt.torch.core import tensors
from nanhunt.torch.core.device_asserts import DeviceAssertError
from nanhunt.torch.watch import snapshot
from nanhunt.trace.counts import Counts
from torch_helpers import assert_same

needs_get_kernel = pytest.mark.skipif(
    not hasattr(torch.library, "get_kernel"), reason="PyTorch 2.8 cannot make the stand-in kernels"
)
QUICK = {
    *("label:block", "label:watch", "probability:record", "late_assert:watch", "graph:record"),
    *("collectives:block", "slow_collective:record", "triton_result:watch", "padding:record"),
    *("triton_in_place:record", "triton_optimizer:record", "data_parallel_gradient:watch"),
}
# The others need a GPU's own count of its memory.
PAIRS = [f"{x}:{way}" for x, case in hazards.CASES.items() for way in case.ways if "heavy" not in x]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(tensors, "GPU", "cpu")


@pytest.mark.parametrize(
    "pair", [x if x in QUICK else pytest.param(x, marks=pytest.mark.full) for x in PAIRS]
)
@needs_get_kernel
def test_program(pair, tmp_path):
    name, way = pair.split(":")
    run_text(tmp_path, way, f"import programs\nprograms.main({name!r}, {way!r}, 'cpu')")
    hazards.check_report(name, way, tmp_path)
    if hazards.CASES[name].cause is None:
        assert "the training ended" in (tmp_path / "output").read_text()


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", op_cases.REFUSALS)
def test_a_launch_is_stopped_just_where_the_kernel_refuses(name, gpu, path):
    case = op_cases.REFUSALS[name]
    with nanhunt.record(path):
        for value in case.good:
            case.run(value, "cpu")
    for value in case.bad:
        with pytest.raises((IndexError, RuntimeError)):
            case.run(value, "cpu")
        with pytest.raises(DeviceAssertError), nanhunt.record(path):
            case.run(value, "cpu")
    assert bisect(path)["findings"]


@needs_get_kernel
def test_watch_stops_the_same_launches_and_changes_no_other(tmp_path):
    script = """
import nanhunt, op_cases, pytest, torch
from nanhunt.torch.core import device_asserts
from nanhunt.torch.core import tensors
def results(run):
    torch.manual_seed(0)
    return [run(case, x).tolist() for case in op_cases.REFUSALS.values() for x in case.good]
def run(case, value):
    return case.run(value, "cpu") * model.weight.shape[0]
model = torch.nn.Linear(1, 1)
expected, watched, tensors.GPU = results(run), nanhunt.watch(run), "cpu"
assert results(watched) == expected
for name, case in op_cases.REFUSALS.items():
    for value in case.bad:
        # The CPU's own check comes before the op that would assert.
        with pytest.raises(RuntimeError if name == "one_hot" else device_asserts.DeviceAssertError):
            watched(case, value)
print("all were stopped")
"""
    run_text(tmp_path, "watch", script)
    assert "all were stopped" in (tmp_path / "output").read_text()


def test_a_wrong_shape_is_left_to_the_op(gpu, path):
    with pytest.raises(IndexError, match="Dimension out of range"), nanhunt.record(path):
        torch.ones(2).gather(3, torch.tensor([9]))


@needs_get_kernel
def test_watch_checks_few_indexes_and_every_loss(tmp_path):
    script = """
import nanhunt, stand_ins, torch
stand_ins.gpu()
from nanhunt.torch.core import device_asserts
model, index, checked = torch.nn.Linear(3, 3), torch.arange(3), []
real = device_asserts.error_for
device_asserts.error_for = lambda info, *rest: checked.append(info.base_name) or real(info, *rest)
def step(x):
    for _ in range(40):
        x = x[index]
    torch.nn.functional.cross_entropy(model(x), index).backward()
nanhunt.watch(step)(torch.ones(3, 3))
step(torch.ones(3, 3))
print("checked", checked.count("index"), checked.count("nll_loss_forward"))
"""
    run_text(tmp_path, "watch", script)
    assert (tmp_path / "output").read_text() == "checked 16 1\n"


@pytest.mark.parametrize("name", ["SyncBatchNorm", "out_dtype"])
def test_ops_of_cuda_replay(name, path, request):
    request.addfinalizer(stand_ins.cuda_kernels()._destroy)
    run = op_cases.REPLAYED[name]("cpu")
    with nanhunt.record(path) as trace:
        trace.output("y", results := run())
    outputs = faithful_replay(path).outputs
    for number, result in enumerate(results):
        assert_same(outputs[f"y.{number}"], result)


def test_casts_to_integers_saturate_on_cuda(path, monkeypatch):
    # cuda_fp16.h, on __half2int_rz and __half2ll_rz, has the values for NaN.
    run, build = op_cases.casts("cpu"), lowering.lowerer.apply_rule

    def on_cuda(rule, info, op, *arguments):
        op.on_cpu = False
        return build(rule, info, op, *arguments)

    monkeypatch.setattr(lowering.lowerer, "apply_rule", on_cuda)
    monkeypatch.setattr(lowering.lowerer, "_cache", {})
    with nanhunt.record(path) as trace:
        trace.output("y", run())
    outputs = replay(path).outputs
    for number, (bits, nan) in enumerate([(32, 0), (64, None), (32, None), (64, None)]):
        low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
        expected = [low if nan is None else nan, high, low, high, low, -2]
        assert outputs[f"y.{number}"].tolist() == expected


def test_cuda_without_a_number_is_the_current_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "default_generators", ("first", "second"))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert internals.default_generators([torch.device("cuda")])[-1] == "second"
    assert internals.default_generators([torch.device("cuda", 0)])[-1] == "first"


@pytest.mark.parametrize("is_allowed", [False, True])
def test_an_overflow_in_cublas_names_its_setting(is_allowed, gpu, path, request):
    name, settings = "allow_fp16_reduced_precision_reduction", torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, settings, name, getattr(settings, name)))
    setattr(settings, name, is_allowed)
    model = torch.nn.Linear(4, 1, dtype=torch.float16)
    torch.nn.init.ones_(model.weight)
    with nanhunt.record(path):
        model(torch.full([2, 4], 3e4).half()).sum().backward()
    assert any(name in note for note in bisect(path)["notes"]) == is_allowed


class Sizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        # CUDA's `aminmax` copies what is not contiguous.
        is_copied = operator is torch.ops.aten.aminmax.default and not args[0].is_contiguous()
        if is_copied or (isinstance(result, torch.Tensor) and not operator.is_view):
            self.largest = max(self.largest, (args[0] if is_copied else result).numel())
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.complex64])
@pytest.mark.parametrize("is_contiguous", [False, True])
def test_counting_goes_by_chunks(dtype, is_contiguous, monkeypatch):
    monkeypatch.setattr(tensors, "_CHUNK_ELEMENTS", 16)
    x = torch.ones(3, 7, 50)
    x[0, 0, 0], x[1, 3, :20], x[2, 6, 47:], x[2, 0, 1] = -8, math.nan, math.inf, -math.inf
    x = x.to(dtype) if is_contiguous else x.to(dtype).permute(2, 0, 1)
    with Sizes() as sizes:
        assert tensors.count(x) == Counts(20, 3, 1, None if dtype.is_complex else 8)
    assert sizes.largest < x.numel() / 4


def alive(weak_storages):
    return sum(not storage.expired() for storage in weak_storages)


@pytest.mark.parametrize("options", [{}, {"snapshot_every": 1}, {"on_failure": "skip"}])
@needs_get_kernel
def test_watch_holds_no_second_set_of_gradients(options, tmp_path):
    script = f"""
import nanhunt, stand_ins, torch
from torch.multiprocessing.reductions import StorageWeakRef
stand_ins.gpu()
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.AdamW(model.parameters())
class Seen:
    __slots__ = ()
    def note(self, storages=[], counts=[]):
        storages.append(StorageWeakRef(model.weight.grad.untyped_storage()))
        counts.append(sum(not storage.expired() for storage in storages))
        return counts
note = Seen().note
@nanhunt.watch(**{{"on_failure": "continue", "diagnosis_seconds": 0, **{options}}})
def step(x):
    optimizer.zero_grad()
    model(x).mul(x.log()).sum().backward()
    note()
    optimizer.step()
for x in (1.0, 2.0, -1.0):
    step(torch.full([2, 4], x))
print("alive", note(), "bad", bool(model.weight.grad.isnan().any()))
"""
    run_text(tmp_path, "watch", script)
    is_bad = options.get("on_failure") != "skip"
    assert f"alive [1, 1, 1, 1, 1] bad {is_bad}" in (tmp_path / "output").read_text()


@needs_get_kernel
def test_a_refused_step_runs_again_without_its_first_activations(tmp_path):
    script = """
import atexit, nanhunt, stand_ins, torch
from torch.multiprocessing.reductions import StorageWeakRef
stand_ins.gpu()
model = torch.nn.Linear(4, 3)
def count(tensor, storages=[], counts=[]):
    if tensor is None:
        return print("alive", counts)
    storages.append(StorageWeakRef(tensor.untyped_storage()))
    counts.append(sum(not storage.expired() for storage in storages))
atexit.register(count, None)
@nanhunt.watch(diagnosis_seconds=0)
def step(labels):
    scores = model(torch.ones(1, 4)).tanh()
    count(scores)
    torch.nn.functional.cross_entropy(scores, labels).backward()
for label in (0, 3):
    step(torch.tensor([label]))
"""
    run_text(tmp_path, "watch", script)
    assert "alive [1, 1, 1]" in (tmp_path / "output").read_text()


def test_a_step_that_ran_out_of_memory_leaves_no_activations_behind(tmp_path):
    model, activations = torch.nn.Linear(4, 3), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @nanhunt.watch(path=tmp_path)
    def step(is_too_large):
        scores = model(torch.ones(2, 4)).tanh()
        activations.append(StorageWeakRef(scores.untyped_storage()))
        if is_too_large:
            raise torch.OutOfMemoryError
        scores.sum().backward()
        optimizer.step()

    for is_too_large in (True, False, False, True, True, False):
        with contextlib.suppress(torch.OutOfMemoryError):
            step(is_too_large)
        gc.collect()
        assert all(storage.expired() for storage in activations)


def test_large_buffers_are_copied_to_the_host(tmp_path, monkeypatch):
    model, copied, copy = torch.nn.Linear(4, 4), [], tensors.host_copy
    model.register_buffer("queue", torch.zeros(1000))
    monkeypatch.setattr(snapshot, "_ON_DEVICE_BYTES", 3000)
    monkeypatch.setattr(tensors, "host_copy", lambda x: copied.append(x.nbytes()) or copy(x))
    nanhunt.watch(lambda x: model(x) + model.queue.add_(1)[0], path=tmp_path)(torch.ones(4))
    assert 4000 in copied


def test_the_log_holds_little_on_a_gpu(gpu, path, monkeypatch):
    made = []

    def kernel(x):
        made.append(StorageWeakRef((y := x.tanh()).untyped_storage()))
        return y

    library = torch.library.Library("hazards", "DEF")
    library.define("kernel(Tensor x) -> Tensor")
    library.impl("kernel", kernel, "CPU")
    monkeypatch.setattr(memory, "_HELD_ON_GPU_BYTES", 3 * 400)
    recorder, x = TorchRecorder(CHEAP), torch.ones(100)
    recorder.start()
    for _ in range(8):
        y = torch.ops.hazards.kernel(x) + torch.rand(100)
    recorder.output("y", y)
    recorder.stop()
    recorder.write(path)
    assert alive(made) == 2
    assert_same(replay(path).outputs["y"], y)


def test_record_lets_go_of_finished_steps(tmp_path):
    script = """
import gc, torch
from torch.multiprocessing.reductions import StorageWeakRef
gc.disable()
made, counts = [], []
@torch.library.custom_op("hazards::kernel", mutates_args=())
def kernel(x: torch.Tensor) -> torch.Tensor:
    made.append(StorageWeakRef((y := x.tanh()).untyped_storage()))
    return y
kernel.register_autograd(lambda context, gradient: gradient)
model = torch.nn.Linear(1024, 2100)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(6):
    optimizer.zero_grad()
    x = model(torch.ones(1024))
    counts.append(sum(not storage.expired() for storage in made))
    kernel(x).sum().backward()
    optimizer.step()
print("alive", counts)
"""
    run_text(tmp_path, "record", script)
    assert "alive [0, 0, 0, 0, 0, 0]" in (tmp_path / "output").read_text()


@needs_get_kernel
def test_a_block_leaves_a_capture_alone_and_writes_no_trace_of_a_graph(tmp_path):
    script = """
import nanhunt, stand_ins, torch
cuda, x = stand_ins.cuda_graphs(), torch.ones(2)
graph = cuda.CUDAGraph()
with nanhunt.record("capture.h5"), cuda.graph(graph):
    y = nanhunt.watch(lambda x: x.log())(x) + x.log()
x -= 2
with nanhunt.record("replay.h5"):
    graph.replay()
print(y)
"""
    run_text(tmp_path, "block", script)
    output = (tmp_path / "output").read_text()
    assert (
        "was captured" in output and "replay of a CUDA graph" in output and "[nan, nan]" in output
    )
    assert not list(tmp_path.glob("*.h5"))


@needs_get_kernel
def test_a_graph_keeps_its_gradients_through_a_failure(tmp_path):
    script = """
import nanhunt, stand_ins, torch, weakref
stand_ins.gpu()
cuda, model = stand_ins.cuda_graphs(), torch.nn.Linear(1, 1)
optimizer, graph = torch.optim.SGD(model.parameters(), 0.1), cuda.CUDAGraph()
with cuda.graph(graph):
    pass
model(torch.tensor([torch.nan])).backward()
static = weakref.ref(model.weight.grad)
@nanhunt.watch(on_failure="continue", diagnosis_seconds=0)
def step():
    graph.replay()
    optimizer.step()
step()
print("is the same:", model.weight.grad is static())
"""
    run_text(tmp_path, "watch", script)
    output = (tmp_path / "output").read_text()
    assert "replay of a CUDA graph" in output and "is the same: True" in output


def test_backward_hooks_know_of_a_rerun(tmp_path):
    # On CUDA they run in the engine's own threads, unless those are switched off.
    model, seen = torch.nn.Linear(2, 1), set()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    facts = nanhunt.replaying, torch.autograd.is_multithreading_enabled
    model.weight.register_hook(lambda _: seen.add(tuple(fact() for fact in facts)))

    def step(x):
        model(x.log()).sum().backward()
        optimizer.step()

    with pytest.raises(nanhunt.NonFiniteError):
        nanhunt.watch(step, path=tmp_path, diagnosis_seconds=0)(-torch.ones(2))
    assert seen == {(False, True), (True, False)}
