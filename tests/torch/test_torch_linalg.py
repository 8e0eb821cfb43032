"""Linear algebra, Fourier transforms and CTC, with their gradients, compared with PyTorch."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import nanhunt
from helpers import faithful_replay, first_finding, replay
from torch_helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")

SHAPES = {"a": (2, 5, 5), "b": (2, 5, 3), "v": (5,), "scores": (7, 3, 4)}

# These also run on complex numbers. `spd` is positive definite and `g` well conditioned.
MATRIX_CASES = [
    "linalg.cholesky(spd), linalg.cholesky(spd[0], upper=True)",
    "linalg.cholesky_ex(spd.tril())",
    "torch.cholesky_solve(b, g.tril()), torch.cholesky_solve(b[0], g.triu(), upper=True)",
    "torch.cholesky_inverse(linalg.cholesky(spd))",
    "linalg.solve_triangular(g, b, upper=True), linalg.solve_triangular(g[0], b, upper=False)",
    "linalg.solve_triangular(g, b.mT, upper=True, left=False, unitriangular=True)",
    "torch.triangular_solve(b, g, upper=False, transpose=True)[0]",
    "linalg.inv(a), linalg.inv_ex(a.mT), linalg.matrix_power(g, -2)",
    "linalg.solve(a, b), linalg.solve(a.mT, v), linalg.solve(a, b[..., 0]), linalg.solve(a[0], b)",
    "linalg.solve(a, b.mT, left=False)",
    "linalg.det(a), linalg.det(a.mT), linalg.det(a[0, :1, :1]), linalg.det(a[:, :0, :0])",
    "linalg.slogdet(a), linalg.slogdet(a.mT), torch.logdet(spd)",
    "linalg.lu(a), linalg.lu(b), linalg.lu(b.mT), linalg.lu_factor(b)",
    "linalg.lu_solve(*linalg.lu_factor(a), b, adjoint=True)",
    "linalg.lu_solve(*linalg.lu_factor(a[0]), b.mT, left=False, adjoint=True)",
    "linalg.qr(a), linalg.qr(b), linalg.qr(b.mT), linalg.qr(b.detach(), 'complete')",
    "linalg.qr(b.detach(), 'r').R",
    "linalg.eigvalsh(spd), linalg.eigvalsh(a.detach(), 'U'), linalg.eigh(spd).eigenvectors.abs()",
    "linalg.eigh(spd.detach()), linalg.svd(a.detach()), linalg.svd(b.detach().mT, False)",
    "linalg.svdvals(b), linalg.svdvals(b.detach()), linalg.matrix_norm(a, 'nuc')",
    "linalg.svd(b).U[..., :3].abs(), linalg.svd(b.mT).Vh[..., :3, :].abs()",
    "fft.fft(a), fft.ifft(b, dim=1, norm='ortho'), fft.fftn(b), fft.ifft2(a, s=(8, 4))",
    "fft.irfft(b), fft.irfft(a, n=7, dim=1), fft.irfft2(a, norm='forward'), fft.hfft(v)",
]

# In these the result, and so the gradient, depends on the signs that PyTorch chose.
SIGNED_CASES = ["linalg.eigh(spd)", "linalg.svd(a)", "linalg.svd(b, False)", "torch.svd(b.mT)"]

REAL_CASES = [
    "linalg.pinv(b), linalg.pinv(spd, hermitian=True), linalg.pinv(a.detach(), rtol=0.5)",
    "fft.rfft(a), fft.rfft(scores, norm='ortho'), fft.rfftn(b), fft.ihfft(v)",
    "torch.stft(a.flatten(), 16, window=torch.hann_window(16), return_complex=True).abs()",
    "torch.distributions.MultivariateNormal(v, spd).log_prob(b[..., 0])",
    "linalg.cholesky_ex(spd - 9 * torch.eye(5)).info, linalg.inv_ex(a * (v > 0)).info",
    "linalg.cholesky_ex(torch.tensor([[1.0, 2], [2, 1]]))",
    "linalg.slogdet(a.detach() * (v > 0)), linalg.det(a.detach() * (v > 0))",
    "ctc(scores, labels, [7, 5, 6], [3, 2, 0]), ctc(scores, labels - 1, [7] * 3, [3] * 3, blank=3)",
    "ctc(scores.log_softmax(2), labels, tensor([7, 5, 6]), tensor([3, 2, 3]), reduction='sum')",
    "ctc(scores, labels.flatten(), [7, 7, 6], [4, 2, 3])",
    "ctc(scores, labels.flatten().int(), tensor([7, 7, 6]), tensor([4, 2, 3]), reduction='mean')",
    "ctc(scores[:, 0], labels[0], tensor(7), tensor(3))",
    "ctc(scores, labels, [3, 2, 7], [3, 2, 3])",
    "ctc(scores, labels, [3, 2, 7], [3, 2, 3], zero_infinity=True)",
    "ctc(scores[:2], labels.flatten(), [2, 2, 2], [6, 1, 2])",
    "ctc(scores.index_fill(2, tensor(3), -math.inf), labels, [7, 7, 7], [3, 3, 0])",
]

RAISING = [
    "linalg.cholesky(-spd)",
    "linalg.cholesky_ex(-spd, check_errors=True)",
    "linalg.inv(a * (v > 0))",
    "linalg.solve(a * (v > 0), b)",
    "torch.cholesky_inverse(a * (v > 0))",
]


def make_variables(dtype):
    torch.manual_seed(0)
    inputs = {name: torch.randn(shape, dtype=dtype) for name, shape in SHAPES.items()}
    labels = torch.tensor([[1, 2, 1], [2, 2, 3], [3, 1, 1]])
    names = {"torch": torch, "linalg": torch.linalg, "fft": torch.fft}
    names.update(
        ctc=partial(F.ctc_loss, reduction="none"), math=math, tensor=torch.tensor, labels=labels
    )
    return names | {name: tensor.requires_grad_() for name, tensor in inputs.items()}


def evaluate(case, variables):
    a = variables["a"]
    return eval(case, variables | {"spd": a @ a.mH + torch.eye(5), "g": a + 4 * torch.eye(5)})


def flatten(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in value for tensor in flatten(item)]


def check(case, dtype, path):
    variables = make_variables(dtype)
    inputs = [variables[name] for name in SHAPES]
    expected = {}
    with nanhunt.record(path) as trace:
        for number, result in enumerate(flatten(evaluate(case, variables))):
            expected[f"result{number}"] = result
            if result.requires_grad:
                seed = torch.randn_like(result)
                grads = torch.autograd.grad(result, inputs, seed, True, allow_unused=True)
                for name, grad in zip(SHAPES, grads, strict=True):
                    if grad is not None:
                        expected[f"result{number}_by_{name}"] = grad
        trace.output("", {name: tensor.resolve_conj() for name, tensor in expected.items()})
    outputs = faithful_replay(path).outputs
    for name, tensor in expected.items():
        assert_same(outputs[name], tensor, 2e-3 if dtype == torch.float32 else 1e-6, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", MATRIX_CASES + SIGNED_CASES + REAL_CASES)
def test_real_numbers(case, dtype, path):
    check(case, dtype, path)


@pytest.mark.parametrize("case", MATRIX_CASES)
def test_complex_numbers(case, path):
    check(case, torch.complex128, path)


@pytest.mark.parametrize("case", RAISING)
def test_failed_factorisation_stops_the_replay_too(case, path):
    with pytest.raises(torch.linalg.LinAlgError), nanhunt.record(path):
        evaluate(case, make_variables(torch.float32))
    report = replay(path).report
    assert report["reproduced"]
    assert report["opaque_ops"] == []
    assert first_finding(path)["cause"] == "singular-matrix"


def test_nan_that_stops_svd_is_traced_to_its_birth(path):
    with pytest.raises(torch.linalg.LinAlgError), nanhunt.record(path):
        evaluate("linalg.svd(a.sqrt())", make_variables(torch.float32))
    assert first_finding(path)["cause"] == "domain-error"
