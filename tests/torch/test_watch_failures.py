"""What `watch` catches in PyTorch, and in which step."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import nanhunt
from helpers import bisect, by_name, first_finding, marked_line, read_graph, read_summary
from nanhunt.torch import internals
from watch_helpers import loss_of, make_batches, make_model, steps_in

pytestmark = pytest.mark.filterwarnings("error:nanhunt")


def catch(step, batches, folder, **options):
    watched = nanhunt.watch(step, path=folder, **options)
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        for batch in batches:
            watched(*batch)
        watched.check()
    assert caught.value.report["verdict"] == "found", str(caught.value)
    return caught.value


def finding_of(error, *fields):
    return tuple(error.report["findings"][0][field] for field in fields)


def plain_step(model, optimizer):
    def step(x, weight):
        optimizer.zero_grad()
        loss = loss_of(model, x, weight)
        loss.backward()
        optimizer.step()
        return loss

    return step


def test_gradient_beside_a_finite_loss(tmp_path):
    model = make_model(dropout=0.3)
    step = plain_step(model, optim.AdamW(model.parameters()))
    error = catch(step, make_batches(12, bad=[7]), tmp_path, first_step=100)
    assert finding_of(error, "step", "phase", "samples") == (107, "backward", [2])
    assert (error.step, error.trace) == (107, tmp_path / "step-000107.h5")
    assert "singular-gradient" in str(error)
    graph = read_graph(error.trace)
    assert [entry["step"] for entry in graph["history"]] == list(range(100, 107))
    assert all(entry["learning_rate"] == 1e-3 and entry["loss"] > 0 for entry in graph["history"])
    assert by_name(graph["inputs"])["weight"]["role"] == "batch"


def test_optimizer_state_that_the_loss_never_shows(tmp_path):
    model = nn.Linear(4, 1)
    optimizer = optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    batches = [(torch.full((2, 4), 1e25 if number == 5 else 1.0),) for number in range(9)]
    error = catch(step, batches, tmp_path)
    assert finding_of(error, "step", "phase") == (5, "optimizer")
    assert read_summary(error.trace)["symptom"]["name"] == "new.weight.exp_avg_sq"


def test_buffer_that_the_loss_never_shows(tmp_path):
    model = make_model()
    model.register_buffer("spread", torch.ones(4))
    train = plain_step(model, optim.SGD(model.parameters(), lr=0.1))

    def step(x, weight):
        model.spread = model.spread * 0.9 + weight.min().log()  # buffer
        return train(x, torch.ones(6, 1))

    error = catch(step, make_batches(9, bad=[4]), tmp_path)
    assert error.step == 4
    assert finding_of(error, "location")[0]["line"] == marked_line("buffer")


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        (lambda y, n: F.cross_entropy(y, n.expand(6) * 3), IndexError, "label-out-of-range"),
        (lambda y, n: F.embedding(n.expand(6) * 6, y).sum(), IndexError, "index-out-of-range"),
        (lambda y, n: torch.inverse(y[:3] * (1 - n)).sum(), RuntimeError, "singular-matrix"),
    ],
)
def test_framework_error_that_ends_the_program(fault, kind, cause, tmp_path, capsys, end_program):
    model = make_model()

    @nanhunt.watch(path=tmp_path)
    def step(x, number):
        fault(model(x), number).backward()

    with pytest.raises(kind) as caught:
        for number, (x, _) in enumerate(make_batches(6)):
            step(x, torch.tensor(int(number == 4)))
    assert not isinstance(caught.value, nanhunt.NonFiniteError)
    assert end_program()
    assert (first_finding(tmp_path)["step"], first_finding(tmp_path)["cause"]) == (4, cause)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("message", ["the queue is empty", "the queue has no finite length"])
def test_the_programs_own_error_is_left_alone(message, tmp_path, end_program):
    calls = []

    @nanhunt.watch(path=tmp_path)
    def step(x):
        calls.append(x)
        raise RuntimeError(message)

    with pytest.raises(RuntimeError, match="queue"):
        step(torch.ones(1))
    assert (end_program(), len(calls), steps_in(tmp_path)) == (False, 1, [])


def test_accumulation_clipping_and_a_scheduler(tmp_path):
    model = make_model(dropout=0.3)
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    count = 0

    def step(x, weight):
        nonlocal count
        loss_of(model, x, weight).backward()
        count += 1
        if count % 4 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    def batches():
        for number, batch in enumerate(make_batches(16, bad=[9])):
            yield batch
            if number % 4 == 3:
                scheduler.step()

    error = catch(step, batches(), tmp_path)
    assert finding_of(error, "step", "samples") == (9, [2])
    # An old release notes what it lacks, once any test of this process has compiled code.
    is_old = internals.names.release < (2, 10)
    assert read_summary(error.trace)["notes"] == (internals.names.notes() if is_old else [])


def test_closure(tmp_path):
    model = make_model()
    optimizer = optim.LBFGS(model.parameters(), lr=0.01, max_iter=2, history_size=3)

    def step(x, weight):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, x, weight)
            loss.backward()
            return loss

        return optimizer.step(closure)

    error = catch(step, make_batches(6, bad=[4]), tmp_path)
    assert error.step == 4


def test_method_with_two_models_and_a_private_generator(tmp_path):
    class Game:
        def __init__(self):
            self.models = {"maker": nn.Linear(4, 4), "critic": make_model()}
            self.optimizers = [optim.Adam(model.parameters()) for model in self.models.values()]
            self.noise = torch.Generator().manual_seed(3)

        @nanhunt.watch(path=tmp_path)
        def step(self, x, weight):
            for optimizer, used in zip(self.optimizers, (torch.ones(6, 1), weight), strict=True):
                optimizer.zero_grad()
                made = self.models["maker"](x + torch.randn(6, 4, generator=self.noise))
                loss_of(self.models["critic"], made, used).backward()
                optimizer.step()

    game = Game()
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        for batch in make_batches(9, bad=[6]):
            game.step(*batch)
    assert finding_of(caught.value, "step", "samples") == (6, [2])


def test_validation_between_steps(tmp_path):
    model = make_model(dropout=0.3)

    def batches():
        for batch in make_batches(9, bad=[6]):
            yield batch
            with torch.no_grad():
                model.eval()(torch.randn(5, 4))
            model.train()

    error = catch(plain_step(model, optim.Adam(model.parameters())), batches(), tmp_path)
    assert error.step == 6


def overwrite(model):
    with torch.no_grad():
        model[0].weight[1, 1] = math.nan


def assign(model):
    model[0].weight = nn.Parameter(torch.full((8, 4), math.nan))


def assign_data(model):
    model[0].weight.data = torch.full((8, 4), math.nan)


def write_data(model):
    model[0].weight.data[1, 1] = math.nan


@pytest.mark.parametrize("change", [overwrite, assign, assign_data, write_data])
def test_weight_changed_between_steps(change, tmp_path):
    model = make_model()

    def batches():
        for number, batch in enumerate(make_batches(8)):
            if number == 5:
                change(model)
            yield batch

    error = catch(plain_step(model, optim.Adam(model.parameters())), batches(), tmp_path)
    assert finding_of(error, "step", "cause") == (5, "nonfinite-state")


def test_unfrozen_layer_and_a_new_optimizer(tmp_path):
    model = make_model()
    model[0].requires_grad_(False)
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    def step(x, weight):
        return plain_step(model, optimizer)(x, weight)

    def batches():
        nonlocal optimizer
        for number, (x, weight) in enumerate(make_batches(9)):
            model[0].requires_grad_(number >= 6)
            if number == 3:
                optimizer = optim.Adam(model.parameters(), eps=0)
            yield x * torch.tensor([1.0, 1, 1, 0]), weight

    assert finding_of(catch(step, batches(), tmp_path), "step", "phase") == (6, "optimizer")


def test_update_outside_the_watched_function(tmp_path):
    model = make_model()
    optimizer = optim.Adam(model.parameters())

    def batches():
        for batch in make_batches(8, bad=[5]):
            optimizer.zero_grad()
            yield batch
            optimizer.step()

    error = catch(lambda *batch: loss_of(model, *batch).backward(), batches(), tmp_path)
    assert finding_of(error, "step", "phase") == (5, "backward")


def test_model_that_the_function_cannot_be_seen_to_reach(tmp_path):
    class Hidden:
        __slots__ = ("step",)

    # Another model that is still alive is none of this step's business.
    other = nn.Parameter(torch.tensor(torch.nan))
    other.grad = torch.ones(())
    model, hidden = make_model(), Hidden()
    hidden.step = plain_step(model, optim.Adam(model.parameters()))
    error = catch(lambda *batch: hidden.step(*batch), make_batches(9, bad=[6]), tmp_path)
    assert finding_of(error, "step", "samples") == (6, [2])


def test_loader_workers(tmp_path):
    model = make_model()
    loader = torch.utils.data.DataLoader(make_batches(8, bad=[5]), batch_size=None, num_workers=1)
    error = catch(plain_step(model, optim.Adam(model.parameters())), loader, tmp_path)
    assert finding_of(error, "step", "samples") == (5, [2])


def test_divergence_has_its_history(tmp_path):
    model = nn.Linear(4, 1)
    optimizer = optim.SGD(model.parameters(), lr=30)

    def step(x, weight):
        optimizer.zero_grad()
        F.mse_loss(model(x), weight).backward()
        optimizer.step()

    assert finding_of(catch(step, make_batches(40), tmp_path), "cause") == ("divergence",)


def scaled_step(model, init_scale):
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=init_scale)

    def step(x, weight):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            hidden = model[0](x)
        scaler.scale(loss_of(model[1:], hidden.float(), weight)).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return norm

    return step, scaler


def test_skipped_updates_are_normal(tmp_path):
    step, scaler = scaled_step(make_model(), 2.0**80)
    watched = nanhunt.watch(step, path=tmp_path, keep_every=100)
    for batch in make_batches(70):
        watched(*batch)
    watched.check()
    assert scaler.get_scale() < 2.0**25
    assert steps_in(tmp_path) == [(0, None)]
    assert bisect(tmp_path)["verdict"] == "clean"


def test_loss_scale_that_collapses(tmp_path):
    step, _ = scaled_step(make_model(), 2.0**10)
    error = catch(step, make_batches(60, bad=range(3, 60)), tmp_path)
    assert finding_of(error, "cause", "samples") == ("singular-gradient", [2])
    assert "loss scale collapsed" in str(error)


def test_hand_written_scaler_is_never_run_again(tmp_path):
    model, scale, calls = make_model(), 2.0**126, []

    @nanhunt.watch(path=tmp_path)
    def step(x, weight):
        nonlocal scale
        calls.append(scale)
        model.zero_grad()
        (loss_of(model, x * 1e-3, weight) * scale).backward()
        if all(parameter.grad.isfinite().all() for parameter in model.parameters()):
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 1e-4 * (parameter.grad / scale)
        else:
            scale /= 2

    for batch in make_batches(12):
        step(*batch)
    step.check()
    assert (len(calls), steps_in(tmp_path)) == (12, [])
    assert scale < 2.0**126


@pytest.mark.parametrize("period", [3, 40], ids=["known-count", "many-counts"])
@pytest.mark.parametrize("bad", [None, 25])
def test_a_returned_mask_is_quiet_and_hides_no_infinity(bad, period, tmp_path):
    def masked_log(x, length):
        return x.log().masked_fill(torch.arange(64) >= length, -math.inf)

    steps = [(torch.arange(64.0) + (step != bad), 50 - step % period) for step in range(30)]
    if bad is None:
        watched = nanhunt.watch(masked_log, path=tmp_path)
        for batch in steps:
            watched(*batch)
        watched.check()
        assert steps_in(tmp_path) == []
    else:
        error = catch(masked_log, steps, tmp_path)
        assert finding_of(error, "cause", "step") == ("log-of-nonpositive", bad)


def test_masks_in_state_are_no_failure(tmp_path):
    model = make_model()
    model.register_buffer("mask", torch.tensor([0, -math.inf, 0]))
    model.register_buffer("later_mask", None)

    @nanhunt.watch(path=tmp_path, keep_every=2)
    def step(x, size):
        model.later_mask = torch.full((size, size), -math.inf).triu(1)
        logits = model(x) + model.mask
        logits.softmax(1).square().sum().backward()
        return logits

    for size, (x, _) in enumerate(make_batches(4), start=2):
        step(x, size)
    step.check()
    assert steps_in(tmp_path) == [(0, None), (2, None)]
    assert {bisect(path)["verdict"] for path in tmp_path.glob("*.h5")} == {"clean"}
