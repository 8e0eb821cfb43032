"""Counts the spikes that the rule sees in healthy trainings of a small network, in NumPy.

The trainings differ in their task, batch size, optimizer and schedule. Half of them are run again
with a few corrupt rows in one batch, to count what the rule misses.
"""

import itertools
from collections import Counter

import numpy as np

from nanhunt.catch.spike_detector import SpikeDetector
from nanhunt.step.rule import Reading

FEATURES, WIDTH, OUTPUTS, STEPS = 12, 32, 5, 300
# How far apart the classes lie, and the noise of each regression.
CLASSES = {"overlapping classes": 0.5, "close classes": 0.9, "separate classes": 1.6}
NOISES = {
    "exact targets": lambda rng, shape: 0,
    "normal noise": lambda rng, shape: 0.1 * rng.normal(size=shape),
    "Student's t noise": lambda rng, shape: 0.2 * rng.standard_t(4, size=shape),
}
SCHEDULES = (
    lambda step: 1,
    lambda step: min(1, (step + 1) / 100),
    lambda step: 0.5 + 0.5 * np.cos(np.pi * step / STEPS),
    lambda step: 0.5 + 0.5 * np.cos(np.pi * (step % 75) / 75),
)


def make_batch(rng, task, truth, rows, corrupt):
    if task in NOISES:
        x = rng.normal(size=(rows, FEATURES))
        y = x @ truth.T / FEATURES**0.5 + NOISES[task](rng, (rows, OUTPUTS))
        y[:corrupt] *= 8
        return x, y
    labels = rng.integers(OUTPUTS, size=rows)
    x = CLASSES[task] * truth[labels] + rng.normal(size=(rows, FEATURES))
    x[:corrupt] *= -8
    return x, np.eye(OUTPUTS)[labels]


def loss_and_gradients(weights, x, y, task):
    hidden = np.maximum(x @ weights[0], 0)
    result = hidden @ weights[1]
    if task in NOISES:
        loss, slope = np.mean((result - y) ** 2), 2 * (result - y) / y.size
    else:
        result -= np.logaddexp.reduce(result, axis=1, keepdims=True)
        loss, slope = -np.sum(result * y) / len(y), (np.exp(result) - y) / len(y)
    return loss, [x.T @ (slope @ weights[1].T * (hidden > 0)), hidden.T @ slope]


def first_spike(seed, task, rows, is_adam, schedule, corrupt_at=None):
    rng, detector = np.random.default_rng(seed), SpikeDetector()
    truth = rng.normal(size=(OUTPUTS, FEATURES))
    shapes = (FEATURES, WIDTH), (WIDTH, OUTPUTS)
    weights = [0.6 * rng.normal(size=shape) / shape[0] ** 0.5 for shape in shapes]
    means, squares = [0 * x for x in weights], [0 * x for x in weights]
    for step in range(STEPS):
        batch = make_batch(rng, task, truth, rows, max(rows // 8, 1) * (step == corrupt_at))
        loss, gradients = loss_and_gradients(weights, *batch, task)
        norm = np.hypot(*map(np.linalg.norm, gradients))
        if detector.add(step, Reading(trains=True, updates=True, loss=loss, gradient_norm=norm)):
            return step
        for weight, mean, square, gradient in zip(weights, means, squares, gradients, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            root = np.sqrt(square / (1 - 0.999 ** (step + 1))) + 1e-8
            change = 0.006 * mean / (1 - 0.9 ** (step + 1)) / root if is_adam else 0.2 * mean
            weight -= schedule(step) * change
    return None


def main():
    runs = itertools.product((*CLASSES, *NOISES), (4, 16, 64), (True, False), SCHEDULES * 2)
    counts = {task: Counter() for task in (*CLASSES, *NOISES)}
    for seed, run in enumerate(runs):
        is_alarm, count = first_spike(seed, *run) is not None, counts[run[0]]
        count.update(healthy=1, alarms=is_alarm)
        if seed % 8 < 4 and not is_alarm:
            step = 60 + seed % 200
            count.update(corrupt=1, caught=first_spike(seed, *run, step) == step)
    for task, count in counts.items():
        print(
            f"{task}: a spike in {count['alarms']} of {count['healthy']} healthy runs; "
            f"the corrupt batch is caught in {count['caught']} of {count['corrupt']}"
        )


if __name__ == "__main__":
    main()
