"""Measures what `spikes=True` adds to a watched PyTorch step.

Two twins take turns. Their steps are noisier than 1%, so only the time that is spent outside the
step's own work is compared.
"""

import argparse
import copy
import statistics
import sys
import tempfile
from pathlib import Path

import torch

import nanhunt

sys.path.append(str(Path(__file__).parent.parent))
from watch_torch import MODELS, clock, make_step, time_checks_in_step


def measure(name, steps, in_step):
    model, batch, loss_of = MODELS[name]()
    inner, own, added = [], [], {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        twins = {x: make_step(copy.deepcopy(model), loss_of, inner) for x in added}
        twins = {x: nanhunt.watch(step, path=folder, spikes=x) for x, step in twins.items()}
        for number in range(steps):
            for spikes in sorted(twins, reverse=number % 2 == 0):
                in_step.clear()
                began = clock()
                twins[spikes](*batch)
                whole = clock() - began
                own.append(inner[-1] - sum(in_step))
                added[spikes].append(whole - own[-1])
    step = statistics.median(own)
    # By blocks, since the rule does most of its work at every eighth step.
    without, with_spikes = (
        statistics.median(statistics.mean(x[at : at + 8]) for at in range(32, steps, 8))
        for x in added.values()
    )
    print(
        f"{name}: step {step * 1e3:.0f} ms; watch adds {without * 1e6:.0f} us, and with spikes "
        f"{with_spikes * 1e6:.0f} us: {(with_spikes - without) / step:+.3%} of a step"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=["gpt", "mlp"])
    parser.add_argument("--steps", type=int, default=160)
    options = parser.parse_args()
    torch.set_num_threads(1)
    in_step = time_checks_in_step()
    for name in options.models:
        measure(name, options.steps, in_step)


if __name__ == "__main__":
    main()
