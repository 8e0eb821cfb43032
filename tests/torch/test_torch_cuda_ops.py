"""The ops that PyTorch emits only on CUDA, recorded without a GPU.

Each gets a stand-in kernel for the CPU. Its results have the types of PyTorch's meta kernel, and
the values of the ordinary ops and their autograd. PyTorch's own formulas call the gradient ops.
"""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.bias import causal_lower_right

import nanhunt
from helpers import (
    faithful_replay,
    first_finding,
    marked_line,
    replay,
    report_and_peak,
    sites_named,
)
from nanhunt.lowering import composites, primitives
from nanhunt.torch import lowering
from nanhunt.torch.core import operators
from torch_helpers import assert_same

aten = torch.ops.aten
KERNELS = ("flash", "efficient", "cudnn")


@pytest.fixture
def install():
    library = torch.library.Library("aten", "IMPL")
    yield lambda name, kernel: library.impl(name, kernel, "CPU")
    library._destroy()


def like_meta(name, args, kwargs, values):
    """The op's results: `values` first, and then junk."""
    on_meta = [arg.to("meta") if isinstance(arg, torch.Tensor) else arg for arg in args]
    results = list(getattr(aten, name).default(*on_meta, **kwargs))
    for position, result in enumerate(results):
        if isinstance(result, torch.Tensor):
            results[position] = torch.full_like(result, 7, device="cpu")
            if position < len(values):
                results[position].copy_(values[position].reshape(result.shape))
    return tuple(results)


def upstream(output):
    return torch.arange(output.numel()).sin().reshape(output.shape).to(output.dtype)


def assert_replays(path, step, leaves, *op_names, tolerance=1e-4):
    with nanhunt.record(path) as trace:
        output = step()
        trace.output("output", output)
        output.backward(upstream(output))
        for number, leaf in enumerate(leaves):
            trace.output(f"slope{number}", leaf.grad)
    outputs = faithful_replay(path).outputs
    assert_same(outputs["output"], output, tolerance)
    for number, leaf in enumerate(leaves):
        assert_same(outputs[f"slope{number}"], leaf.grad, tolerance)
    for name in op_names:
        assert sites_named(path, f"aten.{name}"), name


def plain_attention(query, key, value, bias, scale):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5) + bias
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def install_attention(install, kernel, inputs, bias, scale=None):
    name = f"_scaled_dot_product_{kernel}_attention"
    wide = [x.detach().float().requires_grad_() for x in (*inputs, bias)]
    output, logsumexp = plain_attention(*wide, scale)
    grads = torch.autograd.grad(output, wide, upstream(output))
    if kernel == "efficient":
        logsumexp = F.pad(logsumexp, (0, -logsumexp.shape[-1] % 32), value=math.inf)
    values = [output.detach(), logsumexp.detach()]

    def forward(*args, **kwargs):
        return like_meta(name, args, kwargs, values)

    def backward(*args, **kwargs):
        return like_meta(f"{name}_backward", args, kwargs, grads)

    install(name, forward)
    install(f"{name}_backward", backward)
    return getattr(aten, name).default


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("block_elements", ["", "30"])
def test_attention(kernel, is_causal, dtype, block_elements, install, path, monkeypatch):
    monkeypatch.setenv("NANHUNT_BLOCK_ELEMENTS", block_elements)
    torch.manual_seed(0)
    shared_heads = 4 if kernel == "efficient" else 2
    shapes = [(2, 4, 5, 8), (2, shared_heads, 7, 8), (2, shared_heads, 7, 8)]
    leaves = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    bias = None if kernel == "flash" or is_causal else torch.randn(2, 4, 5, 7, dtype=dtype)
    added = torch.zeros(2, 4, 5, 7) if bias is None else bias
    if is_causal:
        visible = torch.ones(5, 7).tril().bool()
        if kernel == "flash":
            visible = causal_lower_right(5, 7)._materialize()
        added = added.masked_fill(~visible, -math.inf)
    scale = 0.2 if is_causal else None
    op = install_attention(install, kernel, leaves, added, scale)
    arguments = [*leaves] if kernel == "flash" else [*leaves, bias, True]
    if kernel == "efficient" and bias is not None:
        leaves.append(bias.requires_grad_())

    name = f"_scaled_dot_product_{kernel}_attention"
    assert_replays(
        path,
        lambda: op(*arguments, 0.0, is_causal, scale=scale)[0],
        leaves,
        *(name, f"{name}_backward"),
        tolerance=1e-4 if dtype is torch.float32 else 1e-2,
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_fault_is_followed_through_attention(kernel, install, path):
    x = torch.rand(1, 2, 5, 8, requires_grad=True)
    x.data[0, 1, 2, 3] = -1
    op = install_attention(install, kernel, [x, x, x.sqrt()], torch.zeros(()))
    with nanhunt.record(path):
        value = x.sqrt()  # the fault
        op(x, x, value, *(() if kernel == "flash" else (None, True)))[0].sum().backward()
    finding = first_finding(path)
    assert (finding["cause"], finding["confirmed"]) == ("domain-error", True)
    assert finding["location"]["line"] == marked_line("the fault")


@pytest.mark.parametrize("kernel", KERNELS)
def test_long_attention_is_never_held_whole(kernel, install, path, monkeypatch):
    heads, queries, keys = 6, 1501, 2000
    query, x = (torch.rand(1, heads, size, 8, dtype=torch.float16) for size in (queries, keys))
    x[0, 1, -2, 3] = -1
    leaves = [query.requires_grad_(), x.requires_grad_()]
    op = install_attention(install, kernel, [*leaves, x.sqrt()], torch.zeros(()))
    padding = torch.zeros(keys, dtype=x.dtype).expand(1, heads, queries, keys)
    options = (0.0, True) if kernel == "flash" else (padding, True)
    with nanhunt.record(path):
        op(*leaves, x.sqrt(), *options)[0].float().mean().backward()
    monkeypatch.setenv("NANHUNT_BLOCK_ELEMENTS", str(2**16))
    report, peak = report_and_peak("bisect", path, "--threads", 1)
    assert report["findings"][0]["confirmed"]
    assert peak < 4 * heads * queries * keys


def test_a_fully_masked_row_is_found_inside_attention(install, path, monkeypatch):
    """The lowerings give zeros for such a row, so this one is swapped for the plain formula."""

    def attend(query, key, value, is_causal, mask, scale):
        scores = primitives.dot(query, key.transposed()) * scale + mask
        output = primitives.dot(composites.softmax(scores, [-1]), value)
        return output, composites.logsumexp(scores, [-1]).squeeze(-1)

    monkeypatch.setattr(lowering.attention, "attend", attend)
    samples, heads, length = 3, 2, 1760
    x = torch.rand(samples, heads, length, 8, requires_grad=True)
    hidden = torch.zeros(samples, 1, length, 1, dtype=torch.bool)
    hidden[2, 0, 1700] = True
    op = install_attention(install, "cudnn", [x, x, x], torch.where(hidden, -math.inf, 0.0), 0.5)
    with nanhunt.record(path) as trace:
        trace.input("hidden", hidden)
        mask = torch.where(hidden, -math.inf, 0.0).expand(-1, heads, -1, length)
        op(x, x, x, mask, True, scale=0.5)[0].mean().backward()  # the masked row
    monkeypatch.setenv("NANHUNT_BLOCK_ELEMENTS", str(2**16))
    report, peak = report_and_peak("bisect", path, "--threads", 1)
    finding = report["findings"][0]
    assert (finding["cause"], finding["confirmed"]) == ("fully-masked-softmax", True)
    assert (finding["location"]["line"], finding["samples"]) == (marked_line("the masked row"), [2])
    assert peak < 4 * samples * heads * length**2


def test_attention_with_dropout_keeps_its_results(install, path):
    x = torch.rand(1, 2, 5, 8, requires_grad=True)
    op = install_attention(install, "flash", [x, x, x], torch.zeros(()))
    with nanhunt.record(path):
        op(x, x, x, 0.1)[0].sum().backward()
    for name in ("attention", "attention_backward"):
        assert sites_named(path, f"aten._scaled_dot_product_flash_{name}")[0]["kind"] == "opaque"


def test_cudnn_batch_norm(install, path):
    def forward(*args):
        return *aten.native_batch_norm(*args), torch.full([24], 7, dtype=torch.uint8)

    def backward(x, grad, weight, *statistics_eps_and_workspace):
        *statistics, eps, _ = statistics_eps_and_workspace
        return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)

    install("cudnn_batch_norm", forward)
    install("cudnn_batch_norm_backward", backward)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((4, 3, 5, 5), (3,), (3,))]
    running = torch.zeros(3), torch.ones(3)
    assert_replays(
        path,
        lambda: aten.cudnn_batch_norm(*leaves, *running, True, 0.1, 1e-5)[0] + running[1][0],
        leaves,
        *("cudnn_batch_norm", "cudnn_batch_norm_backward"),
    )


def test_fused_dropout(install, path):
    def forward(x, chance_to_keep, generator=None):
        output, mask = aten.native_dropout(x, 1 - chance_to_keep, True)
        return output, mask.to(torch.uint8)

    install("_fused_dropout", forward)
    install("_masked_scale", lambda x, mask, scale: x * mask * scale)
    x = torch.randn(6, 7, requires_grad=True)
    assert_replays(
        path, lambda: aten._fused_dropout(x, 0.75)[0], [x], "_fused_dropout", "_masked_scale"
    )


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_fused_recurrent_cells(kind, install, path):
    """The CPU's cell gives the values. With the identity as its weight, its input is the gates."""
    width = 12 if kind == "lstm" else 9
    shapes = [(2, width), (2, 3), (width, 3), (width,), (width,)]
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    gates, state, weight, *biases = leaves
    mix = torch.randn(2, 3)
    if kind == "lstm":
        hidden, memory = torch.lstm_cell(gates, (state, state), torch.eye(width), weight, *biases)
        expected = hidden + memory
    else:
        expected = torch.gru_cell(gates, state, torch.eye(width), weight, *biases)
    slopes = torch.autograd.grad(expected, leaves, mix)

    # Only replay computes anything here, so the stand-ins give nothing but types.
    name = f"_thnn_fused_{kind}_cell"
    backward = f"{name}_backward_impl" if kind == "lstm" else f"{name}_backward"
    forward_shapes, backward_shapes = {
        "lstm": ([(2, 3), (2, 3), (2, 12)], [(2, 12), (2, 3), (12,)]),
        "gru": ([(2, 3), (2, 15)], [(2, 9), (2, 9), (2, 3), (9,), (9,)]),
    }[kind]
    install(name, lambda *args: tuple(map(torch.zeros, forward_shapes)))
    install(backward, lambda *args: tuple(map(torch.zeros, backward_shapes)))
    with nanhunt.record(path) as trace:
        output = sum(getattr(aten, name)(gates, state @ weight.T, state, *biases)[:-1])
        trace.output("output", output)
        for number, slope in enumerate(torch.autograd.grad(output, leaves, mix)):
            trace.output(f"slope{number}", slope)
    report, outputs = replay(path)
    assert report["opaque_ops"] == []
    assert_same(outputs["output"], expected)
    for number, slope in enumerate(slopes):
        assert_same(outputs[f"slope{number}"], slope)


@pytest.mark.parametrize(
    ("device", "precision", "expected"),
    [("cuda", "tf32", True), ("cuda", "ieee", False), ("cpu", "tf32", False)],
)
def test_products_say_whether_tf32_was_allowed(device, precision, expected, monkeypatch, request):
    monkeypatch.setattr(nanhunt.torch.core.tensors, "is_plain", lambda tensor: True)
    with FakeTensorMode():
        matrix, image = torch.empty(2, 2, device=device), torch.empty(1, 1, 1, device=device)
    convolution = image, image, None, [1], [0], [1], False, [0], 1
    has_precision = hasattr(torch.backends.cudnn, "conv")
    name, value = (
        ("fp32_precision", precision) if has_precision else ("allow_tf32", precision == "tf32")
    )
    for settings, op, args in (
        (torch.backends.cuda.matmul, aten.mm.default, (matrix, matrix)),
        (
            getattr(torch.backends.cudnn, "conv", torch.backends.cudnn),
            aten.convolution.default,
            convolution,
        ),
    ):
        request.addfinalizer(partial(setattr, settings, name, getattr(settings, name)))
        setattr(settings, name, value)
        info = operators.describe(op)
        tf32 = lowering.may_use_tf32(info, args)
        (node,) = lowering.lower(info, args, {}, [args[0]], [], tf32).body["nodes"]
        assert node.get("tf32", False) == expected
