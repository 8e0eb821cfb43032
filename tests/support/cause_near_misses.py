"""Small changes to each page's example, after which its cause must not be named.

They hold the page's last section true.
"""

from typing import NamedTuple

CLEAN = None


class NearMiss(NamedTuple):
    name: str
    cause: str | None
    # Each piece of the example's text, and what takes its place.
    edits: dict

    def applied_to(self, source):
        for old, new in self.edits.items():
            assert old in source, f"the example no longer says {old!r}"
            source = source.replace(old, new)
        return source


# The attention's example at a rate at which its loss stays level, from sharp weights.
SHARP_ATTENTION = {
    "0.3 * torch.randn(8, 8)": "4 * torch.eye(8)",
    "((step + 10) / 50) ** 2": "0.02",
    "range(100)": "range(50)",
}

NEAR_MISSES = {
    "attention-logit-growth": [
        NearMiss(
            "sharp, and the labels shuffled",
            "unknown",
            SHARP_ATTENTION | {"(x, x + 0.3": "(x, x.roll(int(step == 45), 0) + 0.3"},
        ),
        NearMiss(
            "the rate jumps",
            "learning-rate-jump",
            {"((step + 10) / 50) ** 2": "0.1 if step < 60 else 20.0", "range(100)": "range(70)"},
        ),
    ],
    "custom-gradient": [
        NearMiss("no overflow", CLEAN, {"100.0": "80.0"}),
        NearMiss(
            "the slope is infinite",
            "singular-gradient",
            {"F.softplus(x)": "x.sqrt()", "x.exp() / (1 + x.exp())": "0.5 / x.sqrt()"},
        ),
    ],
    "degenerate-spectrum": [
        NearMiss("values only", CLEAN, {"vectors.sum().abs()": "values.square().sum()"}),
        NearMiss("close values", CLEAN, {"[1.0, 1.0, 2.0]": "[1.0, 1.0001, 2.0]"}),
        NearMiss(
            "another gradient fails",
            "singular-gradient",
            {"vectors.sum().abs()": "(values - 1).sqrt().sum()"},
        ),
    ],
    "divergence": [
        NearMiss("growth that stays finite", CLEAN, {"range(20)": "range(6)"}),
        NearMiss(
            "one outlying batch",
            "overflow",
            {"lr=0.5": "lr=0.001", "for _": "for step", "10.0": "1e30 if step == 9 else 10.0"},
        ),
    ],
    "divide-by-zero": [
        NearMiss("the quotient is unused", CLEAN, {"scaled @ weight": "scaled[:1] @ weight"}),
        NearMiss(
            "the divisor is a count",
            "empty-reduction",
            {"(x - low) / (high - low)": "(x * (x > 2)).sum(1) / (x > 2).sum(1)"},
        ),
    ],
    "domain-error": [
        NearMiss("just inside", CLEAN, {"1.0000001": "0.9999999"}),
        NearMiss("on the edge", "singular-gradient", {"1.0000001": "1.0"}),
        NearMiss("a log", "log-of-nonpositive", {"acos(cosine)": "log(1 - cosine)"}),
        NearMiss("discarded", "unsafe-where", {"angle.sum()": "angle.where(cosine < 1, 0).sum()"}),
    ],
    "empty-reduction": [
        NearMiss("a sum", CLEAN, {".mean()": ".sum()"}),
        NearMiss(
            "the divisor is no count",
            "divide-by-zero",
            {"errors[positive].mean()": "errors.sum() / (errors - 5).relu().sum()"},
        ),
        NearMiss(
            "equal numbers",
            "singular-gradient",
            {"0.5, 2.0, 1.0": "2.0, 2.0, 2.0", "errors[positive].mean()": "errors.var().sqrt()"},
        ),
    ],
    "exp-overflow": [
        NearMiss("just below the limit", CLEAN, {"100.0": "88.0"}),
        NearMiss(
            "only in float16",
            "low-precision-overflow",
            {"100.0": "12.0", "exp(scores)": "exp(scores.half())"},
        ),
        NearMiss(
            "discarded",
            "unsafe-where",
            {"torch.exp(scores)": "torch.where(scores < 20, torch.exp(scores), scores)"},
        ),
    ],
    "exploding-gradient": [
        NearMiss("growth that stays finite", CLEAN, {"range(22)": "range(6)"}),
        NearMiss(
            "the forward pass grows",
            "overflow",
            {"torch.zeros(1, 2)": "torch.ones(1, 2)", "torch.tanh(": "("},
        ),
        NearMiss(
            "one infinite slope",
            "singular-gradient",
            {"range(22)": "range(6)", "state.sum()": "state.sum().sqrt()"},
        ),
    ],
    "fully-masked-softmax": [
        NearMiss("one score is left", CLEAN, {"[True, True, True]": "[False, True, True]"}),
        NearMiss(
            "the mask is made by a product",
            "infinite-mask-arithmetic",
            {
                "[True, True, True]": "[False, True, True]",
                "scores.masked_fill(padding, -torch.inf)": "scores + 2 * padding * -torch.inf",
            },
        ),
        NearMiss(
            "a finite mask in float16",
            "low-precision-overflow",
            {"masked_fill(padding, -torch.inf)": "masked_fill(padding, -1e9).half()"},
        ),
    ],
    "index-out-of-range": [
        NearMiss("the last row", CLEAN, {"[1, 7, 3]": "[1, 4, 3]"}),
        NearMiss(
            "counted from the end",
            CLEAN,
            {"[1, 7, 3]": "[1, -5, 3]", "F.embedding(tokens, table)": "table[tokens]"},
        ),
        NearMiss(
            "a class label",
            "label-out-of-range",
            {"F.embedding(tokens, table)": "F.cross_entropy(table.T, tokens[:, 1])"},
        ),
    ],
    "infeasible-alignment": [
        NearMiss("an exact fit", CLEAN, {"[1, 1, 2]": "[1, 2, 1]"}),
        NearMiss(
            "NaN comes in",
            "log-of-nonpositive",
            {"[1, 1, 2]": "[1, 2, 1]", "logits.log_softmax(dim=2)": "(logits - 1).log()"},
        ),
    ],
    "infinite-mask-arithmetic": [
        NearMiss("only a softmax reads it", CLEAN, {"log_p.exp() * log_p": "log_p.exp() ** 2"}),
        NearMiss(
            "a whole row",
            "fully-masked-softmax",
            {"[False, False, True]": "[True, True, True]"},
        ),
        NearMiss("a zero mask", "masked-multiply", {"log_p.exp() * log_p": "log_p * ~illegal"}),
        NearMiss(
            "not deliberate",
            "log-of-nonpositive",
            {"masked_fill(illegal, -torch.inf).log_softmax(dim=1)": "mul(~illegal / 2).log()"},
        ),
    ],
    "kernel-mismatch": [
        NearMiss("the kernel copes", CLEAN, {"50.0": "40.0"}),
        NearMiss("written in the model", "exp-overflow", {"torch.tanh(x)": "fast_tanh(x)"}),
    ],
    "label-out-of-range": [
        NearMiss("ignored", CLEAN, {"(logits, labels)": "(logits, labels, ignore_index=3)"}),
        NearMiss("all ignored", "empty-reduction", {"[1, 2, 3, 1]": "[-100] * 4"}),
        NearMiss(
            "a gather",
            "index-out-of-range",
            {"F.cross_entropy(logits, labels)": "logits.gather(1, labels[:, None]).sum()"},
        ),
    ],
    "learning-rate-jump": [
        NearMiss(
            "a harmless jump, and shuffled labels",
            "unknown",
            {"lr=0.01": "lr=0.0001", "x.sum(1)": "x.sum(1).roll(int(step == 50))"},
        ),
        NearMiss(
            "a harmless jump, and an outlier",
            "outlier-rows",
            {"lr=0.01": "lr=0.0001", "x.sum(1)": "x.sum(1) + 9 * (step == 46) * torch.eye(32)[5]"},
        ),
    ],
    "log-of-nonpositive": [
        NearMiss("tiny but positive", CLEAN, {"120.0": "60.0"}),
        NearMiss(
            "0 only in float16",
            "low-precision-underflow",
            {"120.0": "20.0", "softmax(dim=1)": "softmax(dim=1).half()"},
        ),
        NearMiss(
            "the log of a mask",
            CLEAN,
            {"torch.log(logits.softmax(dim=1))": "(logits + torch.eye(2).log()).softmax(dim=1)"},
        ),
    ],
    "low-precision-overflow": [
        NearMiss("just fits", CLEAN, {"300.0": "255.0"}),
        NearMiss("bfloat16", CLEAN, {"torch.float16": "torch.bfloat16"}),
        NearMiss(
            "float32 overflows too",
            "overflow",
            {"torch.float16": "torch.bfloat16", "300.0": "3e20"},
        ),
    ],
    "low-precision-underflow": [
        NearMiss("bfloat16", CLEAN, {"torch.float16": "torch.bfloat16"}),
        NearMiss("no epsilon", "divide-by-zero", {"(total + 1e-8)": "total"}),
    ],
    "masked-multiply": [
        NearMiss("the mask keeps it", "nonfinite-input", {"[1.0, 0.0, 1.0]": "[1.0, 1.0, 0.0]"}),
        NearMiss("weights", "nonfinite-input", {"[1.0, 0.0, 1.0]": "[0.5, 0.0, 2.0]"}),
        NearMiss(
            "only the gradient",
            "unsafe-where",
            {"(guess - target) ** 2 * known": "torch.where(known > 0, (guess - target) ** 2, 0)"},
        ),
    ],
    "nonfinite-input": [
        NearMiss("replaced first", CLEAN, {"model(x)": "model(x.where(x.isfinite(), 0))"}),
        NearMiss("masked", "masked-multiply", {"model(x)": "model(x * x.isfinite())"}),
    ],
    "nonfinite-state": [
        NearMiss(
            "a stored infinity",
            CLEAN,
            {"model.load_state_dict(state)": "model.best = torch.nn.Buffer(torch.ones(1) / 0)"},
        ),
        NearMiss(
            "in the batch",
            "nonfinite-input",
            {"model.load_state_dict(state)": "pass", "torch.ones(3, 2)": 'state["weight"]'},
        ),
    ],
    "outlier-rows": [
        NearMiss("every row is off", "unknown", {"metres[[3, 11]] *=": "metres *="}),
        NearMiss("half of the rows are off", "unknown", {"metres[[3, 11]] *=": "metres[::2] *="}),
    ],
    "overflow": [
        NearMiss("just fits", CLEAN, {"(40,)": "(37,)"}),
        NearMiss("in exp", "exp-overflow", {"gains.prod()": "gains.sum().exp()"}),
        NearMiss(
            "only in float16",
            "low-precision-overflow",
            {"(40,)": "(6,)", "gains.prod()": "gains.half().prod()"},
        ),
    ],
    "prod-gradient-at-zero": [
        NearMiss("the framework's gradient", CLEAN, {"Product.apply(x)": "x.prod()"}),
        NearMiss("forward", "divide-by-zero", {"Product.apply(x)": "(x.prod() / x).sum()"}),
        NearMiss("no product", "custom-gradient", {"x.prod()": "x.sum()"}),
    ],
    "singular-gradient": [
        NearMiss("PyTorch's norm", CLEAN, {"torch.sqrt(squared)": "(a - b).norm(dim=1)"}),
        NearMiss("the value is NaN", "domain-error", {"sqrt(squared)": "sqrt(squared - 1)"}),
        NearMiss(
            "discarded",
            "unsafe-where",
            {"distance.mean()": "distance.masked_fill(squared == 0, 0).mean()"},
        ),
    ],
    "singular-matrix": [
        NearMiss("badly conditioned", CLEAN, {"[0.0, 0.0, 1.0]": "[0.0, 0.02, 1.0]"}),
        NearMiss("NaN comes in", "domain-error", {"torch.exp(": "torch.sqrt("}),
    ],
    "stale-second-moment": [
        NearMiss(
            "the labels are shuffled",
            "unknown",
            {
                "step < 150": "True",
                "(sensors, sensors[:, 0]": "(sensors, sensors[:, 0].roll(int(step >= 150))",
            },
        ),
        NearMiss(
            "the weights are overwritten",
            "unknown",
            {
                "if step < 150:\n        sensors": "if step == 150:\n        WEIGHTS\n    sensors",
                "WEIGHTS": "weight.data *= 1.5",
            },
        ),
    ],
    "uninitialised-memory": [
        NearMiss("all is written", CLEAN, {"empty(3, 4)": "empty(2, 4)"}),
        NearMiss("the rest is not read", CLEAN, {"rows @": "rows[:2] @"}),
        NearMiss(
            "NaN is written",
            "domain-error",
            {"empty(3, 4)": "empty(2, 4)", "rows[:2] = x": "rows[:2] = (x - 2).sqrt()"},
        ),
    ],
    "unknown": [
        NearMiss("the framework's own ops", "divide-by-zero", {"y = inverse(x)": "y = 1 / x"}),
        NearMiss("passed on", "domain-error", {"y = inverse(x)": "y = inverse((x - 1).sqrt())"}),
    ],
    "unsafe-where": [
        NearMiss("no gradient in the branch", CLEAN, {"sqrt(x)": "sqrt(x.detach()) + x"}),
        NearMiss("selected", "domain-error", {"x > 0": "x < 2"}),
        NearMiss(
            "the zero comes from relu",
            "singular-gradient",
            {"-0.25, ": "0.0, ", "torch.where(x > 0, root, 0.0)": "torch.relu(root - 1)"},
        ),
        NearMiss(
            "a mask in the forward pass",
            "masked-multiply",
            {"torch.where(x > 0, root, 0.0)": "root * (x > 0)"},
        ),
    ],
    "value-out-of-range": [
        NearMiss("on the edge", CLEAN, {"1.0000001": "1.0"}),
        NearMiss("NaN is refused", "domain-error", {"(p, target)": "((0.5 - p).sqrt(), target)"}),
        NearMiss(
            "written by hand",
            "log-of-nonpositive",
            {"F.binary_cross_entropy(p, target)": "-(1 - p).log().mean()"},
        ),
    ],
}
