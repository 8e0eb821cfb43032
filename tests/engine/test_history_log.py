"""What the run log and a trace keep of a run's steps."""

import gc
import json
import math
import random
import time

import pytest

from helpers import run_json
from nanhunt import runlog
from nanhunt.catch import history_log
from nanhunt.catch.history import History
from nanhunt.catch.policy import CheckedStep
from nanhunt.step.rule import Reading
from schema_checks import assert_valid
from simulated_runs import history, judge, points, simulate, start


def curves_in(folder, watcher=0):
    # The schema is slow on a long run.
    measures = run_json("history", folder)["runs"][0]["watchers"][watcher]["measures"]
    return {name: dict(points(curve)) for name, curve in measures.items()}


def size_of(folder):
    return next(folder.glob("run-*.jsonl")).stat().st_size


def test_a_long_run_keeps_its_extremes_and_its_last_steps(tmp_path):
    policy, noise = start(tmp_path), random.Random(0)
    odd = {20_001: 1.2, 21_003: -3.0, 25_007: 50.0}
    for step in range(30_000):
        loss = odd.get(step, noise.uniform(0.95, 1.05))
        judge(policy, step, loss, learning_rate=0.1 if step < 12_345 else 0.01)
    runlog.close_all()
    curves = curves_in(tmp_path)
    assert {step: curves["loss"][step] for step in odd} == odd
    assert curves["learning_rate"][12_345] == 0.01
    for last in (99, 25_007, 29_999):
        assert curves["loss"].keys() >= set(range(last - 99, last + 1))
    assert len(curves["loss"]) < 6000 and size_of(tmp_path) < 150_000


@pytest.mark.parametrize("seed", range(3))
def test_a_traces_history_keeps_every_record_high_and_low(seed):
    kept, noise = History(), random.Random(seed)
    steps = [
        {"step": step, "loss": noise.gauss(0, 1), "gradient_norm": noise.paretovariate(1)}
        for step in range(9000)
    ]
    steps[noise.randrange(100, 8000)]["gradient_norm"] = math.inf
    for step in steps:
        kept.add(step["step"], Reading(loss=step["loss"], gradient_norm=step["gradient_norm"]))
    entries = kept.before(9000)
    assert len(entries) < 600 and entries[:16] + entries[-256:] == steps[:16] + steps[-256:]
    for first in range(0, 8192, 1024):
        for name in ("loss", "gradient_norm"):
            for extreme in (min, max):
                assert extreme(steps[first : first + 1024], key=lambda x: x[name]) in entries


@pytest.mark.parametrize(("seconds", "most_behind"), [(0.001, 520), (10, 16)])
def test_a_killed_run_is_not_far_behind(tmp_path, monkeypatch, seconds, most_behind):
    policy, step = start(tmp_path), 0
    monkeypatch.setattr(time, "monotonic", lambda: step * seconds)
    for step in range(7777):
        judge(policy, step)
        if step in (0, 5, 200, 7776):
            (run,) = run_json("history", tmp_path)["runs"]
            assert not run["complete"] and run["checked"] == run["watchers"][0]["last_step"] + 1
            assert step - run["watchers"][0]["last_step"] <= min(most_behind, step / 8)
    runlog.close_all()


def test_a_later_rank_of_many_writes_little_and_keeps_its_extremes(tmp_path):
    for rank in (0, 5):
        policy = start(tmp_path / str(rank))
        policy.store.rank_fields = {"rank": rank, "world_size": 64}
        for step in range(20_000):
            judge(policy, step, 1.01 if step == 15_001 else 1 + step % 7 / 1000)
    runlog.close_all()
    assert size_of(tmp_path / "5") < size_of(tmp_path / "0") / 10
    assert curves_in(tmp_path / "5")["loss"][15_001] == 1.01


def test_a_full_log_takes_no_more_history(tmp_path, monkeypatch):
    monkeypatch.setattr(history_log, "_HALVING_BYTES", 10_000)
    monkeypatch.setattr(history_log, "_MAX_BYTES", 60_000)
    for trial in range(200):
        simulate(tmp_path, range(20), seed=trial, names=["weight"])
    judge(start(tmp_path), 0, math.nan)
    runlog.close_all()
    # Each watcher still has its first line.
    assert size_of(tmp_path) < 60_000 + 200 * 130
    assert run_json("history", tmp_path)["runs"][0]["events"][-1]["kind"] == "failure"


def test_a_thousand_parameters_fit_and_the_failure_gets_its_norms(tmp_path):
    names = [f"model.layers.{layer}.self_attn.q_proj.weight" for layer in range(1000)]

    def change(step, facts):
        facts["loss"] *= {100: 9, 200: 9, 250: 9, 300: 9, 350: math.nan}.get(step, 1)
        facts["parameter_norms"][names[777]] *= 1 if step < 348 else 100

    simulate(tmp_path, range(351), change, names=names)
    runlog.close_all()
    assert size_of(tmp_path) < 2_500_000
    assert history(tmp_path)["moved_first"] == names[777]


def test_every_line_is_valid_and_a_spike_that_was_not_asked_for_is_only_history(tmp_path, capfd):
    simulate(tmp_path, range(90), lambda step, facts: facts.update(loss=1 + 20 * (step == 80)))
    runlog.close_all()
    lines = list(map(json.loads, next(tmp_path.glob("run-*.jsonl")).read_text().splitlines()))
    assert {"history", "norms", "spike"} <= {line["event"] for line in lines}
    for line in lines:
        assert_valid(line, "run-log")
    assert [(x["kind"], x["step"]) for x in history(tmp_path)["events"]] == [("spike", 80)]
    report = run_json("bisect", tmp_path)
    assert (report["verdict"], report["warnings"], report["notes"]) == ("clean", [], [])
    assert capfd.readouterr().err == ""


def test_each_watcher_and_each_fresh_start_has_its_own_steps(tmp_path):
    critic, generator = start(tmp_path, "critic"), start(tmp_path, "generator")
    for step in [*range(1000, 1040), *range(30)]:
        judge(critic, step, -2.0)
    for step in range(20):
        judge(generator, step, 3.0, is_new_model=step in (0, 10))
    runlog.close_all()
    seen = [(x["name"], x["first_step"], x["last_step"]) for x in history(tmp_path)["watchers"]]
    assert seen == [
        ("critic", 1000, 1039),
        ("critic", 0, 29),
        *[("generator", x, x + 9) for x in (0, 10)],
    ]


def test_a_watcher_that_is_gone_has_left_its_last_steps(tmp_path):
    simulate(tmp_path, range(300))
    gc.collect()
    judge(start(tmp_path), 0)
    assert max(curves_in(tmp_path)["loss"]) == 299
    runlog.close_all()


def test_accumulated_batches_share_a_step_and_a_late_update_joins_it(tmp_path):
    policy = start(tmp_path)
    for step in range(3):
        for part in (1, 2):
            judge(policy, step, step + part / 4, updates=False)
        update = Reading(trains=True, updates=True, learning_rate=0.5)
        policy.judge(CheckedStep(step, update, lambda failure: None), is_new=False)
    runlog.close_all()
    measures = history(tmp_path)["watchers"][0]["measures"]
    assert points(measures["loss"]) == [(x, x + part / 4) for x in range(3) for part in (1, 2)]
    assert points(measures["learning_rate"]) == [(0, 0.5), (1, 0.5), (2, 0.5)]
    assert policy.history.before(3)[-1] == {"step": 2, "loss": 2.5, "learning_rate": 0.5}


def test_losing_sight_of_the_second_framework_that_trains_is_not_clean(tmp_path):
    first, second = start(tmp_path), start(tmp_path)
    second.framework = "jax"
    judge(first, 0)
    judge(second, 0)
    first.log.write("blind", reason="lost", framework="jax")
    runlog.close_all()
    assert run_json("bisect", tmp_path)["verdict"] == "inconclusive"


def test_a_log_that_was_removed_shows_the_training_again(tmp_path):
    policy = simulate(tmp_path, range(10))
    next(tmp_path.glob("run-*.jsonl")).unlink()
    for step in range(10, 20):
        judge(policy, step)
    assert policy.log.shows_training()
    runlog.close_all()
    assert max(curves_in(tmp_path)["loss"]) == 19
