"""Ops that take indexes or labels and reduce in one kernel, compared with PyTorch."""

import pytest

from test_torch_ops import check, make_variables

BAG = "F.embedding_bag(torch.tensor([0, 5, 2, 2, 1]), w, torch.tensor([0, 2, 2])"
CASES = [
    BAG + ", mode='sum')",
    BAG + ", mode='mean')",
    BAG + ", mode='mean', padding_idx=2)",
    BAG + ", mode='sum', per_sample_weights=v[:5].detach())",
    "F.embedding_bag(labels, w, torch.tensor([0, 1, 4]), include_last_offset=True)",
    "F.one_hot(labels, 6) * x, F.one_hot(labels)",
    "F.multi_margin_loss(x, labels), F.multi_margin_loss(x[0], labels[0])",
    "F.multi_margin_loss(x, labels, p=2, margin=0.5, weight=v.detach(), reduction='none')",
]


@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient(case, path):
    check(case, make_variables(), path, 1e-4)
