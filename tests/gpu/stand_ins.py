"""What CUDA, NCCL and Triton do, played on the CPU. Each names the source that it follows."""

import contextlib
import ctypes
import functools
import importlib
import math
import os
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from nanhunt.torch.core import tensors

aten = torch.ops.aten
# PyTorch holds neither libraries nor backends that were made in Python.
_kept = []
_busy_until = 0.0


def gpu():
    """Has nanhunt treat the CPU as it does a GPU, and gives the CPU's kernels CUDA's asserts.

    driver_types.h, cudaErrorAssert: the launch returns, and the device cannot be used again.
    """
    tensors.GPU, failed = "cpu", []

    def launch(operator, kernel, keys, *args, **kwargs):
        if failed:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        try:
            return kernel.call_boxed(keys, *args, **kwargs)
        except (IndexError, RuntimeError):
            failed.append(operator)
        if operator is aten._assert_async.default:
            return None
        on_meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        results = operator(*on_meta[0], **on_meta[1])
        return tree_map_only(torch.Tensor, lambda x: torch.zeros_like(x, device="cpu"), results)

    asserting = (
        "nll_loss_forward",
        "index_select",
        "gather",
        "binary_cross_entropy",
        "multinomial",
    )
    reading = ("_local_scalar_dense", "aminmax", "addmm", "mm", "dot", "nll_loss_backward")
    _kept.append(library := torch.library.Library("aten", "IMPL"))
    for operator in (
        getattr(aten, name).default for name in (*asserting, "_assert_async", *reading)
    ):
        kernel = functools.partial(launch, operator, torch.library.get_kernel(operator, "CPU"))
        library.impl(operator, kernel, "CPU", with_keyset=True)


def keep_busy(seconds):
    """Collectives that start now end no sooner."""
    global _busy_until
    _busy_until = time.monotonic() + seconds


def nccl():
    """ProcessGroupNCCL.cpp: a synchronous collective gives no work, and a timeout aborts."""
    from torch._C._distributed_c10d import Backend

    class Work(dist.Work):
        def is_completed(self):
            return time.monotonic() >= _busy_until

        def wait(self, timeout=None):
            if timeout and time.monotonic() + timeout.total_seconds() < _busy_until:
                raise dist.DistBackendError("Watchdog caught collective operation timeout")
            return True

    class LikeNccl(Backend):
        def getBackendName(self):
            return "likenccl"

        def allreduce(self, tensors, options):
            _kept.append(Work())
            return _kept[-1] if options.asyncOp else None

    def make(store, rank, size, timeout):
        _kept.append(LikeNccl(rank, size))
        return _kept[-1]

    dist.Backend.register_backend("likenccl", make, devices=["cpu"])
    return "likenccl"


def in_any_order(gradient):
    """Atomic adds change the last bit, and no generator's state says how."""
    bits = torch.tensor(list(os.urandom(gradient.numel()))).reshape(gradient.shape) % 2
    return gradient * (1 + bits * 2.0**-23)


def start_gloo():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


class Broadcast(torch.autograd.Function):
    """nn/parallel/_functions.py and comm.py, with NCCL's copies and sums, which no op shows."""

    @staticmethod
    def forward(ctx, *parameters):
        copies = [torch.empty_like(parameter) for parameter in parameters]
        for copy, parameter in zip(copies, parameters, strict=True):
            _unseen(copy)[:] = _unseen(parameter)
        return (*parameters, *copies)

    @staticmethod
    def backward(ctx, *gradients):
        half = len(gradients) // 2
        return tuple(map(_reduce_add, zip(gradients[:half], gradients[half:], strict=True)))


def _reduce_add(gradients):
    parts = [gradient.contiguous() for gradient in gradients]
    total = torch.empty_like(parts[0])
    _unseen(total)[:] = sum(map(_unseen, parts))
    return total


class DataParallel(torch.nn.Module):
    """nn/parallel/data_parallel.py, whose `parallel_apply` gives each replica a thread."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        def broadcast(parameters, devices, detach):
            copies = Broadcast.apply(*parameters) if parameters else []
            return [copies[: len(parameters)], copies[len(parameters) :]]

        def work(number, part):
            results[number] = replicas[number](part)

        source = sys.modules[torch.nn.parallel.replicate.__module__]
        with mock.patch.object(source, "_broadcast_coalesced_reshape", broadcast):
            replicas, results = source.replicate(self.module, [0, 1]), {}
        threads = [threading.Thread(target=work, args=pair) for pair in enumerate(x.chunk(2))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return torch.cat([results[0], results[1]])


def _floats_at(address, size):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), (size,))


def _unseen(tensor):
    """As C++ gets at it."""
    address = tensor.untyped_storage().data_ptr() + 4 * tensor.storage_offset()
    return _floats_at(address, tensor.numel())


def axpb(x, y, a, keep, b):
    """triton/backends/nvidia/driver.py: the launcher calls each argument's `data_ptr`."""
    source, target = (_floats_at(tensor.data_ptr(), tensor.numel()) for tensor in (x, y))
    with np.errstate(all="ignore"):
        target[:] = a * source + b + (target if keep else 0)
    return y


def efficient_attention():
    """mem_eff_attention/kernel_forward.h pads logsumexp with +Inf to a multiple of 32 rows."""

    def scores(q, k):
        return q.float() @ k.float().mT * q.shape[-1] ** -0.5

    def forward(q, k, v, bias, with_logsumexp, dropout=0.0, causal=False, scale=None):
        logsumexp = F.pad(scores(q, k).logsumexp(-1), (0, -q.shape[2] % 32), value=math.inf)
        mixed = (scores(q, k).softmax(-1) @ v.float()).to(q.dtype)
        return mixed, logsumexp, torch.tensor(1), torch.tensor(2)

    def backward(grad, q, k, v, bias, mixed, *rest, **options):
        weights, grad = scores(q, k).softmax(-1), grad.float()
        shift = (grad * mixed.float()).sum(-1, True)
        of_scores = weights * (grad @ v.float().mT - shift) * q.shape[-1] ** -0.5
        gradients = of_scores @ k.float(), of_scores.mT @ q.float(), weights.mT @ grad
        return *(gradient.to(q.dtype) for gradient in gradients), None

    _kept.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")

    def attend(q, k, v, dropout_p):
        return aten._scaled_dot_product_efficient_attention(q, k, v, None, True, dropout_p)[0]

    return attend


class ReduceOverhead:
    """_inductor/cudagraph_trees.py: a step takes the memory of the last one's gradients away."""

    def __init__(self, model):
        importlib.import_module("torch._inductor.cudagraph_trees").get_manager = lambda *_: self
        self.model, self.live = model, []
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(self.note)

    def is_eager(self):
        return torch._dynamo.eval_frame._stance.stance == "force_eager"

    def note(self, parameter):
        if not self.is_eager():
            self.live.append(StorageWeakRef(parameter.grad.untyped_storage()))

    def __call__(self, x):
        while self.live and not self.is_eager():
            storage = torch.UntypedStorage._new_with_weak_ptr(self.live.pop().cdata)
            if storage is not None:
                message = "accessing tensor output of CUDAGraphs that has been overwritten"
                torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)
        return self.model(x)


def cuda_graphs():
    """torch/cuda/graphs.py. A replay runs the captured kernels, and dispatches no op."""

    class Capture(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            returned = operator(*args, **(kwargs or {}))
            if not operator.is_view and operator.namespace == "aten":
                self.kernels.append((operator, args, kwargs or {}, returned))
            return returned

    def pass_wrappers(name, graph):
        # The real method finds at once that this is no real graph.
        with contextlib.suppress(AttributeError, TypeError):
            getattr(torch.cuda.CUDAGraph, name)(graph)

    class Graph:
        def capture_begin(self):
            pass_wrappers("capture_begin", self)
            self.capture = Capture()
            self.capture.kernels = []
            capturing.append(self.capture.__enter__())

        def capture_end(self):
            capturing.pop().__exit__(None, None, None)

        def replay(self):
            pass_wrappers("replay", self)
            with _disable_current_modes(), torch.no_grad():
                for operator, args, kwargs, returned in self.capture.kernels:
                    results = tree_leaves(operator(*args, **kwargs))
                    for old, new in zip(tree_leaves(returned), results, strict=True):
                        if isinstance(old, torch.Tensor) and old is not new:
                            old.data.copy_(new)

    def read_number(keys, tensor):
        if capturing:
            raise torch.AcceleratorError("CUDA error: operation not permitted when capturing")
        return kernel.call_boxed(keys, tensor)

    capturing, kernel = [], torch.library.get_kernel(aten._local_scalar_dense.default, "CPU")
    tensors.is_capturing = lambda: bool(capturing)
    _kept.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("_local_scalar_dense", read_number, "CPU", with_keyset=True)

    @contextlib.contextmanager
    def graph(captured):
        captured.capture_begin()
        yield
        captured.capture_end()

    stream = SimpleNamespace(wait_stream=lambda other: None)
    return SimpleNamespace(
        CUDAGraph=Graph,
        graph=graph,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=contextlib.nullcontext,
    )


def cuda_kernels():
    """native/cuda/Normalization.cuh for SyncBatchNorm, and the products with `out_dtype`."""

    def per_channel(x):
        return x.transpose(0, 1).flatten(1).float()

    def along(vector, x):
        return vector.reshape(-1, *[1] * (x.ndim - 2))

    def statistics(x, eps):
        variance, mean = torch.var_mean(per_channel(x), 1, correction=0)
        return mean, (variance + eps).rsqrt()

    def gather(x, means, rstds, running_mean, running_var, momentum, eps, counts):
        count = mean = squares = 0
        for its_mean, its_rstd, its_count in zip(means, rstds, counts, strict=True):
            share = its_count / (count + its_count)
            squares += (its_rstd**-2 - eps) * its_count + (mean - its_mean) ** 2 * count * share
            mean, count = mean + (its_mean - mean) * share, count + its_count
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(squares / (count - 1), momentum)
        return mean, (squares / count + eps).rsqrt()

    def normalize(x, weight, bias, mean, rstd, eps):
        return (x - along(mean, x)) * along(rstd * weight, x) + along(bias, x)

    def sums(grad, x, mean, rstd, *rest):
        total, overlap = per_channel(grad).sum(1), per_channel(grad * (x - along(mean, x))).sum(1)
        return total, overlap, overlap * rstd, total.clone()

    def input_gradient(grad, x, mean, rstd, weight, total, overlap, counts):
        slope = along(rstd**2 * overlap / counts.sum(), x)
        centred = grad - along(total / counts.sum(), x) - (x - along(mean, x)) * slope
        return centred * along(weight * rstd, x)

    def product(*operands, **options):
        *bias, left, right, dtype = operands
        return left.to(dtype) @ right.to(dtype) + sum(bias)

    library = torch.library.Library("aten", "IMPL")
    library.impl("batch_norm_stats", statistics, "CPU")
    library.impl("batch_norm_gather_stats_with_counts", gather, "CPU")
    library.impl("batch_norm_elemt", normalize, "CPU")
    library.impl("batch_norm_backward_reduce", sums, "CPU")
    library.impl("batch_norm_backward_elemt", input_gradient, "CPU")
    for name in ("mm", "bmm", "addmm"):
        library.impl(f"{name}.dtype", product, "CPU")
    return library
