"""Each cause of a spike is named for its whole kind, and not for what only looks like it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nanhunt
from helpers import bisect
from schema_checks import assert_valid

ONSET = 60
ROWS = [3, 10]

pytestmark = pytest.mark.filterwarnings("ignore:.*is a spike")


@pytest.fixture
def explain(tmp_path):
    """Trains, and gives the finding on the first spike."""
    torch.manual_seed(0)

    def run(optimizer, loss_of, batch_of, onset=ONSET, steps=8, clip=None, **options):
        @nanhunt.watch(path=tmp_path, spikes=True, **options)
        def train_step(*batch):
            optimizer.zero_grad()
            loss = loss_of(*batch)
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip, foreach=True)
            optimizer.step()
            return loss

        for step in range(onset + steps):
            train_step(*batch_of(step - onset))
            if any(tmp_path.glob("*.h5")):
                break
        report = bisect(tmp_path)
        assert_valid(report, "report", "bisect")
        (finding,) = report["findings"]
        assert finding["step"] >= onset
        return finding

    return run


def assert_rows(finding, verified=True):
    assert (finding["cause"], finding["samples"]) == ("outlier-rows", ROWS)
    assert finding["samples_verified"] is verified


def sequences(step):
    """Rows of 4 to 8 positions, of which the outliers have 5."""
    x, lengths = torch.randn(16, 8, 3), torch.randint(4, 9, (16,))
    y = x.sum(-1) + 0.1 * torch.randn(16, 8)
    if step == 0:
        y[ROWS] += 3
        lengths[ROWS] = 5
    mask = torch.arange(8) < lengths[:, None]
    return x, y + 20 * ~mask * torch.rand(16, 1), mask


REDUCTIONS = {
    "masked mean": lambda errors, mask: (errors * mask).sum() / mask.sum(),
    "sum": lambda errors, mask: torch.where(mask, errors, 0).sum(),
    "mean of rows": lambda errors, mask: ((errors * mask).sum(1) / mask.sum(1)).mean(),
    "rows first": lambda errors, mask: (errors * mask).mean(0).sum(),
    "transposed": lambda errors, mask: (errors * mask).T.reshape(-1).mean(),
    "dot": lambda errors, mask: errors.flatten() @ mask.flatten().float() / 100,
    "root": lambda errors, mask: (errors * mask).mean().sqrt(),
    "two terms": lambda errors, mask: errors[:, 0].mean() + 1e-6 * errors.sum() - 5,
    "loop": lambda errors, mask: sum((errors * mask)[:, at].mean() for at in range(8)),
    "selected": lambda errors, mask: errors[mask].mean(),
}


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_rows_are_found_behind_any_reduction(reduction, explain):
    weight = nn.Parameter(torch.ones(3))
    finding = explain(
        torch.optim.SGD([weight], 1e-4),
        lambda x, y, mask: REDUCTIONS[reduction]((x @ weight - y).square(), mask),
        sequences,
    )
    # Other rows would have another number of positions.
    assert_rows(finding, None if reduction == "selected" else True)


def test_rows_of_the_second_of_two_accumulated_batches(tmp_path):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], 1e-4)

    @nanhunt.watch(path=tmp_path, spikes=True)
    def train_step(batches):
        optimizer.zero_grad()
        for x, y in batches:
            (F.mse_loss(x @ weight, y) / 2).backward()
        optimizer.step()

    x = torch.randn(2 * (ONSET + 1) * 8, 3)
    y = x.sum(1) + 0.1 * torch.randn(len(x))
    ids = [len(x) - 6, len(x) - 3]
    y[ids] += 5
    loader = iter(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8))
    for batches in zip(loader, loader, strict=True):
        train_step(batches)
    (finding,) = bisect(tmp_path)["findings"]
    assert (finding["samples"], finding["samples_verified"]) == ([8 + 2, 8 + 5], True)
    assert finding["sample_ids"] == ids


def test_rows_of_a_time_major_batch(explain):
    weight = nn.Parameter(torch.ones(3))

    def batch_of(step):
        x = torch.randn(7, 16, 3)
        y = x.sum(-1).cumsum(0) + 0.1 * torch.randn(7, 16)
        y[:, ROWS] += 3 * (step == 0)
        return x, y

    optimizer = torch.optim.SGD([weight], 1e-3)
    assert_rows(explain(optimizer, lambda x, y: F.mse_loss((x @ weight).cumsum(0), y), batch_of))


def test_a_broken_column_is_no_row(explain):
    weight = nn.Parameter(torch.ones(8))

    def batch_of(step):
        x = torch.randn(16, 8)
        y = x + 0.1 * torch.randn(16, 8)
        y[:, 2] += 5 * (step == 0)
        return x, y

    optimizer = torch.optim.SGD([weight], 1e-3)
    finding = explain(optimizer, lambda x, y: F.mse_loss(x * weight, y), batch_of)
    assert (finding["cause"], finding["samples"]) == ("unknown", None)


def clusters():
    labels = torch.randint(4, (32,))
    return 3 * F.one_hot(labels, 6) + 0.5 * torch.randn(32, 6), labels


def test_rows_that_spoil_the_others_through_batch_norm(explain):
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))

    def batch_of(step):
        x, labels = clusters()
        x[ROWS] *= 255 if step == 0 else 1
        return x, labels

    finding = explain(
        torch.optim.Adam(model.parameters(), 0.02),
        lambda x, labels: F.cross_entropy(model(x), labels, label_smoothing=0.1),
        batch_of,
    )
    assert_rows(finding)
    assert finding["origin"]["kind"] == "input"


@pytest.mark.parametrize("clip", [None, 1.0])
def test_rows_that_make_the_gradient_but_not_the_loss(clip, explain):
    weight = nn.Parameter(torch.tensor([1.0, 0.0]))

    def batch_of(step):
        x = torch.randn(32, 2)
        y = x[:, 0] + 0.3 * torch.randn(32)
        if step == 0:
            x[ROWS, 1], y[ROWS] = 1000.0, x[ROWS, 0] + 0.3
        return x, y

    optimizer = torch.optim.SGD([weight], 1e-6)
    finding = explain(optimizer, lambda x, y: F.mse_loss(x @ weight, y), batch_of, clip=clip)
    assert finding["spike"]["measure"] == "gradient_norm"
    assert_rows(finding)


class Sensors(nn.Module):
    """A regressor with a second bank of inputs, which reads 0 unless `connected`."""

    def __init__(self):
        super().__init__()
        self.basic, self.extra = nn.Linear(4, 1), nn.Linear(128, 1, bias=False)
        nn.init.ones_(self.basic.weight)
        nn.init.zeros_(self.basic.bias)
        nn.init.zeros_(self.extra.weight)

    def loss(self, basic, extra, y):
        return F.mse_loss(self.basic(basic) + self.extra(extra), y)

    @staticmethod
    def batch(connected):
        basic = torch.randn(64, 4)
        y = basic.sum(1, keepdim=True) + 0.1 * torch.randn(64, 1)
        return basic, torch.randn(64, 128) * connected, y


ADAPTIVE = {
    "AdamW, fused": (lambda p: torch.optim.AdamW(p, 0.02, fused=True), "exp_avg_sq"),
    "Adam, foreach": (lambda p: torch.optim.Adam(p, 0.02, foreach=True), "exp_avg_sq"),
    "AMSGrad": (lambda p: torch.optim.Adam(p, 0.02, amsgrad=True), "exp_avg_sq"),
    "Adam, short memory": (lambda p: torch.optim.Adam(p, 0.03, (0.9, 0.95)), "exp_avg_sq"),
    "NAdam": (lambda p: torch.optim.NAdam(p, 0.02), "exp_avg_sq"),
    "RMSprop": (lambda p: torch.optim.RMSprop(p, 0.002), "square_avg"),
    "RMSprop, momentum": (lambda p: torch.optim.RMSprop(p, 0.002, momentum=0.5), "square_avg"),
    "Adagrad": (lambda p: torch.optim.Adagrad(p, 0.02), "sum"),
}


@pytest.mark.parametrize("name", ADAPTIVE)
def test_stale_moment_of_any_optimizer(name, explain):
    model, (make, state) = Sensors(), ADAPTIVE[name]
    finding = explain(make(model.parameters()), model.loss, lambda step: model.batch(step >= 0))
    assert (finding["cause"], finding["confirmed"]) == ("stale-second-moment", True)
    assert finding["origin"]["name"] == f"extra.weight.{state}"
    assert finding["origin"]["step"] == ONSET
    assert finding["fix"]["verified"] is None


def test_stale_moment_before_its_update_has_done_the_harm(explain):
    model = Sensors()
    finding = explain(
        torch.optim.Adam(model.parameters(), 0.02),
        model.loss,
        lambda step: model.batch(10 * (step >= 0)),
    )
    assert (finding["cause"], finding["step"]) == ("stale-second-moment", ONSET)
    assert "with that update clipped" in finding["notes"][0]


@pytest.mark.parametrize("name", ["Adam, foreach", "RMSprop"])
@pytest.mark.parametrize("change", ["offset", "slight offset", "scale", "overwritten"])
def test_a_lagging_moment_alone_is_no_cause(name, change, explain):
    model = Sensors()

    def batch_of(step):
        basic, extra, y = model.batch(False)
        if step == 0 and change == "overwritten":
            model.basic.weight.data *= 1.1
        offset = {"offset": 0.3, "slight offset": 0.15}.get(change, 0) * (step >= 0)
        return basic * (3 if change == "scale" and step >= 0 else 1), extra, y + offset

    optimizer = ADAPTIVE[name][0](model.parameters())
    optimizer.param_groups[0]["lr"] /= 4
    finding = explain(optimizer, model.loss, batch_of, steps=40)
    assert (finding["cause"], finding["confirmed"]) == ("unknown", None)
    assert finding["details"]["moved_gradients"][0].startswith("basic.")
    assert ("basic.weight" in finding["details"].get("moved_parameters", ())) == (
        change == "overwritten"
    )


@pytest.mark.parametrize(
    ("make", "factor"),
    [
        (torch.optim.SGD, 200),
        (torch.optim.Adam, 200),
        (torch.optim.RMSprop, 30),
        (torch.optim.SGD, -1),
    ],
)
def test_jump_of_the_rate(make, factor, explain):
    model = Sensors()
    optimizer = make(model.parameters(), 0.006)

    def batch_of(step):
        optimizer.param_groups[0]["lr"] *= factor if step == 0 else 1
        return model.batch(False)

    finding = explain(optimizer, model.loss, batch_of, steps=20)
    assert finding["cause"] == "learning-rate-jump"
    origin = finding["origin"]
    assert (origin["name"], origin["step"]) == ("learning_rate", ONSET)
    assert origin["value"] == pytest.approx(0.006 * factor)


def test_jump_in_a_later_parameter_group(explain):
    model = Sensors()
    groups = [{"params": part.parameters()} for part in (model.extra, model.basic)]
    optimizer = torch.optim.SGD(groups, 0.01)

    def batch_of(step):
        optimizer.param_groups[1]["lr"] *= 300 if step == 0 else 1
        return model.batch(False)

    finding = explain(optimizer, model.loss, batch_of)
    assert (finding["cause"], finding["origin"]["value"]) == ("learning-rate-jump", 3)
    assert finding["origin"]["label"].endswith("in parameter group 1")


ATTENTIONS = {
    "fused": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1),
    "masked": lambda q, k, v: (q @ k.mT + torch.full((6, 6), -1e9).triu(1)).softmax(-1) @ v,
    "logsumexp": lambda q, k, v: ((s := q @ k.mT) - s.logsumexp(-1, keepdim=True)).exp() @ v,
    "one head of four": lambda q, k, v: (
        (q * torch.eye(4)[0].view(4, 1, 1) @ k.mT).softmax(-1) @ v
    )[:, :1],
    "keys first": lambda q, k, v: (v.mT @ (k @ q.mT).softmax(-2)).mT,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_growth_of_any_attention(name, explain, monkeypatch):
    model = nn.ModuleDict({part: nn.Linear(8, 8, bias=False) for part in ("query", "key")})
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95))
    largest = []

    def batch_of(step):
        optimizer.param_groups[0]["lr"] = ((step + 40) / 50) ** 2
        x = torch.randn(16, 1, 6, 8)
        largest.append((model.query(x) @ model.key(x).mT).abs().max().item())
        return x, x + 0.3 * torch.randn_like(x)

    def loss_of(x, y):
        return F.mse_loss(ATTENTIONS[name](model.query(x), model.key(x), x), y)

    monkeypatch.setenv("NANHUNT_BLOCK_ELEMENTS", "100")
    finding = explain(optimizer, loss_of, batch_of, onset=30, steps=100)
    assert (finding["cause"], finding["confirmed"]) == ("attention-logit-growth", None)
    assert finding["details"]["largest_score"] == pytest.approx(largest[-1], rel=1e-3)
    assert finding["origin"]["name"].endswith(("query.weight", "key.weight"))


def test_a_restart_long_before_is_not_blamed(explain):
    model = Sensors()
    optimizer = torch.optim.SGD(model.parameters(), 0.001)

    def batch_of(step):
        optimizer.param_groups[0]["lr"] *= 30 if step == -25 else 1
        basic, extra, y = model.batch(False)
        return basic, extra, y + (step >= 0)

    assert explain(optimizer, model.loss, batch_of)["cause"] == "unknown"


def test_rows_are_found_without_the_moments_that_a_large_trace_omits(explain):
    weight = nn.Parameter(torch.zeros(4, 20_000))

    def batch_of(step):
        y = torch.randn(16)
        y[ROWS] += 30 * (step == 0)
        return torch.randn(16, 4), y

    finding = explain(
        torch.optim.Adam([weight], 1e-4),
        lambda x, y: F.mse_loss(x @ weight.mean(1), y),
        batch_of,
        max_trace_bytes=700_000,
    )
    assert_rows(finding)
    assert "stale-second-moment" in finding["limits"][0]


def test_a_step_that_was_not_repeated_is_not_explained(explain, tmp_path):
    weight = nn.Parameter(torch.ones(3))

    def loss_of(x, y, mask):
        # The run log stands for anything outside the program's reach that a step depends on.
        is_again = any('"spike"' in log.read_text() for log in tmp_path.glob("*.jsonl"))
        return ((x @ weight - y).square() * mask).mean() + is_again

    finding = explain(torch.optim.SGD([weight], 1e-4), loss_of, sequences)
    assert (finding["cause"], finding["samples"]) == ("unknown", None)
    assert "did not repeat" in finding["limits"][0]
