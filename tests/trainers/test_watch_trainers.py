"""The callbacks, and `nanhunt record`, with the real Lightning and transformers Trainers."""

import queue
import subprocess
import sys
from collections import Counter
from csv import DictReader

import pytest
import torch

import nanhunt
import trainer_runs
from helpers import bisect, first_finding
from trainer_runs import RUNS, run_lightning, run_transformers
from watch_helpers import assert_identical, make_batches, steps_in

pytestmark = pytest.mark.filterwarnings("error:nanhunt")


@pytest.fixture(params=RUNS)
def trainer(request):
    return request.param


@pytest.fixture
def train(trainer, tmp_path):
    def run(bad=(), **options):
        callback = getattr(nanhunt, trainer).Watch(path=tmp_path / "traces", **options)
        return RUNS[trainer](tmp_path, [callback], bad)

    return run


def test_failure_has_the_trainers_step(train):
    # Batch 8 is the first of the two that make update 4.
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        train(bad=[8])
    finding = caught.value.report["findings"][0]
    assert (finding["step"], finding["cause"], finding["samples"]) == (4, "singular-gradient", [2])


def test_healthy_training_computes_the_same_bits(trainer, train, tmp_path):
    assert_identical(train(keep_every=3), RUNS[trainer](tmp_path, []))
    assert steps_in(tmp_path / "traces") == [(0, None), (3, None)]
    assert bisect(tmp_path / "traces")["verdict"] == "clean"


@pytest.mark.parametrize("batch", [72, 73])
def test_a_spike_is_written_and_changes_no_bit(trainer, tmp_path, batch):
    batches = make_batches(78)
    batches[batch][1][2] = 1e6
    callback = getattr(nanhunt, trainer).Watch(path=tmp_path / "traces", spikes=True)
    watched = RUNS[trainer](tmp_path, [callback], batches=batches)
    assert_identical(watched, RUNS[trainer](tmp_path, [], batches=batches))
    assert steps_in(tmp_path / "traces") == [(36, "spike")]


def test_nan_in_evaluation_is_a_warning(trainer, tmp_path):
    callback = getattr(nanhunt, trainer).Watch(path=tmp_path / "traces")
    RUNS[trainer](tmp_path, [callback], held_out=torch.nan)
    report = bisect(tmp_path / "traces")
    assert (report["verdict"], report["findings"]) == ("clean", [])
    assert "eval_loss" in report["warnings"][0]["message"]


def test_continue_goes_on_as_if_unwatched(trainer, train, tmp_path):
    weights, steps, _ = train(bad=[8], on_failure="continue")
    assert_identical((weights, steps), RUNS[trainer](tmp_path, [], bad=[8])[:2])
    assert steps_in(tmp_path / "traces") == [(4, "gradient")]


@pytest.mark.parametrize("snapshot_every", ["auto", 0])
def test_skip_keeps_the_weights_finite(snapshot_every, train, tmp_path):
    weights, steps, _ = train(bad=[5, 8], on_failure="skip", snapshot_every=snapshot_every)
    assert all(torch.isfinite(tensor).all() for tensor in weights.values())
    assert (steps, steps_in(tmp_path / "traces")) == (6, [(2, "gradient"), (4, "gradient")])


def test_manual_optimization(tmp_path):
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        run_lightning(tmp_path, [nanhunt.lightning.Watch(path=tmp_path)], bad=[8], manual=True)
    assert caught.value.step == 8


def test_any_lightning_logger_gets_each_point_once(tmp_path):
    import lightning
    from lightning.pytorch.loggers import CSVLogger, Logger

    points = queue.SimpleQueue()

    class Experiment:
        """Like the clients of Comet and Neptune, it hands its points to an older thread."""

        def __init__(self, series="experiment"):
            self.series, self.settings = series, {"weight": 2}

        def __getitem__(self, series):
            return Experiment(series)

        def append(self, value):
            points.put(self.series)

    class OwnLogger(Logger):
        name, version, experiment = "own", 0, Experiment()

        def log_hyperparams(self, params):
            pass

        def log_metrics(self, metrics, step=None):
            if "point" in metrics:
                points.put("logger")

    own, csv = OwnLogger(), CSVLogger(tmp_path)

    class LogsInStep(lightning.Callback):
        def on_before_backward(self, trainer, module, loss):
            for logger in (own, trainer.loggers[1]):
                logger.log_metrics({"point": 1.0})
            experiment = module.logger.experiment
            assert isinstance(experiment, Experiment)
            assert (module.logger.name, experiment.settings["weight"]) == ("own", 2)
            experiment.append(1.0)
            experiment["series"].append(1.0)

    watch = nanhunt.lightning.Watch(path=tmp_path / "traces", on_failure="continue")
    run_lightning(tmp_path, [watch, LogsInStep()], bad=[8], logger=[own, csv])
    assert first_finding(tmp_path / "traces")["cause"] == "singular-gradient"
    counts = Counter(points.get() for _ in range(points.qsize()))
    with open(csv.experiment.metrics_file_path) as rows:
        counts["csv"] = sum(bool(row["point"]) for row in DictReader(rows))
    assert counts == dict.fromkeys(("logger", "experiment", "series", "csv"), 12)


def test_what_compute_loss_logs_is_logged_once(tmp_path):
    import transformers

    points = queue.SimpleQueue()

    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if "batches" in logs:
                points.put(state.global_step)

    watch = nanhunt.transformers.Watch(path=tmp_path / "traces", on_failure="continue")
    run_transformers(tmp_path, [watch, Logger()], bad=[8], logs_batches=True)
    assert steps_in(tmp_path / "traces") == [(4, "gradient")]
    assert [points.get() for _ in range(points.qsize())] == [x // 2 for x in range(12)]


@pytest.mark.full
def test_under_record(trainer, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    command = ["nanhunt", "record", "--", sys.executable, trainer_runs.__file__, trainer]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 4, done.stderr
    finding = first_finding(tmp_path / "nanhunt-traces")
    assert (finding["step"], finding["cause"], finding["samples"]) == (4, "singular-gradient", [2])
