"""Measures what `nanhunt.watch` adds to a PyTorch step, and whether its memory stays flat.

Watched and plain steps take turns on twin models. Their ratio is noisier than 1%, so the time
between the watched function's own start and end is also taken, which leaves nanhunt's share.
"""

import argparse
import copy
import itertools
import multiprocessing
import resource
import statistics
import tempfile
import time

import psutil
import torch
import torchvision
import transformers
from torch import nn

import nanhunt
from nanhunt.torch.checks import events

clock = time.process_time


def gpt():
    config = transformers.GPT2Config(n_layer=4, n_embd=128, n_head=4, vocab_size=1000)
    tokens = torch.randint(config.vocab_size, (2, 96))
    return transformers.GPT2LMHeadModel(config), (tokens,), lambda m, x: m(x, labels=x).loss


def resnet18():
    batch = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    model = torchvision.models.resnet18()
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


def time_checks_in_step():
    """These run inside the step, and must not pass for its own time."""
    times, tell = [], events._notify

    def timed(*args):
        began = clock()
        try:
            return tell(*args)
        finally:
            times.append(clock() - began)

    events._notify, events._notify_uncompiled = timed, torch.compiler.disable(timed)
    return times


def measure_time(name, seconds, warm_up, folder, in_step):
    model, batch, loss_of = MODELS[name]()
    plain_times, inner_times, outer_times = [], [], []
    plain = make_step(copy.deepcopy(model), loss_of, plain_times)
    watched = nanhunt.watch(make_step(model, loss_of, inner_times), path=folder)
    for number in itertools.count():
        if number > warm_up and sum(plain_times) + sum(outer_times) > seconds:
            break
        if number == warm_up:
            start_up = sum(outer_times) - sum(inner_times) + sum(in_step)
            for times in (plain_times, inner_times, outer_times, in_step):
                times.clear()
        plain(*batch)
        began = clock()
        watched(*batch)
        outer_times.append(clock() - began)
    own = sum(inner_times) - sum(in_step)
    in_step.clear()
    print(
        f"{name}: step {statistics.median(plain_times) * 1e3:.0f} ms; "
        f"nanhunt's share {sum(outer_times) / own - 1:.2%}; "
        f"watched / plain {sum(outer_times) / sum(plain_times):.3f}; "
        f"{start_up:.2f} s in the first {warm_up} steps"
    )


def measure_memory(steps, folder, in_step):
    model = nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 1))
    times = []
    watched = nanhunt.watch(make_step(model, lambda m, x: m(x).square().mean(), times), path=folder)
    sizes = []
    for number in range(1, steps + 1):
        watched(torch.randn(64, 256))
        times.clear()
        in_step.clear()
        if number % (steps // 5) == 0:
            sizes.append(f"{psutil.Process().memory_info().rss / 2**20:.1f}")
    print(f"resident MiB after each fifth of {steps} steps: {', '.join(sizes)}")


def train_for_peak(width, folder):
    """Gives the peak of resident bytes, and the number of parameters."""
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(16)))
    step = make_step(model, lambda m, x: m(x).square().mean(), [])
    step = step if folder is None else nanhunt.watch(step, path=folder)
    for _ in range(6):
        step(torch.randn(4, width))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return peak, sum(parameter.numel() for parameter in model.parameters())


def measure_bytes_per_parameter(folder):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        (plain, count), (watched, _) = (
            pool.apply(train_for_peak, (2048, x)) for x in (None, folder)
        )
    print(f"{count / 1e6:.0f} M parameters: {(watched - plain) / count:.2f} bytes more for each")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=40, help="for each model")
    parser.add_argument("--warm-up", type=int, default=6)
    parser.add_argument("--memory-steps", type=int, default=10_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    in_step = time_checks_in_step()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            measure_time(name, options.seconds, options.warm_up, folder, in_step)
        if options.memory_steps:
            measure_memory(options.memory_steps, folder, in_step)
            measure_bytes_per_parameter(folder)


if __name__ == "__main__":
    main()
