"""The textbook traps and their safe spellings, written once for all frameworks.

A case gives the terms of a loss. Its parameters name what it needs: `xp`, the framework's
functions; `net`, two layers with a ReLU from 6 features to 4; `squashed`, the same with a tanh;
`words`, an embedding; `gain`, 4 trained numbers; and any of BATCH. `# <-` marks the trap's line.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from helpers import run_json

_rng = np.random.default_rng(0)
_lengths = np.array([5, 2, 3, 1, 4, 5, 2, 3], np.int32)
_mask = np.arange(5) < _lengths[:, None]
_labels = np.array([0, 1, 2, 3, 1, 0, 3, 2], np.int32)


def _normal(*shape, scale=1.0):
    return _rng.normal(0, scale, shape).astype(np.float32)


BATCH = {
    "x": _normal(8, 6),
    "other": _normal(8, 6),
    "pixels": _rng.random((8, 6), np.float32),
    "target": _normal(8, 4),
    "prices": 1 + 9 * _rng.random((8, 4), np.float32),
    "labels": _labels,
    "one_hot": np.eye(4, dtype=np.float32)[_labels],
    "flags": (_labels % 2).astype(np.float32),
    "lengths": _lengths,
    "mask": _mask,
    "ids": (_rng.integers(1, 10, (8, 5)) * _mask).astype(np.int32),
}
WEIGHTS = {
    "inner": _normal(6, 16, scale=0.3),
    "inner_bias": _normal(16, scale=0.1),
    "outer": _normal(16, 4, scale=0.2),
    "outer_bias": _normal(4, scale=0.1),
    "table": _normal(10, 4),
    "gain": _normal(4, scale=0.5),
}


@dataclass
class Case:
    terms: Callable
    causes: tuple

    @property
    def needs(self):
        return list(inspect.signature(self.terms).parameters)

    @property
    def batch(self):
        return {name: BATCH[name] for name in self.needs if name in BATCH}

    def loss(self, xp, weights, batch):
        def layers(activation):
            def apply(x):
                hidden = activation(x @ weights["inner"] + weights["inner_bias"])
                return hidden @ weights["outer"] + weights["outer_bias"]

            return apply

        given = batch | {
            "xp": xp,
            "net": layers(xp.relu),
            "squashed": layers(xp.tanh),
            "words": lambda ids: xp.rows(weights["table"], ids),
            "gain": weights["gain"],
        }
        return xp.mean(self.terms(*(given[name] for name in self.needs)))

    def check(self, path):
        report = run_json("audit", path)
        lines, first = inspect.getsourcelines(self.terms)
        marked = [first + n for n, line in enumerate(lines) if line.rstrip().endswith("# <-")]
        assert [finding["location"]["line"] for finding in report["findings"]] == marked, report
        for finding in report["findings"]:
            assert finding["cause"] in self.causes
            assert finding["confirmed"] is True and finding["trigger"]
        return report["findings"]


class Cases(dict):
    def trap(self, *causes):
        def add(terms):
            self[terms.__name__] = Case(terms, causes)

        return add

    def quiet(self, terms):
        self.trap()(terms)


CASES = Cases()
trap, quiet = CASES.trap, CASES.quiet

LOG, EXP, SLOPE = "log-of-nonpositive", "exp-overflow", "singular-gradient"
DIVISION, COUNT = "divide-by-zero", "empty-reduction"


@trap(LOG)
def log_of_softmax(xp, net, x, one_hot):
    logs = xp.log(xp.softmax(net(x)))  # <-
    return -xp.sum(one_hot * logs, 1)


@trap(LOG)
def log_of_softmax_behind_tanh(xp, squashed, pixels, one_hot):
    chances = xp.sum(xp.softmax(squashed(pixels)) * one_hot, 1)
    return -xp.log(chances)  # <-


@trap(LOG)
def log_of_sigmoid_of_embeddings(xp, words, ids):
    return -xp.log(xp.sigmoid(xp.sum(words(ids[:, 0]) * words(ids[:, 1]), 1)))  # <-


@trap(LOG)
def both_sides_of_a_cross_entropy(xp, net, x, flags):
    p = xp.sigmoid(net(x)[:, 0])
    hit = xp.log(p)  # <-
    miss = xp.log1p(-p)  # <-
    return -(flags * hit + (1 - flags) * miss)


@trap(LOG)
def epsilon_that_one_absorbs(xp, net, x):
    p = xp.sigmoid(net(x))
    safe = xp.log(1e-10 + p)
    return safe + xp.log(1e-10 + 1 - p)  # <-


@trap(LOG)
def clip_that_rounds_to_one(xp, net, x):
    p = xp.clip(xp.sigmoid(net(x)), 1e-10, 1 - 1e-10)
    return xp.log(1 - p)  # <-


@trap(LOG)
def log_of_the_slope_of_tanh(xp, net, x):
    return xp.log(1 - xp.tanh(net(x)) ** 2)  # <-


@trap(LOG)
def log_of_softplus(xp, net, x):
    return xp.log(xp.softplus(net(x)))  # <-


@trap(LOG)
def mixture_of_densities(xp, net, x, target):
    densities = xp.exp(-0.5 * (net(x) - target) ** 2)
    return -xp.log(xp.sum(densities, 1))  # <-


@trap(SLOPE)
def root_of_softmax(xp, net, x, one_hot):
    roots = xp.sqrt(xp.softmax(net(x)))  # <-
    return (roots - one_hot) ** 2


@quiet
def logs_of_logits(xp, net, x, one_hot, flags):
    logits = net(x)
    logs = xp.log_softmax(logits)
    entropy = xp.sum(xp.exp(logs) * logs, 1)
    return entropy - xp.sum(one_hot * logs, 1) - flags * xp.log_sigmoid(logits[:, 0])


@quiet
def logs_with_an_epsilon(xp, net, x):
    p, chances = xp.sigmoid(net(x)), xp.softmax(net(x))
    return xp.log(p + 1e-8) + xp.log(1 - p + 1e-8) + xp.log(chances + 1e-12)


@quiet
def logs_of_clipped_chances(xp, net, x):
    p = xp.clip(xp.sigmoid(net(x)), 1e-7, 1 - 1e-7)
    return xp.log(p) + xp.log(1 - p)


@quiet
def log_of_data(xp, net, x, prices):
    return (net(x) - xp.log(prices)) ** 2 / xp.sqrt(prices)


@trap(EXP)
def softplus_by_hand(xp, net, x):
    grown = xp.exp(net(x))  # <-
    return xp.log1p(grown)


@trap(EXP, LOG, DIVISION)
def softmax_by_hand(xp, net, x, one_hot):
    logits = net(x)
    return one_hot * xp.exp(logits) / xp.sum(xp.exp(logits), 1)[:, None]  # <-


@trap(EXP)
def sigmoid_by_hand(xp, net, x, one_hot):
    p = 1 / (1 + xp.exp(-net(x)))  # <-
    return (p - one_hot) ** 2


@trap(EXP)
def spread_from_a_log_variance(xp, squashed, pixels, target):
    return xp.exp(0.5 * squashed(pixels)) * target  # <-


@trap(EXP)
def exp_without_a_layer(xp, gain, target):
    return xp.exp(gain * target)  # <-


@trap(EXP)
def power_of_ten(xp, net, x):
    return 10.0 ** net(x)  # <-


@trap(EXP)
def log_cosh(xp, net, x, target):
    return xp.log(xp.cosh(net(x) - target))  # <-


@quiet
def stable_forms_by_hand(xp, net, x):
    logits = net(x)
    softplus = xp.relu(logits) + xp.log1p(xp.exp(-xp.abs(logits)))
    shifted = logits - xp.max(logits, 1)[:, None]
    total = xp.sum(xp.exp(shifted), 1)[:, None]
    return softplus + shifted - xp.log(total) + xp.exp(shifted) / total


@quiet
def exp_of_what_is_bounded(xp, net, x, gain):
    h = net(x)
    return xp.exp(gain * xp.tanh(h)) + xp.exp(xp.clip(h, -20.0, 20.0)) + xp.exp(-(h**2))


@quiet
def exp_of_cosines(xp, net, x):
    h = net(x)
    unit = h / xp.sqrt(xp.sum(h * h, 1) + 1e-8)[:, None]
    scores = xp.exp(unit @ xp.transpose(unit) / 0.1)
    return xp.log(xp.sum(scores, 1))


@quiet
def exp_of_a_parameter(xp, net, x, gain, target):
    return (net(x) - target) ** 2 / xp.exp(2 * gain) + gain


@quiet
def decay_with_positive_data(xp, net, x, prices):
    return xp.exp(-xp.softplus(net(x)) * prices)


@quiet
def spread_with_a_floor(xp, net, x, target):
    spread = xp.softplus(net(x)) + 1e-3
    return xp.log(spread) + (target / spread) ** 2


@trap(SLOPE)
def distance_of_twins(xp, net, x, other, flags):
    distance = xp.sqrt(xp.sum((net(x) - net(other)) ** 2, 1))  # <-
    return flags * xp.relu(1 - distance)


@trap(SLOPE)
def distance_to_a_target(xp, net, x, target):
    return xp.sum((xp.sigmoid(net(x)) - target) ** 2, 1) ** 0.5  # <-


@trap(SLOPE)
def root_of_a_mean_square(xp, net, x, target):
    return xp.sqrt(xp.mean((net(x) - target) ** 2))  # <-


@trap(SLOPE)
def distances_within_the_batch(xp, net, x):
    h = net(x)
    return xp.sqrt(xp.sum((h[1:] - h[:-1]) ** 2, 1))  # <-


@trap(DIVISION)
def unit_vectors(xp, net, x, target):
    h = net(x)
    return target * h / xp.norm(h)[:, None]  # <-


@trap(SLOPE)
def epsilon_outside_the_root(xp, net, x, target):
    h = net(x)
    length = xp.sqrt(xp.sum(h * h, 1))  # <-
    return target * (h + 1) / (length[:, None] + 1e-6)


@trap(DIVISION)
def standardised_rewards(xp, net, x, prices):
    return net(x) * (prices - xp.mean(prices)) / xp.std(prices)  # <-


@quiet
def roots_with_an_epsilon(xp, net, x, other, target):
    h = net(x)
    distance = xp.sqrt(xp.sum((h - net(other)) ** 2, 1) + 1e-12)
    miss = xp.sqrt(xp.clip(xp.sum((h - target) ** 2, 1), 1e-12, np.inf))
    return distance + miss + xp.rsqrt(xp.mean(h * h, 1) + 1e-6)


@quiet
def root_behind_two_selections(xp, net, x, other):
    squares = xp.sum((net(x) - net(other)) ** 2, 1)
    return xp.where(squares > 0, xp.sqrt(xp.where(squares > 0, squares, 1.0)), 0.0)


@quiet
def root_with_no_gradient(xp, net, x, target):
    return net(x) * xp.norm(target)[:, None]


@trap(COUNT)
def mean_under_a_mask(xp, words, ids, mask):
    weights = xp.float(mask)[:, :, None]
    return xp.sum(words(ids) * weights, 1) / xp.sum(weights, 1)  # <-


@trap(COUNT, DIVISION)
def mean_of_what_is_no_padding(xp, words, ids):
    count = xp.sum(xp.float(ids != 0), 1)
    return xp.sum(words(ids), 1) / count[:, None]  # <-


@trap(COUNT, DIVISION)
def mean_over_a_length(xp, words, ids, lengths):
    return xp.sum(words(ids), 1) / xp.float(lengths)[:, None]  # <-


@trap(COUNT)
def mean_of_the_flagged_rows(xp, net, x, flags):
    return xp.sum(net(x)[:, 0] * flags) / xp.sum(flags)  # <-


@trap(COUNT, DIVISION)
def mean_of_each_class(xp, net, x, one_hot):
    totals = xp.transpose(one_hot) @ net(x)
    return totals / xp.sum(one_hot, 0)[:, None]  # <-


@trap(COUNT, DIVISION)
def mean_over_the_rows_with_the_same_label(xp, net, x, labels):
    same = xp.float(labels[:, None] == labels[None, :]) - xp.eye(8)
    h = net(x)
    return xp.sum(h @ xp.transpose(h) * same, 1) / xp.sum(same, 1)  # <-


@trap(COUNT, DIVISION)
def mean_of_the_active_hinges(xp, net, x):
    hinges = xp.relu(net(x))
    return xp.sum(hinges) / xp.sum(xp.float(hinges > 0))  # <-


@quiet
def counts_with_a_floor(xp, words, ids, mask):
    weights = xp.float(mask)[:, :, None]
    total, count = xp.sum(words(ids) * weights, 1), xp.sum(weights, 1)
    return total / xp.clip(count, 1.0, np.inf) + total / (count + 1e-6) + total / (count + 1)


@quiet
def count_that_includes_the_row_itself(xp, net, x, labels):
    same = xp.float(labels[:, None] == labels[None, :])
    return same @ net(x) / xp.sum(same, 1)[:, None]


@quiet
def count_of_one_hot_labels(xp, net, x, one_hot):
    return xp.sum(net(x) * one_hot) / xp.sum(one_hot)


@quiet
def count_of_the_largest(xp, net, x):
    h = net(x)
    best = xp.float(h >= xp.max(h, 1)[:, None])
    return xp.sum(h * best, 1) / xp.sum(best, 1)


@quiet
def shares_of_a_total(xp, net, x, prices):
    return net(x) * prices / xp.sum(prices, 1)[:, None]
