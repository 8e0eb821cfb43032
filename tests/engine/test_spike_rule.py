"""The rule for a spike, and what follows from one, on readings alone."""

import json
import math
import random

import pytest

from nanhunt.catch import exits, host_memory
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.policy import CheckedStep, Policy
from nanhunt.catch.spike_detector import SpikeDetector
from nanhunt.catch.trace_store import TraceStore
from nanhunt.step.rule import Reading
from schema_checks import assert_valid

SEEDS = range(10)
ONSET = 200


def falling(step, rng, noise=0.1):
    return (0.5 + 2 * math.exp(-step / 15)) * rng.lognormvariate(0, noise)


def summed_over_length(step, rng):
    length = 400 if step == ONSET else rng.randint(28, 32)
    return {"loss": length * falling(step, rng), "batch_bytes": length}


def with_short_last_batch(step, rng):
    rows = 1 if step % 40 == 39 else 64
    return {"loss": sum(rng.expovariate(1) for _ in range(rows)) / rows, "batch_bytes": rows}


HEALTHY = {
    "noise": falling,
    "wide noise": lambda step, rng: rng.gammavariate(2, 0.5),
    "around 0": lambda step, rng: rng.gauss(0, 1),
    "negative": lambda step, rng: falling(step, rng) - 3,
    "always 0": lambda step, rng: 0.0,
    "ripple at convergence": lambda step, rng: math.exp(-step / 8) + 1e-4 * (step % 90 > 80),
    "two tasks in turn": lambda step, rng: falling(step, rng) * (5 if step % 10 == 0 else 1),
    "a hard batch now and then": lambda step, rng: (
        1.8 if rng.random() < 0.2 else falling(step, rng) - 0.4
    ),
    "a policy gradient": lambda step, rng: rng.gauss(-0.6 * math.sin(step / 130), 0.08),
    "a long batch": summed_over_length,
    "ever longer batches": lambda step, rng: {
        "loss": (20 + step) * falling(step, rng),
        "batch_bytes": 20 + step,
    },
    "a short last batch": with_short_last_batch,
    "a warm-up and a decay to 0": lambda step, rng: {
        "loss": falling(step, rng),
        "learning_rate": min(step / 30 + 1e-3, 1 - step / 399 - 1e-12),
    },
    "the next fold": lambda step, rng: {
        "loss": falling(step % ONSET, rng),
        "is_new_model": step % ONSET == 0,
    },
    "growing gradients": lambda step, rng: {
        "loss": falling(step, rng),
        "gradient_norm": (1 + step / 20) * rng.lognormvariate(0, 0.5),
    },
}


def after_onset(change):
    return lambda step, rng: change(falling(step, rng), step - ONSET)


# With the measure, and the last step at which it may be seen.
FAULTY = {
    "one step": (after_onset(lambda x, late: x * (4 if late == 0 else 1)), "loss", ONSET),
    "a small lasting jump": (after_onset(lambda x, late: x + 0.4 * (late >= 0)), "loss", ONSET + 5),
    "a climb": (after_onset(lambda x, late: x + 0.004 * max(late, 0)), "loss", ONSET + 80),
    "below 0": (after_onset(lambda x, late: x - 3 + 2 * (late == 0)), "loss", ONSET),
    "the gradient alone": (
        after_onset(lambda x, late: {"loss": x, "gradient_norm": x * (100 if late == 0 else 1)}),
        "gradient_norm",
        ONSET,
    ),
    "a negative rate": (
        after_onset(lambda x, late: {"loss": x, "learning_rate": -(late + 0.5) / 100}),
        "learning_rate",
        ONSET,
    ),
}


def readings(curve, seed=0, steps=400):
    rng = random.Random(seed)
    for step in range(steps):
        facts = curve(step, rng)
        facts = facts if isinstance(facts, dict) else {"loss": facts}
        yield step, Reading(trains=True, updates=True, **facts)


def spikes_in(curve, seed, steps=400):
    detector, found = SpikeDetector(), []
    for step, reading in readings(curve, seed, steps):
        # The state is copied on the first answer, and the step is written on the second.
        foreseen = detector.peek(step, reading)
        assert detector.add(step, reading) == foreseen
        found += [foreseen] if foreseen else []
    return found


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_none(name):
    assert [spikes_in(HEALTHY[name], seed) for seed in SEEDS] == [[] for _ in SEEDS]


@pytest.mark.parametrize("name", FAULTY)
def test_the_onset_is_found(name):
    curve, measure, latest = FAULTY[name]
    for seed in SEEDS:
        first = spikes_in(curve, seed)[0]
        assert first.measure == measure
        assert ONSET <= first.step <= latest
        assert first.since < first.step


def test_a_small_spike_does_not_hide_a_large_one_in_its_aftermath():
    def curve(step, rng):
        return falling(step, rng) * {200: 4, 202: 6, 220: 100}.get(step, 1)

    assert [spike.step for spike in spikes_in(curve, 0)] == [200, 220]


def test_the_noise_of_a_long_run_is_no_climb():
    assert spikes_in(lambda step, rng: 2 + rng.random(), 1, steps=20_000) == []


def test_a_rate_that_keeps_changing_its_sign_is_one_spike():
    assert len(spikes_in(lambda step, rng: {"loss": 1, "learning_rate": (-1) ** step}, 0)) == 1


def test_a_spike_does_not_hide_the_next():
    def curve(step, rng):
        return falling(step, rng) * (5 if step in (100, 160, 220) else 1)

    assert [spike.step for spike in spikes_in(curve, 0)] == [100, 160, 220]


def test_a_run_without_a_loss_is_told_so(tmp_path):
    policies = [Policy(WatchOptions(path=tmp_path, spikes=x), "jax") for x in (True, False)]
    with pytest.warns(RuntimeWarning, match="cannot see the loss") as told:
        for step in range(100):
            for policy in policies:
                policy.judge(CheckedStep(step, Reading(trains=True), None))
    assert len(told) == 1


def follow(folder, state_bytes=0, write=lambda spike: "trace.h5"):
    """Gives the steps that were written, and the spikes in the log, of a run with six."""
    policy, written = Policy(WatchOptions(path=folder, spikes=True), "pytorch"), []
    policy.spikes.state_bytes = lambda: state_bytes

    def write_spike(spike):
        written.append(spike.step)
        return write(spike)

    for step, reading in readings(lambda step, rng: falling(step, rng) + 9 * (step % 60 == 59)):
        assert policy.judge(CheckedStep(step, reading, None, write_spike)) is None
    exits.run_last_checks()
    lines = list(map(json.loads, next(folder.glob("run-*.jsonl")).read_text().splitlines()))
    for line in lines:
        assert_valid(line, "run-log")
    return written, [line["step"] for line in lines if line["event"] == "spike"]


def test_all_are_logged_and_three_are_written(tmp_path, capsys):
    assert follow(tmp_path) == ([59, 119, 179], [59, 119, 179, 239, 299, 359])
    assert capsys.readouterr().err.count("`nanhunt bisect trace.h5` explains it") == 3


def test_a_step_that_cannot_be_recorded_harms_nothing(tmp_path, capsys):
    _, logged = follow(tmp_path, write=lambda spike: 1 / 0)
    assert len(logged) == 6
    assert "has no trace: division by zero" in capsys.readouterr().err


def test_nothing_is_recorded_without_the_memory_for_it(tmp_path, capsys):
    written, logged = follow(tmp_path, state_bytes=10**15)
    assert (written, len(logged)) == ([], 6)
    assert "it takes about 5e+06 GB of memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "folder", "limit", "in_use"),
    [
        ("0::/job/task", "job", "memory.max", "anon"),
        ("4:memory:/job/task", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_limit_of_a_container_counts(tmp_path, monkeypatch, line, folder, limit, in_use):
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    files = {
        "proc/meminfo": "MemAvailable: 8000 kB\n",
        "proc/self/cgroup": f"1:cpu:/\n{line}\n",
        f"sys/fs/cgroup/{folder}/{limit}": "1200\n",
        f"sys/fs/cgroup/{folder}/memory.stat": f"cache 300\n{in_use} 700\n",
        f"sys/fs/cgroup/{folder}/task/{limit}": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory.lack_of_memory(100) is None
    assert host_memory.lack_of_memory(101) is not None


def test_kept_steps_make_way_for_a_spike(tmp_path):
    class Empty:
        def write(self, path, summary, history):
            path.touch()

    store = TraceStore(tmp_path, max_traces=4)
    for step, kind in enumerate(["spike", *["kept"] * 5, "spike", "spike", "spike", "failure"]):
        if store.has_room(kind):
            store.write(Empty(), {"step": step}, (), kind)
    assert [int(path.stem[-1]) for path in sorted(tmp_path.glob("*.h5"))] == [0, 6, 7, 9]


def test_the_option_is_checked():
    with pytest.raises(ValueError, match="spikes must be True or False"):
        WatchOptions(spikes="yes")
