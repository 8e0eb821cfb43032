"""What `watch` does about a failure, and that it does no harm."""

import gc
import itertools
import pickle
import random
import resource
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn, optim

import nanhunt
from helpers import bisect, by_name, first_finding, read_graph, read_summary, run_json
from nanhunt.torch import internals
from nanhunt.torch.capture.call_logger import CallLogger
from nanhunt.torch.checks.check import Check
from nanhunt.torch.watch.adapter import TorchAdapter
from watch_helpers import assert_identical, loss_of, make_batches, make_model, state_of, steps_in


class Training:
    def __init__(self, folder=None, loss=loss_of, **options):
        random.seed(0)
        np.random.seed(0)
        self.model = make_model(dropout=0.3)
        self.optimizer = optim.AdamW(self.model.parameters())
        self.scheduler = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.loss = loss
        self.calls = []
        if folder is not None:
            self.step = nanhunt.watch(self.step, path=folder, **{"diagnosis_seconds": 0, **options})

    def step(self, x, weight):
        self.calls.append(nanhunt.replaying())
        self.optimizer.zero_grad()
        loss = self.loss(self.model, x.mul_(random.random() + np.random.rand()), weight)
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return loss

    def run(self, count, bad=()):
        for batch in make_batches(count, bad):
            self.step(*batch)
        return self.state()

    def state(self):
        generators = [random.getstate(), np.random.get_state()[1].tolist()]
        return [state_of(self.model, self.optimizer, self.scheduler), generators]


def product_loss(model, x, weight):
    return model(x).cumprod(1).prod(0).sum()


@pytest.mark.parametrize("loss", [loss_of, product_loss])
@pytest.mark.parametrize("options", [{}, {"keep_every": 3}, {"on_failure": "skip"}])
def test_healthy_training_computes_the_same_bits(loss, options, tmp_path):
    expected = Training(loss=loss).run(7)
    training = Training(tmp_path, loss, **options)
    assert_identical(training.run(7), expected)
    assert steps_in(tmp_path) == (
        [(0, None), (3, None), (6, None)] if "keep_every" in options else []
    )
    assert training.calls == [False] * 7


def test_compiled_step_stays_compiled(tmp_path):
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: runs.append(nanhunt.replaying()) or graph(*args)

    def train(wrap, bad=()):
        model = make_model()
        optimizer = optim.SGD(model.parameters(), lr=0.1)

        @wrap
        @torch.compile(backend=backend)
        def step(x, weight):
            loss_of(model, x, weight).backward()
            optimizer.step()
            optimizer.zero_grad()

        torch.compiler.reset()
        graphs.clear()
        runs.clear()
        for batch in make_batches(7, bad):
            step(*batch)
        return state_of(model), len(graphs), len(runs)

    assert_identical(train(nanhunt.watch(path=tmp_path)), expected := train(lambda step: step))
    assert_identical(train(nanhunt.watch(path=tmp_path / "kept", keep_every=3)), expected)
    with pytest.raises(nanhunt.NonFiniteError, match="step 4 "):
        train(nanhunt.watch(path=tmp_path), bad=[4])
    assert (True in runs) == internals.can_record_compiled()


@pytest.mark.parametrize("snapshot_every", ["auto", 0])
@pytest.mark.parametrize("bad_step", [0, 4])
def test_skip_leaves_the_state_from_before_the_step(snapshot_every, bad_step, tmp_path):
    training = Training(tmp_path, on_failure="skip", snapshot_every=snapshot_every)
    for number, batch in enumerate(make_batches(7, bad=[bad_step])):
        if snapshot_every == 0:
            training.optimizer.zero_grad()
        before = training.state()
        loss = training.step(*batch)
        if number == bad_step:
            assert_identical(training.state(), before)
    assert loss.isfinite()
    assert steps_in(tmp_path) == [(bad_step, "gradient")]
    assert first_finding(tmp_path)["samples"] == [2]


def test_continue_goes_on_as_if_unwatched(tmp_path, capsys):
    expected = Training().run(9, bad=[4])
    training = Training(tmp_path, on_failure="continue", diagnosis_seconds=60)
    assert_identical(training.run(9, bad=[4]), expected)
    assert steps_in(tmp_path) == [(4, "gradient")]
    assert "error[singular-gradient]" in capsys.readouterr().err
    assert (training.calls.count(False), training.calls.count(True)) == (9, 1)
    assert not nanhunt.replaying()


def test_training_can_go_on_after_the_error(tmp_path):
    training = Training(tmp_path)
    for step in (3, 7):
        with pytest.raises(nanhunt.NonFiniteError) as caught:
            training.run(9, bad=[3])
        assert caught.value.step == step
    (weights, *_), *_ = training.run(3)[0]
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert [kind for _, kind in steps_in(tmp_path)] == ["gradient"] * 2


def test_spoiled_state_is_refused_until_a_checkpoint_is_loaded(tmp_path):
    training = Training(tmp_path)
    (weights, *_), *_ = training.run(2)[0]
    training.model[0].weight.data[0, 0] = torch.nan
    for _ in range(2):
        with pytest.raises(nanhunt.NonFiniteError):
            training.run(1)
    training.model.load_state_dict(weights)
    training.run(3)
    assert steps_in(tmp_path) == [(2, "loss")]


def test_last_update_that_spoils_the_weights_is_not_run_again_from_them(tmp_path, end_program):
    model = nn.Linear(1000, 1000)
    optimizer = optim.AdamW(model.parameters())

    @nanhunt.watch(path=tmp_path, diagnosis_seconds=0)
    def step():
        optimizer.zero_grad()
        model(torch.ones(1000)).sum().backward()
        optimizer.step()

    step()
    optimizer.state[model.weight]["exp_avg_sq"][3, 4] = -1
    step()
    with pytest.warns(RuntimeWarning, match="went bad in its update or after it"):
        end_program()
    assert steps_in(tmp_path) == [(1, "state")]
    assert bisect(tmp_path)["verdict"] == "inconclusive"


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_large_model_is_neither_copied_nor_ruined(by_hand, tmp_path, monkeypatch):
    monkeypatch.setattr("nanhunt.torch.watch.adapter._SMALL_BYTES", 0)
    model = make_model()
    optimizer = None if by_hand else optim.AdamW(model.parameters())

    @nanhunt.watch(path=tmp_path)
    def step(x, weight):
        model.zero_grad()
        loss_of(model, x, weight).backward()
        if optimizer is not None:
            return optimizer.step()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
        return None

    monkeypatch.setattr("nanhunt.torch.core.tensors.host_copy", None)
    *healthy, bad = make_batches(5, bad=[4])
    for batch in healthy:
        step(*batch)
    monkeypatch.undo()
    before = [parameter.detach().clone() for parameter in model.parameters()]
    with pytest.raises(nanhunt.NonFiniteError, match="(?s)step 4 .*singular-gradient"):
        step(*bad)
    assert_identical([parameter.detach() for parameter in model.parameters()], before)


def test_failure_that_does_not_reproduce(tmp_path):
    # An iterator cannot be wound back.
    luck = itertools.count()

    def fickle_loss(model, x, weight):
        is_bad = not nanhunt.replaying() and next(luck) in (3, 6)
        return loss_of(model, x, weight) + torch.tensor(-1.0 if is_bad else 1.0).log()

    with pytest.warns(RuntimeWarning, match="did not reproduce"):
        Training(tmp_path, fickle_loss, on_failure="continue").run(8)
    assert steps_in(tmp_path) == [(3, "loss"), (6, "loss")]
    first = tmp_path / "step-000003.h5"
    assert {"x", "0.weight", "0.weight.exp_avg"} <= by_name(read_graph(first)["inputs"]).keys()
    assert bisect(first)["verdict"] == "inconclusive"
    finding = first_finding(tmp_path)
    assert (finding["step"], finding["cause"]) == (6, "log-of-nonpositive")


def test_state_names_what_cannot_be_found(tmp_path):
    queue = [torch.tensor(float(number != 5)) for number in range(20)]

    def loss(model, x, weight):
        return loss_of(model, x, weight * queue.pop(0))

    with pytest.raises(nanhunt.NonFiniteError) as caught:
        Training(tmp_path, loss, state=[queue]).run(9)
    assert (caught.value.step, len(queue)) == (5, 14)
    assert first_finding(tmp_path)["cause"] == "singular-gradient"


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_data_in_a_read_only_file_is_not_written(tmp_path):
    np.save(tmp_path / "data.npy", np.ones((6, 4), np.float32))
    data = torch.from_numpy(np.load(tmp_path / "data.npy", mmap_mode="r"))
    with pytest.raises(nanhunt.NonFiniteError):
        Training(tmp_path, lambda model, x, weight: loss_of(model, x * data, weight)).run(3, [2])


def test_rerun_that_fails_by_itself_blames_nothing(tmp_path):
    def loss(model, x, weight):
        return loss_of(model, x, weight) * torch.tensor(-1.0 if nanhunt.replaying() else 1).sqrt()

    with pytest.warns(RuntimeWarning, match="another way"), pytest.raises(nanhunt.NonFiniteError):
        Training(tmp_path, loss).run(9, bad=[5])
    assert bisect(tmp_path)["verdict"] == "inconclusive"


def break_recorder(folder, monkeypatch):
    monkeypatch.setattr(CallLogger, "finish", lambda *_: 1 / 0)


def break_check(folder, monkeypatch):
    monkeypatch.setattr(Check, "before_update", lambda *_: 1 / 0)


def block_folder(folder, monkeypatch):
    folder.write_text("a file in the folder's place")


def fill_disk(folder, monkeypatch):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@pytest.mark.parametrize("trouble", [break_recorder, break_check, block_folder, fill_disk])
def test_trouble_gives_a_warning_and_no_harm(trouble, tmp_path, monkeypatch, capsys):
    expected = Training().run(6, bad=[4])
    folder, limit = tmp_path / "traces", resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        trouble(folder, monkeypatch)
        with pytest.warns(RuntimeWarning, match="nanhunt"):
            got = Training(folder, on_failure="continue", keep_every=3).run(6, bad=[4])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert_identical(got, expected)
    assert not list(tmp_path.glob("traces/.*"))


def test_batch_and_state_survive_a_lost_device(tmp_path, monkeypatch, end_program):
    def assert_on_device(*_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    def loss(model, x, weight):
        if not weight.all():
            for name in ("_read", "preserving_state", "read_state"):
                monkeypatch.setattr(TorchAdapter, name, assert_on_device)
            torch.ones(1)[weight.long() + 5]
        return loss_of(model, x, weight)

    with pytest.raises(IndexError) as caught:
        Training(tmp_path, loss).run(6, bad=[4])
    monkeypatch.setattr(sys, "last_value", caught.value, raising=False)
    with pytest.warns(RuntimeWarning, match="could not run"):
        end_program()
    assert steps_in(tmp_path) == [(4, "raised")]
    inputs = by_name(read_graph(tmp_path / "step-000004.h5")["inputs"])
    assert (inputs["weight"]["role"], inputs["0.weight"]["role"]) == ("batch", "parameter")
    assert bisect(tmp_path)["verdict"] == "inconclusive"


def test_kept_steps_never_crowd_out_a_failure(tmp_path):
    Training(tmp_path, on_failure="skip", keep_every=1, max_traces=3).run(12, bad=[5, 7, 9, 11])
    assert steps_in(tmp_path) == [(5, "gradient"), (7, "gradient"), (9, "gradient")]


def test_folder_keeps_the_traces_of_earlier_runs(tmp_path, monkeypatch, end_program):
    for bad in ([1, 3], [3]):
        end_program()
        monkeypatch.delenv("NANHUNT_RUN", raising=False)
        Training(tmp_path, on_failure="skip").run(5, bad)
    assert sorted(steps_in(tmp_path)) == [(1, "gradient"), (3, "gradient"), (3, "gradient")]
    assert first_finding(tmp_path)["trace"].endswith("step-000003-2.h5")


def test_one_file_holds_the_first_failure(path):
    Training(path, on_failure="skip", keep_every=2).run(7, bad=[3, 5])
    assert read_summary(path)["step"] == 3


def test_bisect_over_kept_steps_needs_few_replays(tmp_path):
    model = nn.Linear(4, 1)
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    @nanhunt.watch(path=tmp_path, keep_every=1, diagnosis_seconds=0)
    def step(x, weight):
        optimizer.zero_grad()
        loss_of(model, x, weight).backward()
        optimizer.step()

    with pytest.raises(nanhunt.NonFiniteError):
        for batch in make_batches(20, bad=[17]):
            step(*batch)
    report = bisect(tmp_path)
    assert (report["findings"][0]["step"], report["last_clean_step"]) == (17, 16)
    assert report["traces"] == {"found": 18, "replayed": 2}
    quick = run_json("bisect", tmp_path, "--no-replay")
    assert (quick["findings"][0]["step"], quick["traces"]["replayed"]) == (17, 0)


def test_diagnosis_has_a_time_limit(tmp_path):
    with pytest.raises(nanhunt.NonFiniteError, match="was stopped") as caught:
        Training(tmp_path, diagnosis_seconds=1e-6).run(2, bad=[1])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.trace.exists(), error.report) == (True, None)


def test_memory_stays_flat(tmp_path):
    model = nn.Linear(4, 1)
    step = nanhunt.watch(lambda x: model(x).sum().backward(), path=tmp_path)
    sizes = []
    tracemalloc.start()
    for _ in range(2):
        for _ in range(1600):
            step(torch.ones(2, 4))
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    # The history's sample of older steps swings by up to 50 kB as it is thinned.
    assert sizes[1] - sizes[0] < 70_000


def test_finished_training_is_let_go(tmp_path):
    model = make_model()
    step = nanhunt.watch(
        lambda *batch, model=model: loss_of(model, *batch).backward(), path=tmp_path
    )
    step(*make_batches(1)[0])
    alive = weakref.ref(model)
    del model, step
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "options", [{"on_failure": "ignore"}, {"keep_every": 0}, {"snapshot_every": "often"}]
)
def test_bad_option_is_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        nanhunt.watch(print, **options)


def test_a_run_in_which_nothing_could_be_checked_is_not_clean(tmp_path):
    infer = nanhunt.watch(lambda x: bool((x.log() > 0).all()), path=tmp_path)
    assert not infer(-torch.ones(3))
    assert bisect(tmp_path, "--allow-empty")["verdict"] == "inconclusive"
