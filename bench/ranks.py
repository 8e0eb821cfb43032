"""Measures `bisect` over many ranks' traces, and what `watch` adds to a DDP step.

    python bench/ranks.py bisect --ranks 1024
    python bench/ranks.py watch --steps 400

Each starts two ranks under torchrun, with gloo on loopback.
"""

import argparse
import copy
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import xxhash

FAULTY_ROW = 3


def run_under_torchrun(job, folder, options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [os.path.abspath(__file__), job, "--steps", str(options.steps)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, *script], cwd=folder, env=environment, check=True)


def make_step(model, loss_of, **ddp_options):
    import torch

    model = torch.nn.parallel.DistributedDataParallel(model, **ddp_options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        return loss

    return step


def fail_on_rank_1(rank):
    """A step of 64 layers, each with an all-reduce of its own."""
    import torch

    import nanhunt

    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in range(64)))
    step = make_step(model, lambda m, x: m(x.log()).square().mean(), bucket_cap_mb=0.0005)
    step = nanhunt.watch(step, on_failure="skip", diagnosis_seconds=0)
    for number in range(4):
        batch = torch.rand(8, 16) + 1
        if (rank, number) == (1, 3):
            batch[FAULTY_ROW] = -1
        step(batch)


def time_steps(rank, steps):
    """Watched and plain steps take turns on twin models."""
    import torch
    import transformers

    import nanhunt

    config = transformers.GPT2Config(n_layer=4, n_embd=128, n_head=4, vocab_size=1000)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(1000, (2, 96))
    plain, inner = (
        make_step(twin, lambda m, x: m(x, labels=x).loss) for twin in (copy.deepcopy(model), model)
    )
    watched = nanhunt.watch(inner)
    times = {plain: [], watched: []}
    for number in range(10 + steps):
        for step in (plain, watched) if number % 2 else (watched, plain):
            began = time.perf_counter(), time.process_time()
            step(tokens)
            times[step].append((time.perf_counter() - began[0], time.process_time() - began[1]))
    (plain_wall, plain_cpu), (wall, cpu) = (np.array(x[10:]).T for x in times.values())
    if rank == 0:
        print(
            f"step {statistics.median(plain_cpu) * 1e3:.0f} ms of CPU time; watched / plain "
            f"{cpu.sum() / plain_cpu.sum():.3f} in CPU time, "
            f"{wall.sum() / plain_wall.sum():.3f} in wall time"
        )


def copy_as_rank(source, target, rank, world_size):
    shutil.copy(source, target)
    with h5py.File(target, "r+", libver=("v108", "v108")) as file:
        summary = read_summary(file) | {"rank": rank, "world_size": world_size}
        data = np.frombuffer(json.dumps(summary).encode(), np.uint8)
        del file["nanhunt_summary"]
        dataset = file.create_dataset("nanhunt_summary", data=data)
        dataset.attrs["xxh3"] = np.uint64(xxhash.xxh3_64_intdigest(data.data))


def read_summary(file):
    return json.loads(file["nanhunt_summary"][:].tobytes())


def measure_bisect(folder, options):
    run_under_torchrun("fail", folder, options)
    receiver, origin = sorted(folder.glob("nanhunt-traces/*.h5"))
    culprit = random.randrange(options.ranks)
    paths = [folder / "all" / f"rank-{rank}.h5" for rank in range(options.ranks)]
    paths[0].parent.mkdir()
    for rank, path in enumerate(paths):
        copy_as_rank(origin if rank == culprit else receiver, path, rank, options.ranks)

    began = time.perf_counter()
    command = ["nanhunt", "bisect", folder / "all", "--format", "json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    seconds = time.perf_counter() - began
    finding = report["findings"][0]
    assert (finding["rank"], finding["samples"]) == (culprit, [FAULTY_ROW]), finding
    assert len(report["ranks"]["received"]) == options.ranks - 1

    began = time.perf_counter()
    for path in paths:
        with h5py.File(path) as file:
            summary = read_summary(file)
    reading = time.perf_counter() - began
    print(
        f"{options.ranks} traces of {report['ops']['total']} ops and "
        f"{len(summary['collectives'])} collectives: bisect takes {seconds:.2f} s and replays "
        f"{report['traces']['replayed']}; h5py takes {reading:.2f} s to read their summaries "
        f"(ratio {seconds / reading:.2f})"
    )


def run_rank(options):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    if options.job == "fail":
        fail_on_rank_1(dist.get_rank())
    else:
        time_steps(dist.get_rank(), options.steps)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=["bisect", "watch", "fail", "time"], metavar="bisect|watch")
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    if options.job in ("fail", "time"):
        run_rank(options)
        return
    with tempfile.TemporaryDirectory() as folder:
        if options.job == "bisect":
            measure_bisect(Path(folder), options)
        else:
            run_under_torchrun("time", folder, options)


if __name__ == "__main__":
    main()
