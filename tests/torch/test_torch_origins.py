"""The origin is where the value first went wrong, and no change at the birth is called its fix."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers import T5Config, T5ForConditionalGeneration

import nanhunt
from helpers import bisect, first_finding, marked_line


@pytest.fixture
def found(path):
    def first_finding_of(loss_of, **batch):
        weight = torch.nn.Parameter(torch.ones(()))
        try:
            with nanhunt.record(path, framework="pytorch") as trace:
                for name, tensor in batch.items():
                    trace.input(name, tensor)
                loss_of(weight, **batch).sum().backward()
        except (RuntimeError, IndexError, ValueError):
            pass
        return first_finding(path)

    return first_finding_of


def origin_of(finding):
    origin = finding["origin"]
    return origin["kind"], origin["name"], origin["confirmed"]


def assert_no_cure(finding):
    assert finding["fix"]["verified"] is None
    assert finding["fix"]["patch"] is None


def train(model, optimizer, loss_of, folder, schedule=None):
    @nanhunt.watch(path=folder)
    def step():
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()
        if schedule is not None:
            schedule.step()

    with pytest.raises(nanhunt.NonFiniteError):
        for _ in range(400):
            step()
    return first_finding(folder)


def test_counter_that_wraps(path):
    counter = torch.nn.Module()
    counter.register_buffer("seen", torch.tensor(2**31 - 10, dtype=torch.int32))
    counter.scale = torch.nn.Parameter(torch.ones(3))

    def forward(x):
        counter.seen += 256  # wraps
        return (x * counter.scale / counter.seen).sqrt()

    counter.forward = forward
    with nanhunt.record(path):
        counter(torch.ones(2, 3)).sum().backward()
    finding = first_finding(path)
    assert origin_of(finding) == ("integer-overflow", "seen", True)
    assert finding["origin"]["location"]["line"] == marked_line("wraps")
    assert_no_cure(finding)
    assert finding["stopgap"]["verified"] is True


def test_index_that_a_cast_rounds_up(found):
    def loss(weight, steps):
        rounded = steps.to(torch.bfloat16)  # rounds
        return weight * torch.linspace(0, 1, 1000)[rounded.long()]

    finding = found(loss, steps=torch.tensor([3, 999]))
    assert (finding["cause"], finding["origin"]["kind"]) == ("index-out-of-range", "rounding")
    assert finding["fix"]["location"]["line"] == marked_line("rounds")
    assert "ubtract" not in finding["fix"]["summary"] + finding["advice"]


def test_added_token_is_not_taken_for_counting_from_one(found):
    table = torch.nn.Embedding(8, 2)
    finding = found(lambda weight, ids: table(ids), ids=torch.tensor([[1, 2, 8], [3, 4, 5]]))
    assert origin_of(finding) == ("input", "ids", True)
    assert "enlarge the table" in finding["fix"]["summary"]
    assert_no_cure(finding)


def test_label_of_two(found):
    finding = found(
        lambda w, labels: w * (1 - labels) ** 0.2, labels=torch.tensor([0.0, 2, 0, 0.5])
    )
    assert origin_of(finding) == ("input", "labels", True)
    assert finding["origin"]["value"] == 2
    assert_no_cure(finding)


def test_every_label_ignored(found):
    finding = found(
        lambda weight, x, labels: F.cross_entropy(x * weight, labels),
        x=torch.randn(4, 3),
        labels=torch.full((4,), -100),
    )
    assert (finding["cause"], finding["origin"]["name"]) == ("empty-reduction", "labels")
    assert_no_cure(finding)


def test_infinite_reward_is_no_mask(found):
    rewards = torch.tensor([1.0, -math.inf, 2.0])
    finding = found(lambda weight, rewards: (weight - rewards).square(), rewards=rewards)
    assert finding["cause"] == "nonfinite-input"
    assert_no_cure(finding)


def test_infinite_reward_from_python_is_no_mask(found):
    finding = found(
        lambda weight, x: weight * torch.tensor([1.0, 0.0, -math.inf]).std(), x=torch.ones(3)
    )
    assert finding["cause"] == "nonfinite-input"


def test_variance_that_cancels(found):
    def loss(weight, x):
        variance = (x * x).mean(0) - x.mean(0) ** 2  # cancels
        return weight * (variance + 1e-5).sqrt()

    finding = found(loss, x=torch.randn(32, 16) + 5000)
    assert (finding["origin"]["kind"], finding["origin"]["confirmed"]) == ("op", True)
    assert finding["fix"]["location"]["line"] == marked_line("cancels")
    assert_no_cure(finding)


def test_observation_outside_the_support(found):
    def loss(weight, x):
        return -torch.distributions.Uniform(0, 2 * weight, validate_args=False).log_prob(x)

    finding = found(loss, x=torch.tensor([0.5, 7.0, 1.0, 1.5]))
    assert (finding["cause"], finding["origin"]["name"]) == ("value-out-of-range", "x")
    assert_no_cure(finding)


@pytest.mark.parametrize(
    "draw",
    [
        lambda scale: torch.normal(torch.zeros(4), scale),
        lambda scale: torch.distributions.Normal(0, scale, validate_args=True).rsample(),
        torch.poisson,
    ],
    ids=["normal", "distribution", "poisson"],
)
def test_negative_scale_is_refused(draw, found):
    finding = found(lambda w, scale: w * draw(scale), scale=torch.tensor([1.0, -0.5, 1.0, 2.0]))
    assert (finding["cause"], finding["origin"]["name"]) == ("value-out-of-range", "scale")


def test_log_of_a_solution_is_not_the_matrix_fault(found):
    def loss(weight, b):
        return torch.linalg.solve(2 * weight * torch.eye(2), b).log()

    assert found(loss, b=torch.tensor([1.0, -1.0]))["cause"] == "log-of-nonpositive"


def test_one_hot_labels_are_no_mask(found):
    finding = found(
        lambda weight, x, labels: -labels * (x * weight).softmax(1).log(),
        x=torch.tensor([[1.0, 2.0], [0.0, 120.0]]),
        labels=torch.tensor([[1.0, 0.0], [0.0, 1.0]]),
    )
    assert (finding["cause"], finding["origin"]) == ("log-of-nonpositive", None)
    assert "log_softmax" in finding["fix"]["summary"]


@pytest.mark.parametrize(
    "drop", [lambda rows: rows[:1], lambda rows: rows * torch.tensor([[1.0], [0.0]])]
)
def test_masked_row_that_is_dropped_is_still_the_softmax(drop, found):
    def loss(weight, x):
        return drop((x * weight + torch.where(x > 0, 0, -math.inf)).softmax(1) * x)

    assert found(loss, x=torch.tensor([[1.0, 2.0], [0.0, 0.0]]))["cause"] == "fully-masked-softmax"


def test_absurd_loss_is_no_fix(found):
    finding = found(lambda weight, x: weight / (x[:, 0] - x[:, 1]), x=torch.ones(2, 2))
    assert (finding["cause"], finding["stopgap"]["verified"]) == ("divide-by-zero", True)
    assert_no_cure(finding)


def test_two_overflows_in_one_row_are_two_findings(found, path):
    def loss(weight, x):
        first = (x[:, 0] * weight).exp()  # first overflow
        second = (x[:, 1] * weight).exp()  # second overflow
        return first + second

    found(loss, x=torch.tensor([[1.0, 1.0], [95.0, 99.0]]))
    lines = [finding["location"]["line"] for finding in bisect(path)["findings"]]
    assert lines == [marked_line("first overflow"), marked_line("second overflow")]


def test_test_for_finiteness_takes_no_proof_away(found):
    def loss(weight, x):
        terms = (x * weight).log()
        if not torch.isfinite(terms.sum()):
            print("the loss is not finite")
        return terms * 2

    finding = found(loss, x=torch.tensor([1.0, 0.0]))
    assert (finding["confirmed"], finding["fix"]["verified"]) == (True, True)


def test_custom_op_that_comes_first_is_not_the_data(found):
    @torch.library.custom_op("origins::spoil", mutates_args=())
    def spoil(x: torch.Tensor) -> torch.Tensor:
        return x * math.nan

    finding = found(lambda weight, x: spoil(x) * weight, x=torch.ones(3))
    assert (finding["cause"], finding["op"]["name"]) == ("unknown", "origins.spoil")


def test_negative_rate_is_that_of_the_step(tmp_path):
    model, x = torch.nn.Linear(4, 1), 3 * torch.randn(16, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)
    finding = train(model, optimizer, lambda: model(x).square().mean(), tmp_path, schedule)
    origin = finding["origin"]
    assert (origin["kind"], origin["name"], origin["step"]) == ("setting", "learning_rate", 11)
    assert origin["value"] == pytest.approx(0.01 * (1 - finding["step"] / 10))
    assert "Lower" not in finding["fix"]["summary"] + finding["advice"]


def test_adam_on_half_weights_is_not_told_to_lower_its_rate(tmp_path):
    model, x = torch.nn.Linear(8, 1).half(), (0.01 * torch.randn(16, 8)).half()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    finding = train(model, optimizer, lambda: 0.1 * model(x).float().square().mean(), tmp_path)
    assert finding["cause"] == "low-precision-underflow"
    assert "float32" in finding["fix"]["summary"]


def test_library_model_in_half_precision_gets_no_fix_for_single_ops(found):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = T5Config(vocab_size=20, decoder_start_token_id=0, attn_implementation="eager", **sizes)
    model = T5ForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        parameter.data *= 1000 if "SelfAttention.q" in name or "SelfAttention.k" in name else 1
    half, ids = model.half().eval(), torch.arange(1, 13).view(2, 6)
    finding = found(lambda weight, ids: half(input_ids=ids, labels=ids).loss, ids=ids)
    assert finding["cause"] == "low-precision-overflow"
    assert any("modeling_t5.py" in frame["file"] for frame in finding["stack"])
    assert "aten." not in finding["fix"]["summary"]
