"""Which parameter, and which rank, moved first."""

import math
import random

import pytest

from nanhunt import runlog
from run_logs import LATER_RUN, RUN, bad, end, line, write_log
from simulated_runs import NAMES, history, simulate

CULPRIT = "layers.1.weight"
LAST = 300


def run_into(folder, loss, change, seed=0, last=LAST):
    def changed(step, facts):
        change(step, facts["parameter_norms"], facts["gradient_norms"])
        facts["loss"] = loss if step == last else facts["loss"]

    simulate(folder, range(last + 1), changed, seed)
    runlog.close_all()
    return history(folder)


def gradient_wakes(step, weights, gradients):
    gradients[CULPRIT] *= step >= LAST - 2


def gradient_leads(step, weights, gradients):
    for name in NAMES:
        gradients[name] *= 3.0 ** max(step - (LAST - 6 if name == CULPRIT else LAST - 2), 0)


def weight_runs_away(step, weights, gradients):
    weights[CULPRIT] *= 1.1 ** max(step - (LAST - 40), 0)
    gradients.clear()


def weight_spoils_the_others_gradients(step, weights, gradients):
    if step >= LAST - 1:
        weights[CULPRIT] *= 100
        gradients[NAMES[0]] *= 100


def weight_collapses(step, weights, gradients):
    weights[CULPRIT] *= 0.7 ** max(step - (LAST - 12), 0)


@pytest.mark.parametrize("loss", [math.nan, 30])
@pytest.mark.parametrize(
    ("change", "measure", "steps"),
    [
        (gradient_wakes, "gradient_norm", [298]),
        (gradient_leads, "gradient_norm", [295, 296]),
        (weight_runs_away, "parameter_norm", range(261, 281)),
        (weight_spoils_the_others_gradients, "parameter_norm", [299]),
        (weight_collapses, "parameter_norm", range(289, 294)),
    ],
)
def test_the_parameter_that_moved_first_is_named(tmp_path, loss, change, measure, steps):
    run = run_into(tmp_path, loss, change)
    move = run["events"][0]["moves"][0]
    assert run["moved_first"] == CULPRIT
    assert (move["measure"], move["count"]) == (measure, 1) and move["step"] in steps
    assert run["events"][0]["notes"][0].startswith(f"`{CULPRIT}` moved first: its ")


@pytest.mark.parametrize("last", [3, 12, 40, LAST])
@pytest.mark.parametrize("seed", range(3))
def test_noise_a_warm_up_and_weights_that_start_from_0_are_no_move(tmp_path, seed, last):
    (event,) = run_into(tmp_path, math.nan, lambda *_: None, seed, last)["events"]
    assert event["notes"] == ["no parameter is seen to move before it"]


def test_a_layer_that_was_thawed_long_before_is_no_move(tmp_path):
    def thaw(step, weights, gradients):
        gradients[CULPRIT] *= step >= 1800

    assert run_into(tmp_path, math.nan, thaw, last=2000)["events"][-1]["moves"] == []


@pytest.mark.parametrize("seed", range(5))
def test_a_tie_names_no_parameter_as_the_first(tmp_path, seed):
    def all_grow(step, weights, gradients):
        for name in NAMES:
            gradients[name] *= 2.0 ** max(step - (LAST - 6), 0)

    run = run_into(tmp_path, math.nan, all_grow, seed)
    assert run["moved_first"] is None
    assert run["events"][-1]["notes"][0].startswith("no parameter moved first; ")


def test_a_small_move_beside_a_large_one_does_not_make_the_next_steps_a_tie(tmp_path):
    def two_wake(step, weights, gradients):
        for name in NAMES:
            gradients[name] = 10.0 if step == LAST else 1.0
        for name, norm in zip(NAMES[:2], (5.0, 0.3), strict=True):
            gradients[name] *= norm * (step >= LAST - 1)

    move = run_into(tmp_path, 30, two_wake)["events"][0]["moves"][0]
    assert (move["step"], move["count"]) == (LAST - 1, 2)


def test_steady_growth_is_told_from_a_move(tmp_path):
    def grow(step, weights, gradients):
        weights[CULPRIT] *= 1 + (step / 100) ** 2

    run = run_into(tmp_path, 30, grow)
    assert run["moved_first"] is None
    assert run["events"][0]["notes"][0].startswith(
        f"no parameter moved first; `{CULPRIT}` grew most"
    )


def test_a_gradient_that_alone_is_nan_is_named(tmp_path):
    def spoil(step, weights, gradients):
        gradients[CULPRIT] *= math.nan if step == LAST else 1

    assert run_into(tmp_path, math.nan, spoil)["moved_first"] == CULPRIT


def test_a_run_without_events_names_only_a_parameter_that_ran_away(tmp_path):
    healthy = run_into(tmp_path / "healthy", 1, gradient_wakes)
    assert (healthy["events"], healthy["moved_first"]) == ([], None)
    drifting = run_into(tmp_path / "drifting", 1, weight_runs_away)
    assert (drifting["events"][0]["kind"], drifting["moved_first"]) == ("end", CULPRIT)


def write_ranks(folder, loss_of, size=4):
    """Each pair of ranks has its own host, and so its own log."""
    noise = random.Random(0)
    for host in range(size // 2):
        lines = [line("join", run=RUN)] * host
        for rank in (2 * host, 2 * host + 1):
            own = {"process": f"rank-{rank}", "rank": rank, "watcher": 0}
            losses = [loss_of(rank, step) * noise.uniform(0.9, 1.1) for step in range(201)]
            pairs = [x for step, loss in enumerate(losses) for x in (200 - step, loss)]
            lines += [
                line("watch", name="step", **own),
                line("history", step=200, checked=201, loss=pairs, **own),
                bad("failure", 200, **own),
                end(201, **own),
            ]
        write_log(folder / f"host-{host}", [*lines, end(0)], [RUN, LATER_RUN][host])


@pytest.mark.parametrize(
    ("loss_of", "left"),
    [
        (lambda rank, step: 1e6 if step > 190 else 50 if (rank, step) == (2, 190) else 1, (2, 190)),
        (lambda rank, step: math.nan if (rank, step) == (3, 200) else -1, (3, 200)),
        (lambda rank, step: 40 if rank == 1 and step >= 50 else 1, (1, 50)),
        (lambda rank, step: 2.0 ** max(step - 180, 0), None),
        (lambda rank, step: math.nan if step == 200 else 1 + 9 * (rank == 1), None),
        (lambda rank, step: 50 if (rank, step) == (2, 20) else 1, None),
    ],
)
def test_the_rank_that_left_the_others_is_named(tmp_path, loss_of, left):
    write_ranks(tmp_path, loss_of)
    run = history(tmp_path)
    (watcher,), (event,) = run["watchers"], run["events"]
    assert [x["rank"] for x in watcher["ranks"]] == event["ranks"] == [0, 1, 2, 3]
    assert (run["checked"], len(run["files"])) == (201, 2)
    found = event["left_first"]
    assert (found and (*found["ranks"], found["step"])) == left
