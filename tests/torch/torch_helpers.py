"""Compares replayed outputs with PyTorch's own tensors."""

import numpy as np
import torch

from helpers import relative_error


def to_numpy(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def assert_same(got, tensor, tolerance=1e-4, name=""):
    """NaN and Inf must be in the same places, and the finite values close."""
    want = to_numpy(tensor)
    assert got.shape == want.shape, name
    if want.dtype.kind in "fc":
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=name)
    else:
        np.testing.assert_array_equal(got, want, err_msg=name)


def assert_step_matches(outputs, model, loss, tolerance=1e-4):
    parameters = dict(model.named_parameters())
    groups = {
        "loss": {"loss": loss},
        "gradients": {f"grad.{n}": p.grad for n, p in parameters.items() if p.grad is not None},
        "parameters": {f"new.{name}": tensor for name, tensor in parameters.items()},
        "buffers": {f"new.{name}": tensor for name, tensor in model.named_buffers()},
    }
    for group, expected in groups.items():
        if any(tensor.count_nonzero() for tensor in expected.values()):
            arrays = {name: to_numpy(tensor) for name, tensor in expected.items()}
            assert relative_error(outputs, arrays) < tolerance, group
