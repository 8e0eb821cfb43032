"""Each op and its gradient, replayed and compared with PyTorch. A case is one line."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nanhunt
from helpers import faithful_replay, first_finding, read_graph
from torch_helpers import assert_same

# Each case is an expression in these tensors.
SHAPES = {
    "x": (4, 6),
    "y": (4, 6),
    "w": (6, 6),
    "v": (6,),
    "seq": (2, 4, 6),
    "img": (2, 4, 7, 6),
    "vol": (1, 2, 4, 5, 4),
    "kernel": (4, 2, 3, 3),
}
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 100.0, -100.0, 1e20, 1e-30, 0.5]

UNARY = """
    exp expm1 log log1p log2 log10 exp2 sqrt rsqrt reciprocal neg abs sign floor ceil round trunc
    frac sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv sigmoid relu
    square isnan isinf isfinite signbit nan_to_num logical_not
""".split()  # noqa: SIM905
BINARY = """
    add sub mul div atan2 hypot maximum minimum fmax fmin eq ne lt le gt ge logical_and logaddexp
    xlogy pow
""".split()  # noqa: SIM905

# These also run on NaN, infinities, zeros and extremes.
EDGE_CASES = [
    *(f"x.{name}()" for name in UNARY),
    *(f"x.{name}(y)" for name in BINARY),
    *(f"x ** {exponent}" for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)),
    "torch.add(x, y, alpha=2), 1 - x, 2 / x, 2**x",
    "x.clamp(-0.5, 0.5), x.clamp(min=1e-8), x.clamp(max=y)",
    "torch.where(x > 0, x.sqrt(), 0.0)",
    "x.masked_fill(y > 0, -math.inf)",
    "x.addcmul(y, y, value=0.5), x.addcdiv(y, v, value=-2)",
    "x.lerp(y, 0.1), x.lerp(y, 0.9)",
    "F.leaky_relu(x), F.softplus(x), F.silu(x), F.logsigmoid(x)",
    "x.softmax(1), x.log_softmax(1), x.logsumexp(1)",
    "x.sum(0), x.mean(1), x.nansum(1), x.nanmean(1)",
    "x.amax(1), x.min(1), x.max(), x.argmax(1), x.any(1), x.all()",
    "x.norm(dim=1), x.norm(p=1, dim=0), F.normalize(x)",
    "x.cumsum(1)",
    "x.sort(dim=1, stable=True), x.sort(dim=0, stable=True, descending=True)",
    "x @ w, torch.addmm(x, y, w, beta=0)",
    "F.nll_loss(x, labels, reduction='none'), F.cross_entropy(x, labels)",
    "F.mse_loss(x, y), F.l1_loss(x, y), F.smooth_l1_loss(x, y)",
    "F.binary_cross_entropy_with_logits(x, y.detach(), reduction='none')",
    "x.half(), x.bfloat16(), x.double(), x.bool()",
    "x[x > 0], x.tril(), x.triu(1)",
]

CASES = [
    # At -0, PyTorch's own kernels differ by processor.
    "x.angle()",
    "x % 0.7, x.fmod(0.7), (x * 5).detach() // y.detach(), x.div(y, rounding_mode='trunc')",
    "index % 3, -index // 2, index << 1, index & 1, ~index, index / 2, index**2",
    "x.abs().lgamma().detach(), x.abs().digamma().detach()",
    "x.sigmoid().logit(), x.round(decimals=1)",
    "F.gelu(x), F.gelu(x, approximate='tanh'), F.elu(x), F.selu(x), F.celu(x, 2), F.mish(x)",
    "F.hardtanh(x), F.relu6(x), F.hardswish(x), F.hardsigmoid(x), F.softsign(x), F.glu(x)",
    "F.prelu(x, v), F.softshrink(x), F.threshold(x, 0.1, 2.0), F.tanhshrink(x)",
    "x.prod(1), x.cumprod(1), x.logcumsumexp(1).detach(), x.count_nonzero()",
    "x.var(1), x.std(), torch.var_mean(x, 0, correction=0), torch.std_mean(x, 1)",
    "x.norm(p=3, dim=1), x.norm(p=math.inf), F.cosine_similarity(x, y), F.pairwise_distance(x, y)",
    "x.topk(3), x.topk(2, 0, largest=False), x.kthvalue(2), x.argsort()",
    "x.sum().softmax(0), x.sum().sum(0), x[:0].sum(0), x[:0].mean().detach(), x.sum().max(0)",
    "x @ v, v @ v, seq @ w, seq @ seq.mT, F.linear(seq, w, v), torch.outer(v, v)",
    "torch.baddbmm(v, seq, w.expand(2, 6, 6), beta=2, alpha=3), torch.addmv(v, w, v)",
    "torch.einsum('bij,ij->bj', seq, x), torch.linalg.cross(x[:, :3], y[:, 3:]), w.trace()",
    "F.conv2d(img, kernel, v[:4], stride=2, padding=1, groups=2)",
    "F.conv2d(img[:, :2], kernel, dilation=2, padding=(2, 1))",
    "F.conv_transpose2d(img, kernel, v[:2], stride=2, padding=1, output_padding=1)",
    "F.conv1d(seq, kernel[:, :, 0], groups=2), F.conv3d(vol, kernel.unsqueeze(2))",
    "F.conv2d(img.contiguous(memory_format=torch.channels_last), kernel, groups=2)",
    "F.max_pool2d(img, 3, 2, 1), F.max_pool2d(img, 2, ceil_mode=True), F.max_pool1d(seq, 2)",
    "F.max_pool2d(img, 2, 1, dilation=2), F.max_pool3d(vol, 2)",
    "F.avg_pool2d(img, 2), F.avg_pool2d(img, 3, 2, 1, True, False), F.avg_pool3d(vol, 2)",
    "F.avg_pool2d(img, 3, 2, 1, ceil_mode=True), F.avg_pool1d(seq, 3, 1)",
    "F.adaptive_avg_pool2d(img, (3, 4)), F.adaptive_avg_pool2d(img, 1)",
    "F.adaptive_max_pool2d(img, (3, 4)), F.adaptive_avg_pool3d(vol, 3)",
    "F.interpolate(img, scale_factor=2), F.interpolate(img, (5, 9), mode='nearest-exact')",
    "F.interpolate(img, scale_factor=1.5, mode='bilinear'), F.interpolate(seq, 9, mode='linear')",
    "F.interpolate(img, (9, 4), mode='bilinear', align_corners=True)",
    "F.interpolate(img, (9, 11), mode='bicubic'), F.interpolate(vol, 6, mode='trilinear')",
    "F.pad(img, (1, 2, -1, 0), value=3), F.pad(img, (2, 1, 1, 0), 'reflect')",
    "F.pad(img, (2, 1, 1, 0), 'replicate'), F.pad(seq, (1, 2), 'circular')",
    "F.unfold(img, 2), F.pixel_shuffle(img, 2), x.unfold(1, 3, 2)",
    "F.layer_norm(seq, [6], v, v), F.layer_norm(seq, [4, 6]), F.rms_norm(seq, [6], v)",
    "F.group_norm(img, 2, v[:4], v[2:]), F.instance_norm(img)",
    "F.batch_norm(img, torch.zeros(4), torch.ones(4), v[:4], v[2:], training=True)",
    "F.batch_norm(x, torch.zeros(6), torch.ones(6), v, v)",
    "F.batch_norm(x, None, None, training=True)",
    "torch._weight_norm(w, v[:, None], 0), torch._weight_norm(seq, v[None, None], 2)",
    "attention(img, img * 2, img + 1), attention(img, img, img, is_causal=True, scale=0.3)",
    "attention(img, img, img, torch.ones(7, 7).tril(-1).bool())",
    "attention(img, img[:, :2], img[:, 2:], enable_gqa=True)",
    "attention(img, img, img, dropout_p=0.5)",
    "nn.LSTM(6, 5, 2, bidirectional=True)(seq)",
    "nn.LSTM(6, 5, bias=False, batch_first=True)(seq)[0], nn.GRU(6, 5)(seq)",
    "F.cross_entropy(x, labels, v.detach().abs(), ignore_index=2, label_smoothing=0.1)",
    "F.cross_entropy(img, (img[:, 0] > 0).long()), F.cross_entropy(v, labels[0])",
    "F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), v.detach()), F.huber_loss(x, y)",
    "F.binary_cross_entropy_with_logits(x, y.detach().sigmoid(), pos_weight=v.detach())",
    "F.kl_div(x, y.softmax(1), reduction='sum'), F.soft_margin_loss(x, y.detach().sign())",
    "F.embedding(index, w, padding_idx=1), F.one_hot(index, 7), index.bincount()",
    "index.float().histc(4, 0, 3), x.detach().histc(5, -1, 1)",
    "x[index], x[:, index], seq[index % 2, :, index], img[:, index, index], x[-index]",
    "x[y[:, 0] > 0], seq[:, y > 0], (x > 0).nonzero(), x.masked_select(v > 0)",
    "x.index_put((index,), v, accumulate=True), x.index_put((y > 0,), v[0])",
    "x.index_put((y > 0,), y[y > 0]), x.masked_scatter(y > 0, w)",
    "x.index_select(1, index), x.index_add(0, index, w[:5], alpha=2), x.index_fill(1, index, 2)",
    "x.gather(1, labels[:, None]), x.scatter(1, labels[:, None], y[:, :1]), x.take(index)",
    "x.scatter_add(1, labels[:, None], y[:, :1]), x.scatter(1, labels[:, None], 2.0)",
    "v.scatter_reduce(0, index, x[0, :5], 'amax', include_self=False)",
    "v.scatter_reduce(0, index, x[0, :5], 'mean'), v.repeat_interleave(torch.arange(6))",
    "torch.cat([x, y[:, :2]], 1), torch.stack([x, y], -1), x.chunk(3, 1), x.unbind()",
    "x.flip(0, 1), x.roll(2, 1), x.repeat(2, 1, 3), x[1:, ::2], w.diagonal(1), v.diag_embed()",
    "torch.arange(1, 7, 1.0) * v, torch.linspace(0, 1, 6) * v, torch.eye(6) * w",
    "torch.hann_window(6)",
    "F.dropout(x), torch.native_dropout(x, 0.3, True), torch.randn_like(x) * x, torch.randperm(5)",
    "x.softmax(1).multinomial(2), x.detach().sigmoid().bernoulli(), F.gumbel_softmax(x)",
    "torch.complex(x, y).abs(), torch.complex(x, y).angle(), torch.complex(x, y).exp().real",
    "(torch.complex(x, y) * torch.polar(v, v).conj() / torch.complex(y, x)).imag",
    "torch.view_as_real(torch.view_as_complex(x.view(4, 3, 2)) @ torch.complex(w, w)[:3].conj())",
    "x.detach().view(torch.int32) & 0xFF, x.detach().to(torch.float8_e4m3fn).float()",
    "torch._foreach_norm([x, v]), torch._foreach_mul([x, v], [2.0, 3.0])",
]

HALF_CASES = [
    "x * y + 1e-3, x / 3, x.exp(), x.softmax(1), F.gelu(x), x.sum(1), x.mean(), x.var(1)",
    "F.linear(seq, w, v), F.layer_norm(seq, [6], v, v), F.cross_entropy(x, labels)",
    "F.conv2d(img, kernel, v[:4], groups=2), attention(img, img, img), F.mse_loss(x, y)",
]

RAISING = [
    ("F.embedding(index - 1, w)", "index-out-of-range"),
    ("x.index_select(0, index + 1)", "index-out-of-range"),
    ("x[index + 4]", "index-out-of-range"),
    ("x.gather(1, labels[:, None] + 1)", "index-out-of-range"),
    ("x.scatter(1, labels[:, None] + 1, 1.0)", "index-out-of-range"),
    ("F.cross_entropy(x, labels + 1)", "label-out-of-range"),
    ("F.cross_entropy(x, labels - 1, v.detach())", "label-out-of-range"),
]


def make_variables(dtype=torch.float32, special=False):
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape).to(dtype) for name, shape in SHAPES.items()}
    if special:
        # Half of the rows stay ordinary, so that reductions have finite results too.
        tensors["x"][:2] = torch.tensor(SPECIAL).view(2, 6)
        tensors["y"][:2] = torch.tensor(SPECIAL).roll(-1).view(2, 6)
    return {
        **{name: tensor.requires_grad_() for name, tensor in tensors.items()},
        "index": torch.tensor([0, 3, 1, 1, 2]),
        "labels": torch.tensor([5, 0, 2, 3]),
        "attention": F.scaled_dot_product_attention,
        "torch": torch,
        "F": F,
        "nn": nn,
        "math": math,
    }


def flatten(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in value for tensor in flatten(item)]


def check(case, variables, path, tolerance):
    inputs = [variables[name] for name in SHAPES]
    expected = {}
    with nanhunt.record(path) as trace:
        for number, result in enumerate(flatten(eval(case, variables))):
            expected[f"result{number}"] = result
            if result.requires_grad:
                # Releases of PyTorch draw other numbers in narrow types.
                seed = torch.randn(result.shape).to(result.dtype)
                grads = torch.autograd.grad(result, inputs, seed, True, allow_unused=True)
                for name, grad in zip(SHAPES, grads, strict=True):
                    if grad is not None:
                        expected[f"result{number}_by_{name}"] = grad
        trace.output("", expected)
    outputs = faithful_replay(path).outputs
    for name, tensor in expected.items():
        assert_same(outputs[name], tensor, tolerance, name)


@pytest.mark.parametrize("case", EDGE_CASES + CASES)
def test_ordinary_values(case, path):
    check(case, make_variables(), path, 1e-4)


@pytest.mark.parametrize("case", EDGE_CASES)
def test_special_values(case, path):
    check(case, make_variables(special=True), path, 1e-4)


@pytest.mark.parametrize("case", HALF_CASES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_types(case, dtype, path):
    # Some kernels round their partial sums, where the replay rounds once. That costs up to 3 ulps.
    check(case, make_variables(dtype), path, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("case", "cause"), RAISING)
def test_bad_index_raises_on_replay_too(case, cause, path):
    variables = make_variables()
    with pytest.raises((IndexError, RuntimeError)) as raised, nanhunt.record(path):
        eval(case, variables)
    assert read_graph(path)["raised"]["message"] == str(raised.value)
    assert first_finding(path)["cause"] == cause
