"""Measures what `nanhunt.watch` adds to a PyTorch step, and whether its memory stays flat.

Watched and plain steps take turns on twin models. Their ratio is noisier than 1%, so the time
between the watched function's own start and end is also taken, which leaves nanhunt's share.
"""

import argparse
import copy
import functools
import statistics
import tempfile
import time

import psutil
import torch
import torchvision
import transformers
from torch import nn

import nanhunt
from nanhunt.torch.watch.backward import BackwardTap

clock = time.process_time


def gpt():
    config = transformers.GPT2Config(n_layer=4, n_embd=128, n_head=4, vocab_size=1000)
    tokens = torch.randint(config.vocab_size, (2, 96))
    return transformers.GPT2LMHeadModel(config), (tokens,), lambda m, x: m(x, labels=x).loss


def resnet18():
    batch = torch.randn(8, 3, 32, 32), torch.randint(10, (8,))
    model = torchvision.models.resnet18(num_classes=10)
    return model, batch, lambda m, x, y: nn.functional.cross_entropy(m(x), y)


def mlp():
    layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.GELU())]
    return nn.Sequential(*layers), (torch.randn(512, 512),), lambda m, x: (m(x) - x).square().mean()


MODELS = {make.__name__: make for make in (gpt, resnet18, mlp)}


def make_step(model, loss_of, times):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step(*batch):
        began = clock()
        optimizer.zero_grad()
        loss = loss_of(model, *batch)
        loss.backward()
        optimizer.step()
        times.append(clock() - began)
        return loss

    return step


def time_checks_in_backward():
    """These run inside the step, and must not pass for its own time."""
    times, tell = [], BackwardTap._tell_listener

    @functools.wraps(tell)
    def timed(*args):
        began = clock()
        tell(*args)
        times.append(clock() - began)

    BackwardTap._tell_listener = timed
    return times


def measure_time(name, steps, warm_up, folder, in_backward):
    model, batch, loss_of = MODELS[name]()
    plain_times, inner_times, outer_times = [], [], []
    plain = make_step(copy.deepcopy(model), loss_of, plain_times)
    watched = nanhunt.watch(make_step(model, loss_of, inner_times), path=folder)
    for number in range(warm_up + steps):
        if number == warm_up:
            start_up = sum(outer_times) - sum(inner_times) + sum(in_backward)
            for times in (plain_times, inner_times, outer_times, in_backward):
                times.clear()
        plain(*batch)
        began = clock()
        watched(*batch)
        outer_times.append(clock() - began)
    own = sum(inner_times) - sum(in_backward)
    in_backward.clear()
    print(
        f"{name}: step {statistics.median(plain_times) * 1e3:.0f} ms; "
        f"nanhunt's share {sum(outer_times) / own - 1:.2%}; "
        f"watched / plain {sum(outer_times) / sum(plain_times):.3f}; "
        f"{start_up:.2f} s in the first {warm_up} steps"
    )


def measure_memory(steps, folder):
    model = nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 1))
    times = []
    watched = nanhunt.watch(make_step(model, lambda m, x: m(x).square().mean(), times), path=folder)
    sizes = []
    for number in range(1, steps + 1):
        watched(torch.randn(64, 256))
        times.clear()
        if number % (steps // 5) == 0:
            sizes.append(f"{psutil.Process().memory_info().rss / 2**20:.1f}")
    print(f"resident MiB after each fifth of {steps} steps: {', '.join(sizes)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--warm-up", type=int, default=10)
    parser.add_argument("--memory-steps", type=int, default=10_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    in_backward = time_checks_in_backward()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            measure_time(name, options.steps, options.warm_up, folder, in_backward)
        if options.memory_steps:
            # Its list of times would grow.
            BackwardTap._tell_listener = BackwardTap._tell_listener.__wrapped__
            measure_memory(options.memory_steps, folder)


if __name__ == "__main__":
    main()
