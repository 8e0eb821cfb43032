"""A step that runs again neither hangs in the real loggers, nor gives them a point twice."""

import json
import os
import subprocess
import sys

from helpers import read_summary

STEPS, SPIKE, FAILURE = 48, 40, 47
PROGRAM = f"""
import io, json, logging.handlers, pathlib, queue
import mlflow, tensorboardX, torch, torch.utils.tensorboard, tqdm, wandb
import nanhunt

run = wandb.init(mode="offline")
tracked = mlflow.start_run()
boards = [torch.utils.tensorboard.SummaryWriter("a"), tensorboardX.SummaryWriter("b")]
logger, records = logging.Logger("training"), queue.SimpleQueue()
logger.addHandler(logging.handlers.QueueHandler(records))
bar = tqdm.tqdm(file=io.StringIO())

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

@nanhunt.watch(spikes=True, on_failure="continue")
def train_step(x, y):
    optimizer.zero_grad()
    loss = (model(x) - y).square().mean()
    wandb.log(dict(loss=loss.item()))
    mlflow.log_metric("loss", 1.0, step=bar.n, synchronous=False)
    for board in boards:
        board.add_scalar("the-loss", loss.item(), bar.n)
        board.flush()
    logger.warning("a step")
    bar.update()
    loss.backward()
    optimizer.step()
    return loss.detach()

for step in range({STEPS}):
    x = torch.randn(16, 4)
    y = x.sum(1, keepdim=True)
    y[3] += {{{SPIKE}: 300, {FAILURE}: torch.nan}}.get(step, 0)
    train_step(x, y)

counts = dict(wandb=run.step, logging=records.qsize(), tqdm=bar.n)
run.finish()
mlflow.flush_async_logging()
counts["mlflow"] = len(mlflow.MlflowClient().get_metric_history(tracked.info.run_id, "loss"))
for board, name in zip(boards, "ab"):
    board.close()
    (events,) = pathlib.Path(name).iterdir()
    counts[type(board).__module__] = events.read_bytes().count(b"the-loss")
pathlib.Path("counts.json").write_text(json.dumps(counts))
"""
OFFLINE = {
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_TRACKING_URI": "mlruns",
    "WANDB_ERROR_REPORTING": "false",
}


def test_each_logger_gets_each_step_once(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    folders = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    environment = os.environ | OFFLINE | folders
    command = [sys.executable, "train.py"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
    counts = json.loads((tmp_path / "counts.json").read_text())
    assert list(counts.values()) == [STEPS] * 6, counts
    traces = map(read_summary, tmp_path.glob("nanhunt-traces/*.h5"))
    kinds = {trace["step"]: trace["symptom"]["kind"] for trace in traces}
    assert kinds == {SPIKE: "spike", FAILURE: "loss"}
