"""In a program that never trains, NaN or Inf that it returns, prints, tests or keeps is a failure.

Each script runs in a fork of one process that has imported PyTorch, which saves seconds.
"""

import pytest

from both_ways import run_text
from helpers import bisect

# The last call makes `nan` of 0 / 0, and `inf` of the log of 0.
SCRIPT = """
import math, numpy as np, torch, nanhunt
torch.manual_seed(0)
model, kept = torch.nn.Linear(4, 4).requires_grad_(False), []
@nanhunt.watch
def step(x, price):
    y = model(x)
    nan = lambda: y * price / price
    inf = lambda: y + price.log()
    mask = lambda: y.masked_fill(price == 0, -math.inf)
    {use}
def main():
    for number in range(3):
        x, price = torch.randn(6, 4), torch.ones(6, 1)
        price[2] = number != 2
        {call}
main()
"""
CAUSES = {"nan": "divide-by-zero", "inf": "log-of-nonpositive"}
# What the step does with the value, and what its caller does.
USES = {
    "returned and kept": ("return VALUE", "kept.append(step(x, price))"),
    "printed": ("print(VALUE)", "step(x, price)"),
    "formatted": ("print(f'{VALUE.sum():.3f}')", "step(x, price)"),
    "given to NumPy": ("print(np.asarray(VALUE).shape)", "step(x, price)"),
    "tested": ("z = VALUE.sum(); print('up' if z > 0 else 'down')", "step(x, price)"),
    "tested by item": ("z = VALUE; print(z.isfinite().all().item())", "step(x, price)"),
    "asserted": ("assert VALUE.isfinite().all()", "step(x, price)"),
    "kept": ("kept.append(VALUE)", "step(x, price)"),
    "kept, and read": ("kept.append(VALUE); print(kept[-1].argmax(1))", "step(x, price)"),
}
HARMLESS = {
    "a mask is kept": "kept.append(mask())",
    "a mask is printed": "print(mask())",
    "a mask is tested": "z = mask(); print(bool(z.isinf().any()), (z > 0).any().item())",
    "a placeholder is kept": "kept.append(torch.full((3,), math.nan))",
    "NaN is replaced": "z = nan(); kept.append(torch.where(z.isnan(), 0, z)); print(kept[-1])",
    "NaN is replaced in place": "kept.append(nan().nan_to_num_())",
    "Inf is used up": "kept.append(inf().softmax(0)); print(bool((kept[-1] >= 0).all()))",
}


@pytest.fixture(params=["watch", "record"])
def run(request, tmp_path):
    def run(use, call="step(x, price)"):
        return bisect(run_text(tmp_path, request.param, SCRIPT.format(use=use, call=call)))

    return run


def quick(names, *chosen):
    return [x if x in chosen else pytest.param(x, marks=pytest.mark.full) for x in names]


@pytest.mark.parametrize("value", CAUSES)
@pytest.mark.parametrize("name", quick(USES, "tested", "kept, and read"))
def test_failure(name, value, run):
    use, call = USES[name]
    findings = run(use.replace("VALUE", f"{value}()"), call)["findings"]
    assert [(x["cause"], x["step"], x["handled"]) for x in findings] == [(CAUSES[value], 2, False)]


@pytest.mark.parametrize("name", quick(HARMLESS, "a mask is kept", "a mask is tested"))
def test_harmless(name, run):
    report = run(HARMLESS[name])
    assert (report["verdict"], report["warnings"]) == ("clean", [])


@pytest.mark.parametrize("name", ["returned and kept", "kept"])
def test_a_known_mask_hides_no_infinity(name, run):
    use, call = USES[name]
    value = "inf().masked_fill(torch.arange(4) == 0, -math.inf)"
    findings = run(use.replace("VALUE", value), call)["findings"]
    assert [(x["cause"], x["step"]) for x in findings] == [("log-of-nonpositive", 2)]


@pytest.mark.parametrize("run", ["record"], indirect=True)
@pytest.mark.parametrize("use", ["bool((nan() > 0).all())", "torch.allclose(nan(), y)"])
def test_record_sees_a_test_of_what_no_variable_holds(use, run):
    assert [(x["cause"], x["step"]) for x in run(use)["findings"]] == [("divide-by-zero", 2)]
