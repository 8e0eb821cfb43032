"""Errors about a value are diagnosed from the value, and other errors are left alone."""

import pytest

from both_ways import both_ways, run
from helpers import bisect, first_finding

LIBRARY = """
    def positive(x):
        if (x <= 0).any():
            raise ValueError(f"the least is {x.min().item()}")
        if x.shape[1] != 3:
            raise ValueError("expected 3 finite columns, and no NaN")
        return x

    def least(x):
        assert x.min() >= 0
        return x

    def unsigned(x):
        if not (x == x.abs()).all():
            raise ValueError("signed")
        return x

    def close(x):
        if not torch.allclose(x, x.abs()):
            raise ValueError("not close")
        return x

    def solve(x, slope):
        size = 0.1 / slope(x).norm()
        if not size.isfinite():
            size = torch.zeros(())
        assert size > 0, "the step size has vanished"
        return x * size

    class Refused(Exception):
        pass

    def _fail():
        raise Refused

    def _is_finite(x):
        return bool(x.isfinite().all())

    def finite(x):
        is_fine = _is_finite(x)
        if x.ndim == 2 and not is_fine:
            _fail()
        return x

    def factor(x):
        matrix = torch.diag_embed(x)
        for jitter in (0, 1e-6, 1e-4):
            root, status = torch.linalg.cholesky_ex(matrix + jitter * torch.eye(3))
            if not status.any():
                return root.sum(1)
        raise RuntimeError("gave up")

    def factor_or_catch(x):
        for jitter in (0, 1e-6, 1e-4):
            try:
                return torch.linalg.cholesky(torch.diag_embed(x + jitter)).sum(1)
            except RuntimeError:
                continue
        raise ValueError("gave up")

    def either(x):
        if x.shape[1] != 3 or (x < 0).any():
            raise ValueError("wrong")
        return x

    def configured(x, step):
        if step == 2:
            raise RuntimeError("the option 'inf' is unknown")
        return x
"""
TRAINING = """
import torch.nn.functional as F
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

def own(x):
    assert (x > 0).all()
    return x

@nanhunt.watch
def train_step(x, step):
    h = x * model(torch.ones(3)).sigmoid()
    loss = ({}).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

for step in range(4):
    x = torch.rand(5, 3) / 2 + 0.25
    if step == 2:
        {}
    train_step(x, step)
"""
NEGATIVE = "x[1, 2] = x[3, 0] = -2"
# The expression, the cause, and the function of the library that is named.
REFUSALS = [
    ("library.positive(h)", "value-out-of-range", "positive"),
    ("library.least(h)", "value-out-of-range", "least"),
    ("library.positive(h.sqrt()[:, [2, 0, 1]].nan_to_num(-1))", "value-out-of-range", "positive"),
    ("library.unsigned(h)", "value-out-of-range", "unsigned"),
    ("library.solve(h, lambda x: x.log())", "log-of-nonpositive", None),
    ("library.close(x.sqrt()) * h", "domain-error", None),
    ("library.finite(h.log())", "log-of-nonpositive", None),
    ("library.factor(h)", "singular-matrix", "factor"),
    ("library.factor_or_catch(h)", "singular-matrix", "factor_or_catch"),
    ("own(h)", "value-out-of-range", None),
    ("torch.distributions.Normal(0, h).log_prob(x)", "value-out-of-range", None),
    ("torch.distributions.Normal(h.sqrt(), 1).log_prob(x)", "domain-error", None),
    ("F.binary_cross_entropy(h, torch.ones(5, 3))", "value-out-of-range", None),
    ("h.gather(1, torch.multinomial(h, 1))", "value-out-of-range", None),
]


@both_ways
@pytest.mark.parametrize(("expression", "cause", "function"), REFUSALS)
def test_refusal(tmp_path, way, expression, cause, function):
    finding = first_finding(run(tmp_path, way, TRAINING.format(expression, NEGATIVE), LIBRARY))
    assert (finding["cause"], finding["step"], finding["samples"]) == (cause, 2, [1, 3])
    assert finding["location"]["file"].endswith("train.py")
    assert (finding["library_location"] or {}).get("function") == function
    assert not finding["handled"]


@both_ways
@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("library.positive(x).sum() + model.bias", "x = x[:, :2].sum(1, keepdim=True)"),
        ("library.configured(library.positive(h), step)", "pass"),
        ("library.either(x).sum() + model.bias", "x = x[:, :1]"),
        ("{0: h, 1: h}[step]", "pass"),
    ],
)
def test_other_errors_are_no_failure(tmp_path, way, expression, change):
    traces = run(tmp_path, way, TRAINING.format(expression, change), LIBRARY)
    assert "Error" in (tmp_path / "output").read_text()
    assert (bisect(traces)["verdict"], list(traces.glob("*.h5"))) == ("clean", [])


def test_a_check_of_the_results_is_no_failure(tmp_path):
    script = TRAINING.format("h", "pass") + "assert model.weight.sum() > 1e6\n"
    traces = run(tmp_path, "record", script)
    assert "AssertionError" in (tmp_path / "output").read_text()
    assert bisect(traces)["verdict"] == "clean"


def test_a_step_that_is_left_counts_though_other_values_are_read_after_it(tmp_path):
    script = TRAINING.format("h.log()", NEGATIVE)
    script = script.replace("    optimizer.zero_grad()", "    if loss.isnan():\n        return 1")
    script = script.replace("train_step(x, step)\n", "if train_step(x, step):\n        break\n")
    finding = first_finding(run(tmp_path, "record", script + "model.weight.detach().numpy()\n"))
    assert (finding["cause"], finding["step"]) == ("log-of-nonpositive", 2)
