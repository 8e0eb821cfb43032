"""Times the steps of a script alone, under `nanhunt record`, and under `detect_anomaly`.

The three run as processes of their own and take turns step by step. Times are CPU time, on one
thread. It needs 12 GB of memory.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

MODELS = ("gpt2", "resnet18")
# `record` also records the update of the first two steps.
WARM_UP = 2


def train(name, detects_anomalies):
    """Makes a step for each line of its input, and prints how long that took."""
    import replay_models
    import torch

    torch.set_num_threads(1)
    torch.autograd.set_detect_anomaly(detects_anomalies)
    model, _, _, compute_loss = replay_models.MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for _ in sys.stdin:
        began = time.process_time()
        optimizer.zero_grad()
        compute_loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(time.process_time() - began, flush=True)


def measure(name, steps, folder):
    script = [sys.executable, __file__, "--train", name]
    commands = {
        "alone": script,
        "record": ["nanhunt", "record", "-o", folder, "--", *script],
        "detect_anomaly": [*script, "--detect-anomaly"],
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    processes = {way: subprocess.Popen(command, **pipes) for way, command in commands.items()}
    times = {way: [] for way in commands}
    for _ in range(WARM_UP + steps):
        for way, process in processes.items():
            process.stdin.write("\n")
            times[way].append(float(process.stdout.readline()))
    for process in processes.values():
        process.communicate()
    alone = times.pop("alone")
    print(f"{name}: step {statistics.median(alone[WARM_UP:]):.2f} s")
    for way, spent in times.items():
        later = sum(spent[WARM_UP:]) / sum(alone[WARM_UP:])
        first = sum(spent[:WARM_UP]) / sum(alone[:WARM_UP])
        print(f"  {way}: {later:.2f}x, and {first:.2f}x in the first {WARM_UP} steps", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    parser.add_argument("--detect-anomaly", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.train, options.detect_anomaly)
        return
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            measure(name, options.steps, folder)


if __name__ == "__main__":
    main()
